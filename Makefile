PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-all test-core test-saes test-h100 parity lint benchmark

demo: $(VENV)/.base
	$(BIN)/scanlens demo

PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
# Compiling is most of the tests' time. XLA's older code generator halves it, if XLA still has it.
OLDER := --xla_cpu_use_fusion_emitters=false
IF_KNOWN = $(shell XLA_FLAGS=$(OLDER) $(BIN)/python -c 'import jax; jax.devices("cpu")' >/dev/null 2>&1 && echo $(OLDER))

# The unit and property tests.
test: $(VENV)/.test $(VENV)/.torch
	OMP_NUM_THREADS=1 XLA_FLAGS='--xla_backend_optimization_level=0 $(IF_KNOWN)' $(PYTEST) -m 'not slow'

# Those, and then the studies, the manual, the notebooks, real models and killed processes.
test-all: test test-saes
	OMP_NUM_THREADS=1 XLA_FLAGS='--xla_backend_optimization_level=1 $(IF_KNOWN)' $(PYTEST) -m slow

# The quick tests that depend most on the version of JAX. They need no torch.
test-core: $(VENV)/.test
	$(BIN)/pytest -m 'not slow' tests/interventions tests/convert/test_checkpoints.py \
		tests/llm_jax/test_scaling.py tests/hrm_jax/test_bundled.py

# Compares published autoencoders with the libraries that write them. Elsewhere these tests skip.
test-saes: $(VENV)/.saes
	SCANLENS_REQUIRE_SAES=1 OMP_NUM_THREADS=1 XLA_FLAGS=--xla_backend_optimization_level=1 \
		$(VENV)/saes/bin/python -m pytest tests/analysis/test_against_saelens.py

# Compiles every schedule for an H100, with no card. Elsewhere these tests skip without the extra.
test-h100: $(VENV)/.test $(VENV)/.h100
	SCANLENS_REQUIRE_H100=1 $(BIN)/pytest tests/interventions/test_compiling.py

# Compares the ports with PyTorch on an accelerator. JAX must be installed for it.
PLATFORM ?= cuda
parity: $(VENV)/.test $(VENV)/.torch
	SCANLENS_TEST_PLATFORMS=$(PLATFORM) $(BIN)/pytest -k 'not four_devices' \
		tests/hrm_jax/test_model.py tests/convert/test_against_torch.py \
		tests/llm_jax/test_against_transformers.py tests/llm_jax/test_patching.py \
		tests/llm_jax/test_mixed_families.py

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/.torch $(VENV)/.h100
	$(BIN)/python benchmarks/zeroing.py
	$(BIN)/python benchmarks/patching.py
	$(BIN)/python benchmarks/edges.py
	$(BIN)/python benchmarks/screening.py
	$(BIN)/python benchmarks/newer_models.py
	$(BIN)/python benchmarks/command.py
	$(BIN)/python benchmarks/sampling.py
	$(BIN)/python benchmarks/loading.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/modelled.py
	$(BIN)/python benchmarks/device.py
	$(BIN)/python benchmarks/coverage.py
	$(if $(TEXT),$(BIN)/python benchmarks/text_memory.py $(TEXT))

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "scanlens needs Python 3.11 or later. Try: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.h100: $(VENV)/.%: $(VENV)/.base
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@

# The version that the tests and the benchmark's figures were run with.
$(VENV)/.torch: $(VENV)/.base
	$(BIN)/pip install --quiet torch==2.13.0
	touch $@

# SAELens needs an older transformers than users get. This environment sees the packages of the
# main one, torch among them, and holds only what the extra adds or replaces.
PACKAGES := import sysconfig; print(sysconfig.get_path("purelib"))
$(VENV)/.saes: $(VENV)/.test $(VENV)/.torch
	$(BIN)/python -m venv --clear --without-pip $(VENV)/saes
	$(BIN)/python -c '$(PACKAGES)' > "$$($(VENV)/saes/bin/python -c '$(PACKAGES)')/main.pth"
	$(VENV)/saes/bin/python -m pip install --quiet --editable '.[saes]' torch==2.13.0
	touch $@
