PYTHON ?= python3
BIN := .venv/bin
OLDEST := 'torch==2.11.*' 'triton==3.6.*' 'numpy==1.26.*'
# The tests' packages are compiled to bytecode as they are imported, which is minutes quicker.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-all test-oldest lint docs

run: .venv/.installed
	$(BIN)/opkiln bench

test: lint
	$(BIN)/pytest -n auto --maxprocesses 8

test-all: .venv/.installed-dev build/nvrtc12 lint
	$(BIN)/pytest -n auto --maxprocesses 8 --full

# The oldest versions that opkiln claims. Add FLAGS=--full for the whole matrix.
test-oldest: build/oldest/.installed
	build/oldest/bin/pytest -n auto --maxprocesses 8 $(FLAGS)

lint: .venv/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.installed
	$(BIN)/python benchmarks/render.py

.venv/.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --editable .
	touch $@

# PyTorch goes first: it pins CUDA's packages, and pip would otherwise try their newest ones.
.venv/.installed-test .venv/.installed-dev: .venv/.installed-%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile torch
	$(BIN)/pip install --no-compile --editable '.[$*,cuda]'
	touch $@ .venv/.installed-test .venv/.installed

build/nvrtc12: .venv/.installed-dev
	$(BIN)/pip install --upgrade --target $@ 'nvidia-cuda-nvrtc-cu12==12.6.*'

build/oldest/.installed: pyproject.toml
	test -x build/oldest/bin/pip || $(PYTHON) -m venv build/oldest
	build/oldest/bin/pip install --no-compile $(OLDEST)
	build/oldest/bin/pip install --no-compile --editable '.[test,cuda]' $(OLDEST)
	touch $@
