# Each target sets up a virtual environment on first use. Python 3.11 or newer is all it needs.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: run test lint benchmarks

run: $(VENV)/installed
	$(BIN)/python -m tpu_bridge --kernel kl_div --input sample

test: $(VENV)/installed
	$(BIN)/python -m pytest -q -n 2 --dist worksteal

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmarks: $(VENV)/installed
	$(BIN)/python -m benchmarks

# PINS adds requirements, such as jax==0.10.2 or "jax[tpu]".
$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -e ".[test,lint]" $(PINS)
	touch $@
