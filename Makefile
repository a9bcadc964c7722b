PYTHON ?= python3
BIN := .venv/bin
SLIM := .cache/slim-venv

.PHONY: demo test test-slim wheels lint format

demo: .venv/main-installed
	$(BIN)/ovdeploy demo

test: .venv/all-installed
	$(BIN)/pytest

# The slim wheel alone in a new environment: first as a user gets it, then under the runtime's tests.
test-slim:
	rm -rf $(SLIM) slim/build
	$(PYTHON) -m venv $(SLIM)
	$(SLIM)/bin/pip wheel --quiet --no-deps --wheel-dir $(SLIM)/wheel ./slim
	$(SLIM)/bin/pip install --quiet $(SLIM)/wheel/*.whl
	$(SLIM)/bin/python -I slim/check.py tests/fixtures/bundle-v1.ov
	$(SLIM)/bin/pip install --quiet pytest fastapi httpx uvicorn
	$(SLIM)/bin/python -I -m pytest --confcutdir tests/runtime/bare tests/runtime/bare

wheels: .venv/all-installed
	rm -rf build slim/build
	$(BIN)/python -m build --wheel --outdir dist .
	$(BIN)/python -m build --wheel --outdir dist slim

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
