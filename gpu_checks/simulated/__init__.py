"""A simulated CUDA device, on which the engine's own CUDA branches run with real data. `device.py` describes it."""
