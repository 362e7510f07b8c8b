# Each target sets up a virtual environment on first use. Python 3.11 or newer is all it needs.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# Without a card, JAX's CUDA plugin complains at every start, so it gets an environment of its own.
GPU_VENV ?= .venv-gpu
MOSAIC_TESTS ?= tests/mosaic
INSTALL = bin/python -m pip install --quiet --disable-pip-version-check

.PHONY: run test test-all test-gpu test-mosaic test-transformers qualify lint docs benchmarks

run: $(VENV)/installed
	$(BIN)/python -m tpu_bridge --kernel kl_div --input sample

test: $(VENV)/installed
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not slow and not gpu and not gpu_build and not mosaic"

test-all: $(VENV)/installed
	$(BIN)/python -m pytest -q -n 2 --dist worksteal

test-gpu: $(GPU_VENV)/compilers
	JAX_PLATFORMS=cpu $(GPU_VENV)/bin/python -m pytest -q -n 2 --dist worksteal -m "gpu or gpu_build"

test-mosaic: $(VENV)/installed
	$(BIN)/python -m tpu_bridge --install-mosaic
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m mosaic $(MOSAIC_TESTS)

test-transformers: $(VENV)/installed
	$(VENV)/$(INSTALL) -e ".[transformers]"
	$(BIN)/python -m pytest -q -m transformers

qualify: $(VENV)/installed
	$(BIN)/python -m qualification

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/installed
	$(BIN)/python -m docs.api_reference

benchmarks: $(VENV)/installed
	$(BIN)/python -m benchmarks

# PINS adds requirements, such as jax==0.10.2 or "jax[tpu]".
%/installed: pyproject.toml setup.py
	$(PYTHON) -m venv $*
	$*/$(INSTALL) -e ".[test,lint]" $(PINS)
	touch $@

$(GPU_VENV)/compilers: $(GPU_VENV)/installed
	$(GPU_VENV)/$(INSTALL) nvidia-cuda-nvcc nvidia-cuda-nvdisasm \
		jax-cuda13-plugin==$$($(GPU_VENV)/bin/python -c "import jaxlib; print(jaxlib.__version__)")
	touch $@
