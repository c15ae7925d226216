# Neither target installs or downloads anything. They use .venv if there is one, and otherwise $(PYTHON) as it is.
GPU_PYTHON = $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))

.PHONY: gpu-check gpu-compile

gpu-check:
	$(GPU_PYTHON) -m benchmarks.gpu.check

gpu-compile:
	$(GPU_PYTHON) -m benchmarks.gpu.sm90
