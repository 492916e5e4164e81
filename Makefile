PYTHON ?= $(shell command -v python3.11 || echo python3)
VENV ?= .venv
BIN := $(VENV)/bin
# Compiling only what gets imported shortens the set-up, provided that Python may keep the result.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
unexport PYTHONDONTWRITEBYTECODE
PYTEST := $(BIN)/python -m pytest --numprocesses logical --maxprocesses 4 --dist worksteal

.PHONY: demo test test-families test-gpu bench lint wheel-test test-oldest

demo: $(VENV)/installed
	$(BIN)/locos study HuggingFaceTB/SmolLM2-360M-Instruct --preset quick -o runs/demo

test: $(VENV)/installed-dev
	$(PYTEST)

# The gradient detectors on the model families that `make test` leaves out.
test-families: $(VENV)/installed-dev
	$(PYTEST) -m all_families

bench: $(VENV)/installed
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/engine.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/cache.py

# No network: it uses the environment of `make test` if there is one, or else the machine's own.
DEVICE ?= cuda
test-gpu: PYTHON = $(if $(wildcard $(VENV)/installed-dev),$(BIN)/python,python3)
test-gpu:
	$(PYTHON) benchmarks/gpu.py $(DEVICE)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel-test: $(VENV)/installed-dev
	bash .ci/wheel $(BIN)/python

# The same suite on the oldest release of each dependency, laid over the environment's own.
# That huggingface-hub lacks the newer one's pytest plugin.
test-oldest: $(VENV)/installed-dev
	rm -rf $(VENV)/oldest
	$(BIN)/python .ci/oldest.py $(VENV)/oldest/site-packages
	PYTHONPATH=$(abspath $(VENV)/oldest/site-packages) $(PYTEST) -p no:huggingface_hub

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[dev]"
	touch $@ $(VENV)/installed
