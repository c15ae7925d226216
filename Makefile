PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --constraint constraints.txt

.PHONY: serve test lint soak install-check bench bench-scale clients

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

# Most tests wait on other processes for much of their time, so three run at once.
test: lint
	tests/install-programs.sh
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder $(ARGS)

soak: $(VENV)/.installed-test
	$(BIN)/python tests/simulator.py 0 100000
	$(BIN)/pytest --quiet -rP tests/soak.py

install-check: $(VENV)/.installed-test
	$(BIN)/pytest --quiet tests/installed.py

# `make bench ARGS=--help` lists the parts, and how to name peers.
bench: $(VENV)/.installed-test
	$(BIN)/python -m benchmarks $(ARGS)

bench-scale: $(VENV)/.installed
	$(BIN)/python -m benchmarks.scale

# These have requirements of their own.
$(VENV)-clients/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --constraint constraints.txt torch
	$(@D)/bin/pip install guidellm aiperf 'lm-eval[api]' transformers $(shell grep ^torch== constraints.txt)
	touch $@

clients: $(VENV)/.installed $(VENV)-clients/.installed
	$(BIN)/python -m benchmarks.clients $(VENV)-clients

include gpu.mk
