"""Writes random checkpoints in which, unlike in a GPU's dummy weights, no two experts are the same."""

from pathlib import Path

import torch
from safetensors.torch import save_file

from gpu_checks.geometries import Config, write_config
from kvbaton.engine.checkpoint.checkpoint import open_checkpoint
from kvbaton.engine.checkpoint.formats import MXFP4
from kvbaton.engine.checkpoint.reader import dummy_stored_tensor
from kvbaton.engine.models.registry import parse_config


def write_checkpoint(config: Config, folder: Path, version: int = 0) -> str:
    """Each version has the rows of every matrix in another order, as a stand-in for training."""
    path = write_config(config, folder)
    dummy = open_checkpoint(path, parse_config, dummy=True)
    tensors = {}
    for weight in dummy.config.tensors:
        for name in dummy.tensor_names(weight):
            tensor = dummy_stored_tensor(dummy, name).contiguous()
            if tensor.ndim > 1:
                tensor = tensor.view(torch.uint8).roll(version, 0).view(tensor.dtype)
            if name != weight and dummy.formats[weight] is MXFP4:
                tensor = tensor.view(torch.float8_e8m0fnu)
            tensors[name] = tensor
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return path
