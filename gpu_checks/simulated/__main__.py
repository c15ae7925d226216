"""Runs a module on the simulated device, as in `python -m gpu_checks.simulated gpu_checks.check --parts engines`."""

import runpy
import sys

from gpu_checks.simulated.device import simulated_device

if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    del sys.argv[0]
    with simulated_device():
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
