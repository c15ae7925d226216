"""Makes a GGUF file look like any other checkpoint: a config, text files, and tensors under the hub's names.

`container.py` is the way in. Only `blocks.py`, which decodes quantized blocks, imports torch.
"""
