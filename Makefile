PYTHON ?= python3
BIN := .venv/bin
# One thread a worker: the tests' models are too small to gain from more.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q --dist loadgroup
# Modules are compiled when they are first imported, since most of the libraries' never are.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: api-docs demo test test-all lint

demo: .venv/.installed
	PYTHON=$(CURDIR)/$(BIN)/python sh examples/demo.sh

# The ledger's tests fork often, which is slow in a process that has imported torch. They also wait for
# the disk, so they gain from more workers than cores.
test: SELECTION := -m "not slow"
test test-all: .venv/.installed
	$(PYTEST) $(SELECTION) -n 4 tests/ledger
	$(PYTEST) $(SELECTION) -n auto --maxprocesses 8 --ignore tests/ledger

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

api-docs: .venv/.installed
	$(BIN)/python scripts/write_api_reference.py
	$(BIN)/ruff format --quiet docs/api.md

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch $@
