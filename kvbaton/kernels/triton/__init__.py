"""The op set in Triton, for Hopper GPUs. With TRITON_INTERPRET=1 the same kernels run on the CPU."""
