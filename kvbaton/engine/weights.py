"""Reads a checkpoint's tensors one at a time, packs them for a backend, and digests what it read."""

import hashlib
import zlib

import torch
from safetensors import safe_open
from torch import Tensor

from kvbaton.engine.checkpoint import Checkpoint, scale_shape
from kvbaton.engine.config import tensor_shapes
from kvbaton.kernels.ops import BLOCK, FP8, Matrix, Ops, dequantize_fp8, quantize_int8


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
        self._fp8 = checkpoint.fp8
        self._sums: dict[str, int] = {}

    @property
    def digest(self) -> str:
        return hashlib.blake2b(repr(sorted(self._sums.items())).encode(), digest_size=8).hexdigest()

    def _dummy(self, name: str) -> Tensor:
        if name.endswith("_scale_inv"):
            return torch.full(scale_shape(self._shapes[name.removesuffix("_scale_inv")]), 2.0**-8)
        tensor = dummy_tensor(name, self._shapes[name])
        return (tensor * 2**8).to(FP8) if name in self._fp8 else tensor

    def stored(self, name: str) -> Tensor:
        """As the checkpoint has it. May map the file, so keep only copies of it."""
        if self._stored is None:
            tensor = self._dummy(name)
        else:
            with safe_open(self._stored[name].file, "pt") as file:
                tensor = file.get_tensor(name)
        if name not in self._sums:
            self._sums[name] = zlib.crc32(tensor.view(torch.uint8).numpy().data)
        return tensor

    def _scales(self, name: str) -> Tensor:
        """A line for each output, so that matrices can be joined or cut wherever their blocks end."""
        blocks = self.stored(f"{name}_scale_inv").to(self.ops.device, torch.float32)
        return blocks.repeat_interleave(BLOCK, 0)[: self._shapes[name][0]]

    def read(self, name: str) -> Tensor:
        """On the device, and widened if it is FP8. Keep only copies of this too."""
        tensor = self.stored(name).to(self.ops.device)
        return dequantize_fp8(tensor, self._scales(name)) if name in self._fp8 else tensor

    def vector(self, name: str) -> Tensor:
        return self.read(name).to(torch.float32, copy=True)

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        if self._quantize:
            rounded, scale = quantize_int8(weight)
            return self.ops.pack(rounded, bias, scale)
        return self.ops.pack(weight.to(self.dtype), bias)

    def _joined(self, members: list[tuple[str, ...]], bias: Tensor | None) -> Matrix:
        """A stack of matrices, each made of modules side by side. It stays FP8 if all of them are."""
        names = [f"{module}.weight" for modules in members for module in modules]
        shape = (len(members), -1, self._shapes[names[0]][1])
        if self._quantize or not self._fp8.issuperset(names):
            return self.pack(torch.cat([self.read(name) for name in names]).view(shape), bias)
        sizes = [self._shapes[name][0] for name in names]
        weight = torch.empty(sum(sizes), shape[2], dtype=FP8, device=self.ops.device)
        for name, part in zip(names, weight.split(sizes), strict=True):
            part.copy_(self.stored(name))
        scale = torch.cat([self._scales(name) for name in names]).unflatten(0, shape[:2])
        return self.ops.pack(weight.view(shape), bias, scale)

    def linear(self, *modules: str) -> Matrix:
        """One matrix for modules that take the same input; their outputs come side by side."""
        if not any(f"{module}.bias" in self._shapes for module in modules):
            return self._joined([modules], None)
        biases = [
            self.vector(f"{module}.bias")
            if f"{module}.bias" in self._shapes
            else torch.zeros(self._shapes[f"{module}.weight"][0], device=self.ops.device)
            for module in modules
        ]
        return self._joined([modules], torch.cat(biases))

    def experts(self, prefix: str, count: int, *modules: str) -> Matrix:
        return self._joined([tuple(f"{prefix}.{n}.{module}" for module in modules) for n in range(count)], None)
