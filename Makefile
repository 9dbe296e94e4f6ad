PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
NATIVE := $(shell find kernels bindings tests/emulation -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo test sanitize lint bench install clean

demo: install
	$(BIN)/drrsim demo --overwrite

test: install .venv/extra-test
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal -p no:benchmark -m "not sanitizer"

sanitize: install .venv/extra-test
	$(BIN)/python -m pytest tests/kernels -p no:benchmark -m sanitizer

lint: install .venv/extra-lint .venv/extra-onnx
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/lint-imports

bench: install .venv/extra-test
	$(BIN)/python -m pytest benchmarks

install: .venv/installed

clean:
	rm -rf .venv build drrsim.egg-info drrsim/kernels drrsim/*.so

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt setup.py CMakeLists.txt $(filter-out tests/%,$(NATIVE)) | $(BIN)/python
	@echo "Building drrsim, which takes a minute or two."
	$(PIP) --editable .
	@touch $@

# Asking for the installed package's extra spares a second build of the kernels.
.venv/extra-%: pyproject.toml constraints.txt | .venv/installed
	$(PIP) 'drrsim[$*]'
	@touch $@
