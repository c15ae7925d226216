"""This backend runs on CPUs, with Numba.

Its kernels work on raw pointers and 16-lane vectors, and are cut into tasks that any thread may
run.
"""
