PYTHON ?= python3
BIN := .venv/bin
# The tests' packages are compiled to bytecode as they are imported, which is minutes quicker.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-all lint docs

run: .venv/.installed
	$(BIN)/opkiln bench

test: lint
	$(BIN)/pytest -n auto --maxprocesses 8

test-all: .venv/.installed-dev lint
	$(BIN)/pytest -n auto --maxprocesses 8 --full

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
