PYTHON ?= python3
BIN := .venv/bin
SLIM := .cache/slim-venv
OLDEST := .cache/oldest-venv
POCL := $(CURDIR)/.cache/pocl
# The lower bounds in pyproject.toml.
OLDEST_TORCH := torch==2.9.0 torchvision==0.24.0
TORCH_TESTS := tests/checkpoints tests/exporting tests/training tests/pruning \
	tests/compression/test_finetune.py tests/compression/test_prune.py
# Each process holds its own torch and its own session fixtures, so more than a few gain little.
PYTEST_FLAGS ?= --numprocesses logical --maxprocesses 4 --dist worksteal

# Most installed modules are never imported, so Python compiles each on first use, and must keep the result.
INSTALL := install --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo install test test-gpu test-oldest test-slim wheels lint format docs reference

demo: .venv/main-installed
	$(BIN)/ovdeploy demo

install: .venv/all-installed

test: .venv/all-installed
	$(BIN)/pytest $(PYTEST_FLAGS)

# OpenVINO's GPU plugin over PoCL, which runs OpenCL on the CPU. Any real GPU is hidden meanwhile.
test-gpu: .venv/all-installed .cache/pocl/as_gpu.so
	LD_PRELOAD=$(POCL)/as_gpu.so OCL_ICD_VENDORS=$(POCL)/etc/OpenCL/vendors POCL_CACHE_DIR=$(POCL)/kernels \
		OVDEPLOY_NEEDS_GPU=1 $(BIN)/pytest tests/gpu

test-oldest: $(OLDEST)/all-installed
	$(OLDEST)/bin/pytest $(PYTEST_FLAGS) $(TORCH_TESTS)

# The slim wheel alone in a new environment: first as a user gets it, then under the runtime's and the service's tests.
test-slim: export PYTHONPATH =
test-slim:
	rm -rf $(SLIM) slim/build
	$(PYTHON) -m venv $(SLIM)
	$(SLIM)/bin/pip wheel --quiet --no-deps --wheel-dir $(SLIM)/wheel ./slim
	$(SLIM)/bin/pip $(INSTALL) --quiet $(SLIM)/wheel/*.whl
	$(SLIM)/bin/python -I slim/check.py tests/fixtures/bundle-v1.ov
	$(SLIM)/bin/pip $(INSTALL) --quiet "$$(echo $(SLIM)/wheel/*.whl)[serve]" pytest httpx
	$(SLIM)/bin/python -I -m pytest --confcutdir tests/serving tests/serving/test_command.py
	$(SLIM)/bin/pip $(INSTALL) --quiet "$$(echo $(SLIM)/wheel/*.whl)[audio,text]" cohere openai soundfile "tritonclient[http]"
	$(SLIM)/bin/python -I -m pytest --confcutdir tests/runtime/bare tests/runtime/bare
	$(SLIM)/bin/python -I -m pytest --confcutdir tests/serving tests/serving/test_clients.py tests/serving/test_routes.py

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

# The manual as a site, in site/. A broken link fails the build. With --clean it would empty all of .cache.
docs: .venv/all-installed
	$(BIN)/zensical build --strict

reference: .venv/all-installed
	$(BIN)/python tools/reference.py

# The pip that comes with Python 3.11 takes over twice as long to resolve these dependencies.
$(BIN)/pip $(OLDEST)/bin/pip: %/bin/pip:
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install --quiet --upgrade pip

.venv/main-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip $(INSTALL) -e .
	touch $@

.venv/all-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip $(INSTALL) -e ".[all,dev]"
	touch $@

.cache/pocl/installed:
	@command -v micromamba >/dev/null || { \
		echo "make test-gpu needs micromamba on PATH, to install PoCL from conda-forge." >&2; exit 1; }
	rm -rf $(POCL)
	micromamba create --yes --quiet --prefix $(POCL) --override-channels --channel conda-forge pocl-cpu=7.1 ocl-icd
	touch $@

.cache/pocl/as_gpu.so: tests/gpu/as_gpu.c .cache/pocl/installed
	$(CC) -shared -fPIC -Wall -I$(POCL)/include -o $@ $< -L$(POCL)/lib -Wl,-rpath,$(POCL)/lib,--no-as-needed -lOpenCL -ldl

# In a user's order, torch first, to check that installing the project leaves it alone.
$(OLDEST)/all-installed: pyproject.toml Makefile | $(OLDEST)/bin/pip
	$(OLDEST)/bin/pip $(INSTALL) $(OLDEST_TORCH)
	$(OLDEST)/bin/pip $(INSTALL) -e ".[all,dev]"
	for pin in $(OLDEST_TORCH); do \
		$(OLDEST)/bin/pip freeze | grep -E "^$$pin([+].*)?$$" || { echo "$$pin was replaced" >&2; exit 1; }; \
	done
	touch $@
