"""The model families, and the one causal language model that they all build.

`family.py` says what a family provides, and `registry.py` lists the families. A family's builder
loads a checkpoint's tensors into the shared `layers/`, and `causal_lm.py` runs those layers.
"""
