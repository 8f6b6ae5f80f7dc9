PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench

demo: $(BIN)/anfopt
	$(BIN)/anfopt demo

test: $(BIN)/pytest
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2

lint: $(BIN)/pytest
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy anfopt passes

bench: $(BIN)/anfopt
	$(BIN)/pip install -e '.[bench]'
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(BIN)/anfopt: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e .
	touch $@

$(BIN)/pytest: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e '.[dev]'
	touch $@ $(BIN)/anfopt
