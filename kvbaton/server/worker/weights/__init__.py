"""A worker's generations of weights: `keeper` decides what to load and drop, and `loader` does it."""
