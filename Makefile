PYTHON ?= $(shell command -v python3.11 || echo python3)
VENV ?= .venv
BIN := $(VENV)/bin
# Compiling only what gets imported shortens the set-up, provided that Python may keep the result.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
unexport PYTHONDONTWRITEBYTECODE
PYTEST := $(BIN)/python -m pytest --numprocesses logical --maxprocesses 4 --dist worksteal

.PHONY: demo test test-gpu bench lint wheel-test test-oldest

demo: $(VENV)/installed
	$(BIN)/locos study HuggingFaceTB/SmolLM2-360M-Instruct --preset quick -o runs/demo

test: $(VENV)/installed-dev
	$(PYTEST)

bench: $(VENV)/installed
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/engine.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/cache.py

# Random weights, so no network. The benchmark needs a GPU of 24 GB.
test-gpu: $(VENV)/installed-dev
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch sees no GPU.')"
	HF_HUB_OFFLINE=1 $(BIN)/python -m pytest -m cuda
	HF_HUB_OFFLINE=1 $(BIN)/python benchmarks/engine.py --model qwen3-8b --device cuda \
		--dtype bfloat16 --length 16384
	HF_HUB_OFFLINE=1 $(BIN)/python benchmarks/cache.py --model qwen3-8b --device cuda \
		--dtype bfloat16 --length 16384 --calibration 0

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel-test: $(VENV)/installed-dev
	bash .ci/wheel $(BIN)/python

# The same suite on the oldest supported transformers, which lies over the environment's own.
# It needs an older huggingface-hub, which lacks the newer one's pytest plugin.
test-oldest: $(VENV)/installed-dev
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $(VENV)/oldest \
		transformers==5.17.0 "huggingface-hub<2" httpx httpcore certifi
	PYTHONPATH=$(abspath $(VENV)/oldest) $(PYTEST) -p no:huggingface_hub

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[dev]"
	touch $@ $(VENV)/installed
