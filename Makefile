PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --constraint constraints.txt

.PHONY: serve test lint soak

# torch goes first, or NIXL's unpinned requirement would choose its build.
$(VENV)/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) torch
	$(INSTALL) --editable .
	touch $@

$(VENV)/.installed-test: $(VENV)/.installed
	$(INSTALL) --editable '.[test]'
	touch $@

# Flags go in ARGS: make serve ARGS="--port 8000"
serve: $(VENV)/.installed
	exec $(BIN)/kvbaton serve $(ARGS)

lint: $(VENV)/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest $(ARGS)

soak: $(VENV)/.installed-test
	$(BIN)/python tests/simulator.py 0 100000
	$(BIN)/pytest --quiet -rP tests/soak.py

-include gpu.mk
