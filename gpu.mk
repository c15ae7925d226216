# gpu-check installs and downloads nothing. It uses .venv if there is one, and otherwise $(PYTHON) as it is.
GPU_PYTHON = $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
OLDEST_TRITON := $(VENV)-triton

.PHONY: gpu-check gpu-compile gpu-simulate

gpu-check:
	$(GPU_PYTHON) -m gpu_checks.check $(ARGS)

$(OLDEST_TRITON)/.installed: $(VENV)/.installed-test
	$(BIN)/pip install --no-compile --no-deps --upgrade --target $(@D) triton==3.6.0
	touch $@

gpu-compile: $(OLDEST_TRITON)/.installed
	$(BIN)/python -m gpu_checks.compile $(ARGS)
	PYTHONPATH=$(OLDEST_TRITON) $(BIN)/python -m gpu_checks.compile $(ARGS)
	$(BIN)/python -m benchmarks.gpu.host

gpu-simulate: $(VENV)/.installed-test
	OMP_WAIT_POLICY=passive $(BIN)/pytest --quiet tests/gpu
	$(BIN)/python -m gpu_checks.simulated gpu_checks.check --output $(VENV)/gpu-simulate.json
	$(BIN)/python -m gpu_checks.memory $(ARGS)
