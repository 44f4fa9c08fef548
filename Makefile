PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-without-torch lint benchmark

demo: $(VENV)/.base
	$(BIN)/scanlens demo

test: $(VENV)/.test $(VENV)/.torch
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# Leaves out the slow tests. The comparisons with PyTorch skip where it is not installed.
test-without-torch: $(VENV)/.test
	$(BIN)/pytest -m 'not slow'

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/.torch
	$(BIN)/python benchmarks/zeroing.py
	$(BIN)/python benchmarks/patching.py
	$(BIN)/python benchmarks/sampling.py
	$(BIN)/python benchmarks/loading.py

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "scanlens needs Python 3.11 or later. Try: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.test $(VENV)/.lint: $(VENV)/.%: $(VENV)/.base
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@

# The version that the tests and the benchmark's figures were run with.
$(VENV)/.torch: $(VENV)/.base
	$(BIN)/pip install --quiet torch==2.13.0
	touch $@
