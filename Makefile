PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint format

demo: .venv/main-installed
	$(BIN)/ovdeploy demo

test: .venv/all-installed
	$(BIN)/pytest

lint: .venv/all-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: .venv/all-installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/main-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

.venv/all-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e ".[all,dev]"
	touch $@
