PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
COUNT ?= 1000
SEED ?= 1
DEVICE ?= cuda
JSON ?= build/gpu.json
# `make gpu` installs nothing. It takes PYTHON if that is given, or else the venv's if there is one.
PRESENT := $(or $(if $(filter file,$(origin PYTHON)),$(wildcard $(BIN)/python)),$(PYTHON))
NATIVE := anfopt/runtime/cpu/native
# An install compiles the CPU kernels, so it is repeated when their sources change.
INSTALLED := pyproject.toml setup.py $(wildcard $(addprefix $(NATIVE)/,*.h *.cpp abi.py building.py))

.PHONY: demo test coverage long-run lint bench gpu

demo: $(BIN)/anfopt
	$(BIN)/anfopt demo

test: $(BIN)/pytest
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

coverage: $(BIN)/pytest
	$(BIN)/coverage erase
	OMP_NUM_THREADS=1 $(BIN)/coverage run -m pytest $(or $(ARGS),-n 2); status=$$?; \
	$(BIN)/coverage combine --quiet && $(BIN)/coverage report && exit $$status

long-run: $(BIN)/pytest
	OMP_NUM_THREADS=1 $(BIN)/pytest -qs tests/test_long_run.py \
		--graphs $(COUNT) --graphs-seed $(SEED) --graphs-folder build/long-run

lint: $(BIN)/pytest
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy anfopt passes

bench: $(BIN)/anfopt
	$(BIN)/pip install -e '.[bench]'
	$(BIN)/python -m benchmarks $(ARGS)

gpu:
	$(PRESENT) -m benchmarks.gpu --device $(DEVICE) --json "$(JSON)" $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(BIN)/anfopt: $(INSTALLED) | $(BIN)/python
	$(BIN)/pip install -e .
	touch $@

$(BIN)/pytest: $(INSTALLED) | $(BIN)/python
	$(BIN)/pip install -e '.[dev]'
	touch $@ $(BIN)/anfopt
