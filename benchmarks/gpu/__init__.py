"""Checks of the GPU path. They need torch, Triton and transformers, and none of the server's dependencies."""
