"""Reads a checkpoint's tensors one at a time, packs them for a backend, and digests what it read."""

import hashlib
import zlib

import torch
from safetensors import safe_open
from torch import Tensor

from kvbaton.engine.checkpoint import Checkpoint
from kvbaton.engine.config import tensor_shapes
from kvbaton.kernels.ops import Matrix, Ops, quantize_int8


def dummy_tensor(name: str, shape: tuple[int, ...]) -> Tensor:
    """Seeded by its name, so every worker makes the same one."""
    if len(shape) == 1:
        return torch.zeros(shape) if name.endswith("bias") else torch.ones(shape)
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return ((torch.rand(shape, generator=generator) - 0.5) * (12 / shape[1]) ** 0.5).bfloat16()


class Weights:
    def __init__(self, checkpoint: Checkpoint, ops: Ops, dtype: str, quantization: str | None) -> None:
        self.ops = ops
        self.dtype: torch.dtype = getattr(torch, dtype)
        self._quantize = quantization == "int8"
        self._stored, self._shapes = checkpoint.tensors, tensor_shapes(checkpoint.config)
        self._sums: dict[str, int] = {}

    @property
    def digest(self) -> str:
        return hashlib.blake2b(repr(sorted(self._sums.items())).encode(), digest_size=8).hexdigest()

    def read(self, name: str) -> Tensor:
        """May map the file, so keep only copies of it."""
        if self._stored is None:
            tensor = dummy_tensor(name, self._shapes[name])
        else:
            with safe_open(self._stored[name].file, "pt") as file:
                tensor = file.get_tensor(name)
        if name not in self._sums:
            self._sums[name] = zlib.crc32(tensor.view(torch.uint8).numpy().data)
        return tensor

    def vector(self, name: str) -> Tensor:
        return self.read(name).to(torch.float32, copy=True)

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        if self._quantize:
            rounded, scale = quantize_int8(weight)
            return self.ops.pack(rounded, bias, scale)
        return self.ops.pack(weight.to(self.dtype), bias)

    def _joined(self, modules: tuple[str, ...]) -> Tensor:
        return torch.cat([self.read(f"{module}.weight") for module in modules])

    def linear(self, *modules: str) -> Matrix:
        """One matrix for modules that take the same input; their outputs come side by side."""
        biases = [
            self.vector(f"{module}.bias")
            if f"{module}.bias" in self._shapes
            else torch.zeros(self._shapes[f"{module}.weight"][0])
            for module in modules
        ]
        return self.pack(self._joined(modules), torch.cat(biases))

    def experts(self, prefix: str, count: int, *modules: str) -> Matrix:
        names = [tuple(f"{prefix}.{expert}.{module}" for module in modules) for expert in range(count)]
        return self.pack(torch.stack([self._joined(expert) for expert in names]))
