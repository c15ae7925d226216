"""Changes a worker's weights: `manager` decides what to load and drop, and `loader` does it."""
