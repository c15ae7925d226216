PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Most of what is installed is never imported, so it is compiled on first use instead.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/pip install --no-compile --constraint constraints.txt

# PyPI's torch for Linux brings 3 GB of CUDA libraries. TORCH_BUILD=cpu takes a build from PyTorch's own index instead.
TORCH_INDEX := $(if $(TORCH_BUILD),--index-url https://download.pytorch.org/whl/$(TORCH_BUILD))
FAST_TESTS := tests/release/test_bits.py tests/engine/test_engine.py tests/engine/speculative tests/text \
	tests/engine/models/test_families.py tests/engine/models/test_oracle.py tests/server/test_simulation.py \
	tests/server/protocol tests/server/api/test_api.py tests/cli/test_flags.py tests/transport/test_device_pools.py \
	tests/engine/test_fairness.py tests/server/router/test_dispatcher.py
# These use each dependency, and compare with no oracle that an older version of it would lack.
LOWEST_TESTS := tests/release/test_promises.py tests/text tests/cli/test_flags.py tests/engine/models/test_hub.py \
	tests/server/api/test_api.py tests/server/api/test_connections.py tests/server/api/test_sampling_fields.py \
	tests/server/protocol tests/transport/storage tests/server/test_traces.py::test_the_environment_can_name_the_service

.PHONY: install serve test test-fast test-lowest lint programs pytest pytest-fast soak install-check helm-check bench bench-scale agents clients

# torch goes first, or NIXL's unpinned requirement would choose its build.
$(VENV)/.installed-torch: constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("kvbaton needs Python 3.11 or later; name one with PYTHON=")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) $(TORCH_INDEX) torch
	touch $@

$(VENV)/.installed: $(VENV)/.installed-torch pyproject.toml
	$(INSTALL) --editable .
	touch $@

$(VENV)/.installed-test: $(VENV)/.installed-torch pyproject.toml
	$(INSTALL) --editable '.[test]'
	touch $@ $(VENV)/.installed

install: $(VENV)/.installed

# Flags go in ARGS: make serve ARGS="--port 8000"
serve: $(VENV)/.installed
	exec $(BIN)/kvbaton serve $(ARGS)

lint: $(VENV)/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test:
	$(MAKE) --jobs 2 --no-print-directory lint pytest

# For use between commits: the lint, and the tests that need few processes, the pinned bits among them.
test-fast:
	$(MAKE) --jobs 2 --no-print-directory lint pytest-fast

pytest-fast: $(VENV)/.installed-test
	$(BIN)/pytest --quiet --numprocesses 2 -m 'not slow' $(FAST_TESTS) $(ARGS)

# Every dependency is pinned to its lower bound in pyproject.toml.
$(VENV)-lowest/.installed: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	sed '1,/^dependencies/d' pyproject.toml | grep -oE '[a-z0-9-]+>=[0-9.]+' | sed 's/>=/==/' > $(@D)/lowest.txt
	$(@D)/bin/pip install --no-compile --constraint $(@D)/lowest.txt $(TORCH_INDEX) torch
	$(@D)/bin/pip install --no-compile --constraint $(@D)/lowest.txt --editable '.[test]'
	touch $@

test-lowest: programs $(VENV)-lowest/.installed
	$(VENV)-lowest/bin/pytest --quiet --numprocesses 2 --dist loadfile -m 'not slow' $(LOWEST_TESTS) $(ARGS)

programs:
	tests/support/install-programs.sh

# Most tests wait on other processes for much of their time, so four run at once. An idle thread must then not spin.
pytest: programs $(VENV)/.installed-test
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 4 --dist loadfile --no-loadscope-reorder --durations 10 -m 'not slow' $(ARGS)

soak: $(VENV)/.installed-test
	$(BIN)/pytest --quiet -m slow
	$(BIN)/python -m tests.support.simulator 0 100000
	$(BIN)/python -m tests.support.simulated_groups 0 20000
	$(BIN)/python -m tests.support.simulated_ends 0 20000
	$(BIN)/pytest --quiet -rP tests/server/soak.py
	$(BIN)/pytest --quiet -rP --numprocesses 3 tests/fuzz.py

install-check: $(VENV)/.installed-test
	$(BIN)/pytest --quiet tests/install/installed.py

# `make bench ARGS=--help` lists the parts, and how to name peers.
bench: $(VENV)/.installed-test
	$(BIN)/python -m benchmarks $(ARGS)

bench-scale: $(VENV)/.installed
	$(BIN)/python -m benchmarks.scale $(ARGS)

$(VENV)-kubernetes/.installed:
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --channel conda-forge \
		kubernetes-helm kubernetes-server kubernetes-client etcd
	touch $@

# Starts etcd and kube-apiserver on loopback, and installs the chart there.
helm-check: $(VENV)/.installed-test $(VENV)-kubernetes/.installed
	PATH=$(abspath $(VENV))-kubernetes/bin:$$PATH $(BIN)/pytest --quiet tests/install/helm/api_server.py

# These have requirements of their own.
$(VENV)-clients/.installed: Makefile
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --constraint constraints.txt $(TORCH_INDEX) torch
	$(@D)/bin/pip install guidellm aiperf 'lm-eval[api]' transformers 'trl==1.20.*' ipython pybase64 \
		vllm-router==0.1.17 smg==1.13.0 $(shell grep ^torch== constraints.txt)
	$(@D)/bin/pip install --no-deps sglang==1.0.1  # for one script, which needs none of its GPU libraries
	touch $@

$(VENV)-agents/.installed:
	npm install --prefix $(@D) --no-audit --no-fund @openai/codex@0.177 @anthropic-ai/claude-code@2.1 opencode-ai@1.19
	touch $@

# The agents run in a network namespace that has only loopback, so they can reach nothing but the server.
agents: $(VENV)/.installed-test $(VENV)-agents/.installed
	AGENTS=$(VENV)-agents unshare --net --map-root-user \
		sh -c 'ip link set lo up && $(BIN)/pytest --quiet -rP --show-capture=stdout tests/agents/run.py $(ARGS)'

# `make clients ONLY="aiperf smg"` runs just those of benchmarks/clients.py, without the agents and the trainers.
clients: $(if $(ONLY),,agents) $(VENV)/.installed-test $(VENV)-clients/.installed
	$(BIN)/python -m benchmarks.clients $(VENV)-clients $(if $(ONLY),--only $(ONLY))
	$(if $(ONLY),,$(BIN)/python -m benchmarks.trainers $(VENV)-clients)

include gpu.mk
