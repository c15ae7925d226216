"""This backend runs on the NVIDIA GPUs of `cards.py`, with Triton.

With TRITON_INTERPRET=1, the same kernels run on the CPU.
"""
