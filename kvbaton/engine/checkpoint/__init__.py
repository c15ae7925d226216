"""Finds a checkpoint's files, checks them, and loads their tensors.

Nothing here imports a model family. A family describes its tensors with `TensorSpec`, and `open_checkpoint` is given
the function that parses a config.
"""
