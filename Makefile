PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
CXX_SOURCES := $(wildcard csrc/*.* csrc/cpu/*)
WORKERS ?= --numprocesses logical --maxprocesses 4 --dist worksteal

# The install compiles nothing, so without this each process of the tests would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-slow lint format bench gpu-build

install: $(INSTALLED)

$(INSTALLED): pyproject.toml setup.py CMakeLists.txt $(CXX_SOURCES)
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --editable '.[cpu,dev]'
	touch $@

demo: install
	$(BIN)/python -m bench.sample_picture build/sample.png
	$(BIN)/magus ask "What colour is the roof of the house?" -i build/sample.png --threshold 1 --depth 2

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest $(WORKERS) -m 'not slow'

test-slow: install
	$(BIN)/pytest -m slow

gpu-build: install
	OMP_NUM_THREADS=1 TRITON_INTERPRET=0 $(BIN)/pytest $(WORKERS) tests/gpu_build

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

format: install
	$(BIN)/ruff check --fix-only --quiet
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CXX_SOURCES)

bench: install
	$(BIN)/python -m bench
