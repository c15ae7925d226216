"""Reads this rank's share of a checkpoint a tensor at a time, packs it for a backend, and digests what it read."""

import hashlib
import zlib

import torch
from safetensors import safe_open
from torch import Tensor

from kvbaton.engine.distributed.group import Group, Slice
from kvbaton.engine.models.checkpoint import Checkpoint, scale_shape
from kvbaton.engine.models.hub_config import tensor_shapes
from kvbaton.kernels.ops import BLOCK, FP8, Matrix, Ops, dequantize_fp8, quantize_int8

Cut = tuple[slice, ...]  # rows, then columns; what is left out is whole
_ALL = slice(None)


def dummy_tensor(name: str, shape: tuple[int, ...]) -> Tensor:
    """Seeded by its name, so every worker makes the same one."""
    if len(shape) == 1:
        return torch.zeros(shape) if name.endswith("bias") else torch.ones(shape)
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return ((torch.rand(shape, generator=generator) - 0.5) * (12 / shape[1]) ** 0.5).bfloat16()


def _hash(value: object) -> bytes:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).digest()


class Weights:
    def __init__(
        self, checkpoint: Checkpoint, ops: Ops, dtype: str, quantization: str | None, group: Group | None = None
    ) -> None:
        self.ops, self.group = ops, group or Group()
        self.dtype: torch.dtype = getattr(torch, dtype)
        self._quantize = quantization == "int8"
        self._stored, self._shapes = checkpoint.tensors, tensor_shapes(checkpoint.config)
        self._fp8 = checkpoint.fp8
        self._sums: list[int] = []

    def digest(self) -> str:
        """Of all that any rank has read, so it is the same at every degree."""
        return _hash(sorted(set(self.group.everyones(self._sums)))).hex()

    def _dummy(self, name: str) -> Tensor:
        if name.endswith("_scale_inv"):
            return torch.full(scale_shape(self._shapes[name.removesuffix("_scale_inv")]), 2.0**-8)
        tensor = dummy_tensor(name, self._shapes[name])
        return (tensor * 2**8).to(FP8) if name in self._fp8 else tensor

    def stored(self, name: str, cut: Cut = ()) -> Tensor:
        """As the checkpoint has it. May map the file, so keep only copies of it."""
        if self._stored is None:
            tensor = self._dummy(name)[cut].contiguous()
        else:
            with safe_open(self._stored[name].file, "pt") as file:
                tensor = file.get_slice(name)[cut or _ALL].contiguous()
        where = [(part.start, part.stop) for part in cut]
        checksum = zlib.crc32(tensor.view(torch.uint8).numpy().data) if tensor.numel() else 0
        self._sums.append(int.from_bytes(_hash((name, where, checksum)), "little", signed=True))
        return tensor

    def _scales(self, name: str, cut: Cut) -> Tensor:
        """A line for each output, so that matrices can be joined or cut wherever their blocks end."""
        blocks = self.stored(f"{name}_scale_inv").to(self.ops.device, torch.float32)
        return blocks.repeat_interleave(BLOCK, 0)[: self._shapes[name][0]][cut[:1]]

    def read(self, name: str, cut: Cut = ()) -> Tensor:
        """On the device, and widened if it is FP8. Keep only copies of this too."""
        tensor = self.stored(name, cut).to(self.ops.device)
        if name not in self._fp8:
            return tensor
        first, lead = divmod(cut[1].start if len(cut) > 1 else 0, BLOCK)
        from_block_edge = torch.nn.functional.pad(tensor.float(), (lead, 0))
        return dequantize_fp8(from_block_edge, self._scales(name, cut)[:, first:])[:, lead:]

    def vector(self, name: str) -> Tensor:
        return self.read(name).to(torch.float32, copy=True)

    def pack(self, weight: Tensor, bias: Tensor | None = None, rough: bool = False) -> Matrix:
        """`rough` asks for int8 whatever the flags say."""
        if self._quantize or rough:
            rounded, scale = quantize_int8(weight)
            return self.ops.pack(rounded, bias, scale)
        return self.ops.pack(weight.to(self.dtype), bias)

    def _joined(self, members: list[tuple[str, ...]], bias: Tensor | None, outputs: Slice, inputs: Slice) -> Matrix:
        """A stack of matrices, each of modules side by side. FP8 stays so if it is cut at a block's edge."""
        names = [f"{module}.weight" for modules in members for module in modules]
        columns = inputs.cut(self._shapes[names[0]][1])
        cuts = {name: (outputs.cut(self._shapes[name][0]), columns) for name in names}
        shape = (len(members), -1, columns.stop - columns.start)
        if self._quantize or not self._fp8.issuperset(names) or columns.start % BLOCK:
            return self.pack(torch.cat([self.read(name, cuts[name]) for name in names]).view(shape), bias)
        sizes = [rows.stop - rows.start for rows, _ in cuts.values()]
        weight = torch.empty(sum(sizes), shape[2], dtype=FP8, device=self.ops.device)
        for name, part in zip(names, weight.split(sizes), strict=True):
            part.copy_(self.stored(name, cuts[name]))
        blocks = slice(columns.start // BLOCK, -(-columns.stop // BLOCK))
        scale = torch.cat([self._scales(name, cuts[name])[:, blocks] for name in names]).unflatten(0, shape[:2])
        return self.ops.pack(weight.view(shape), bias, scale)

    def linear(self, *modules: str, outputs: Slice = Slice(), inputs: Slice = Slice()) -> Matrix:  # noqa: B008
        """One matrix for modules that take the same input; their outputs come side by side."""
        if not any(f"{module}.bias" in self._shapes for module in modules):
            return self._joined([modules], None, outputs, inputs)
        biases = [
            self.vector(f"{module}.bias")
            if f"{module}.bias" in self._shapes
            else torch.zeros(self._shapes[f"{module}.weight"][0], device=self.ops.device)
            for module in modules
        ]
        bias = torch.cat([bias[outputs.cut(len(bias))] for bias in biases])
        return self._joined([modules], None if inputs.number else bias, outputs, inputs)

    def experts(self, prefix: str, which: slice, *modules: str) -> Matrix:
        members = [tuple(f"{prefix}.{n}.{module}" for module in modules) for n in range(which.start, which.stop)]
        return self._joined(members, None, Slice(), Slice())
