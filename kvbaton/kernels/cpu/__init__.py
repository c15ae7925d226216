"""The Numba backend: kernels over raw pointers and 16-lane vectors, cut into tasks that any thread may run."""
