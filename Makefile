PYTHON ?= python3
VENV ?= .venv
DEMO_VENV ?= .venv-demo
BIN := $(VENV)/bin

# The tests start hundreds of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test-setup test-tools test test-quick lint docs bench

demo: $(DEMO_VENV)/.installed
	PATH="$(abspath $(DEMO_VENV))/bin:$$PATH" scripts/demo

test-setup: $(VENV)/.frameworks test-tools

test-tools:
	scripts/install-test-tools

test: test-setup
	$(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder

test-quick: $(VENV)/.installed
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not frameworks and not gpu and not slow"

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.installed
	$(BIN)/python scripts/generate_docs.py

bench: $(VENV)/.installed
	$(BIN)/python benchmarks/scale.py

$(DEMO_VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(DEMO_VENV)
	$(DEMO_VENV)/bin/pip install -q -e .
	touch $@

$(VENV)/.installed: pyproject.toml cachectl.pth
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e ".[dev]"
	touch $@

# torch goes first and alone, so that tilelang does not choose a build of its own.
# The tests import a small part of these packages, and compiling the rest would take most of a minute.
$(VENV)/.frameworks: $(VENV)/.installed tests/requirements.txt
	$(BIN)/pip install -q --no-compile "$$(grep '^torch==' tests/requirements.txt)"
	$(BIN)/pip install -q --no-compile -r tests/requirements.txt
	touch $@
