"""Reads this rank's share of a checkpoint a tensor at a time, packs it for a backend, and digests what it read."""

import math
import zlib
from collections.abc import Callable
from functools import lru_cache

import torch
from safetensors import safe_open
from torch import Tensor

from kvbaton.engine.cache.keys import digest
from kvbaton.engine.checkpoint.checkpoint import SCALE_SUFFIX, Checkpoint, scale_name, scale_shape
from kvbaton.engine.distributed.experts import DealtExperts
from kvbaton.engine.distributed.group import WHOLE, Shard, TensorParallelGroup
from kvbaton.engine.distributed.mesh import Axis
from kvbaton.engine.distributed.parallel_sizes import Stage
from kvbaton.engine.models.layers.mlp import ExpertStack
from kvbaton.kernels.ops import FP4_BLOCK, FP8_BLOCK, Matrix, Ops
from kvbaton.kernels.quantization import FP4_PAIR, FP8, dequantize_fp4, dequantize_fp8, quantize_int8
from kvbaton.refusals import InputError
from kvbaton.rounding import cdiv

Region = tuple[slice, ...]  # rows, then columns; a dimension that is left out is whole
_DUMMY_FP8_SCALE = 2.0**-8
_REOPEN_BYTES = 16 << 20  # opening a file parses its whole header, but what is read stays resident until it is closed


def dummy_tensor(name: str, shape: tuple[int, ...]) -> Tensor:
    """Seeded by its name, so every worker makes the same one."""
    if len(shape) == 1:
        return torch.zeros(shape) if name.endswith("bias") else torch.ones(shape)
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return ((torch.rand(shape, generator=generator) - 0.5) * (12 / shape[1]) ** 0.5).bfloat16()


def dummy_stored_tensor(checkpoint: Checkpoint, name: str) -> Tensor:
    """Any tensor of a checkpoint that has only a config, scales too, in the form that such a checkpoint stores it."""
    weight = name.removesuffix(SCALE_SUFFIX)
    spec, generator = checkpoint.config.tensors[weight], torch.Generator().manual_seed(zlib.crc32(name.encode()))
    if spec.ids_below:  # consecutive in each row, so that they differ
        firsts = torch.randint(spec.ids_below, (spec.shape[0], 1), generator=generator, device="cpu")
        return (firsts + torch.arange(spec.shape[1], device="cpu")) % spec.ids_below
    if weight in checkpoint.fp4_weights:
        outputs, inputs = spec.shape
        if name == weight:
            return torch.randint(256, (outputs, inputs // 2), generator=generator, dtype=FP4_PAIR)
        exponent = 127 - round(math.log2(3 * inputs**0.5))  # random codes have a deviation of about 3
        return torch.full((outputs, inputs // FP4_BLOCK), exponent, dtype=torch.uint8)
    if name != weight:
        return torch.full(scale_shape(spec.shape), _DUMMY_FP8_SCALE)
    tensor = dummy_tensor(name, spec.shape)
    return (tensor / _DUMMY_FP8_SCALE).to(FP8) if name in checkpoint.fp8_weights else tensor


def _is_finite(tensor: Tensor) -> bool:
    """Neither 8-bit float has an infinity, and their NaN has every bit set, apart from a sign."""
    if not tensor.is_floating_point() or not tensor.numel():
        return True
    if tensor.itemsize == 1:
        nan = 0x7F if tensor.dtype == FP8 else 0xFF
        return int((tensor.view(torch.uint8) & nan).max()) != nan
    return all(math.isfinite(extreme) for extreme in tensor.aminmax())  # a NaN makes both of them NaN


def weights_digest(read_digests: list[int]) -> str:
    """Of all that any rank has read, so it is the same for any number of ranks."""
    return digest(repr(sorted(set(read_digests))).encode(), size=8).hex()


class WeightLoader:
    """A family calls `linear`, `experts` and `float32` for what it needs, by the checkpoint's names.

    The weights' digest covers the name, region and bytes of each read. So a released family must go on reading the
    same regions, in any order and any number of times, or its stored pages are orphaned.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        ops: Ops,
        dtype: str,
        quantization: str | None,
        group: TensorParallelGroup,
        stage: Stage | None = None,
        data_parallel: Axis | None = None,
    ) -> None:
        """Without the last two, it loads every layer and deals out no experts."""
        self.ops = ops
        self.group = group
        self.stage = stage or Stage(range(checkpoint.config.num_hidden_layers), is_last=True)
        self._data_parallel = data_parallel or Axis()
        self.dtype: torch.dtype = getattr(torch, dtype)
        self._int8 = quantization == "int8"
        self._checkpoint = checkpoint
        self._headers = checkpoint.headers
        self._shapes = checkpoint.config.tensor_shapes
        self._fp8_weights = checkpoint.fp8_weights
        self._fp4_weights = checkpoint.fp4_weights
        self._open = lru_cache(1)(lambda file: safe_open(file, "pt"))
        self._bytes_since_open = 0
        self.read_digests: list[int] = []

    def linear(self, *modules: str, outputs: Shard = WHOLE, inputs: Shard = WHOLE) -> Matrix:
        """One matrix for modules that take the same input; their outputs come side by side."""
        bias = None
        if any(f"{module}.bias" in self._shapes for module in modules):
            bias = torch.cat([self._bias(module, outputs) for module in modules])
        if inputs.number > 0:  # such shards' outputs are added up, and the bias must count once
            bias = None
        return self._pack_stack([modules], bias, outputs, inputs)

    def grouped(self, module: str, num_groups: int, outputs: Shard) -> Matrix:
        """A stack of matrices that the checkpoint has as one, with their outputs one after another."""
        return self._pack_stack([(module,)], None, outputs, WHOLE, num_groups)

    def experts(self, prefix: str, experts: slice, *modules: str) -> Matrix:
        """A stack with such a matrix for each of those experts."""
        numbers = range(experts.start, experts.stop)
        stack = [tuple(f"{prefix}.{number}.{module}" for module in modules) for number in numbers]
        names = [f"{module}.weight" for joined in stack for module in joined]
        if self._data_parallel.size > 1:
            self._check_stored_alike(prefix, modules)
        if not self._fp4_weights.issuperset(names):
            return self._pack_stack(stack, None, WHOLE, WHOLE)
        parts = zip(*map(self._read_fp4, names), strict=True)
        pairs, scales = (torch.cat(tensors).unflatten(0, (len(numbers), -1)) for tensors in parts)
        return self.ops.pack(pairs, None, scales)

    def deal_experts(self, load: Callable[[slice], ExpertStack], width: int) -> DealtExperts | None:
        """One layer's. None if there are no other groups to deal them to."""
        if self._data_parallel.size == 1:
            return None
        ranks = self.group.ranks
        experts = Shard(ranks.rank, ranks.size).part_of(self._checkpoint.config.n_routed_experts)
        return DealtExperts(self.ops, self._data_parallel, experts, width, load)

    def ids(self, name: str) -> Tensor:
        """As int32. Kernels index by them unchecked, so they are checked here."""
        ids, limit = self.read_raw(name), self._checkpoint.config.tensors[name].ids_below
        if ids.min() < 0 or ids.max() >= limit:
            raise InputError(f"{name} has a value outside 0 to {limit - 1}")
        return ids.to(self.ops.device, torch.int32, copy=True)

    def float32(self, name: str) -> Tensor:
        return self.read(name).to(torch.float32, copy=True)

    def pack(self, weight: Tensor, bias: Tensor | None = None, force_int8: bool = False) -> Matrix:
        if self._int8 or force_int8:
            rounded, scale = quantize_int8(weight)
            return self.ops.pack(rounded, bias, scale)
        return self.ops.pack(weight.to(self.dtype), bias)

    def read(self, name: str, region: Region = ()) -> Tensor:
        """On the device, and widened if it is quantized. It may map the file, so keep only copies of it."""
        if name in self._fp4_weights:
            return dequantize_fp4(*self._read_fp4(name))[region]
        tensor = self.read_raw(name, region).to(self.ops.device)
        if name not in self._fp8_weights:
            return tensor
        first_column = region[1].start if len(region) > 1 else 0
        first_block, offset_in_block = divmod(first_column, FP8_BLOCK)
        from_block_edge = torch.nn.functional.pad(tensor.float(), (offset_in_block, 0))
        return dequantize_fp8(from_block_edge, self._row_scales(name, region)[:, first_block:])[:, offset_in_block:]

    def read_raw(self, name: str, region: Region = ()) -> Tensor:
        """As the checkpoint has it."""
        if self._bytes_since_open > _REOPEN_BYTES:
            self._open.cache_clear()
            self._bytes_since_open = 0
        if self._headers is None or name not in self._headers:
            tensor = self._dummy(name)[region].contiguous()
        else:
            tensor = self._open(self._headers[name].file).get_slice(name)[region or slice(None)].contiguous()
            self._bytes_since_open += tensor.nbytes
            if self._checkpoint.must_be_finite and not _is_finite(tensor):
                raise InputError(f"{name} has NaN or infinity in it")
        bounds = [(part.start, part.stop) for part in region]
        checksum = zlib.crc32(tensor.view(torch.uint8).numpy().data) if tensor.numel() else 0
        read_digest = digest(repr((name, bounds, checksum)).encode(), size=8)
        self.read_digests.append(int.from_bytes(read_digest, "little", signed=True))
        return tensor

    def _check_stored_alike(self, prefix: str, modules: tuple[str, ...]) -> None:
        """A stack of mixed types is widened, so such experts' bits would depend on how they are dealt."""
        numbers = range(self._checkpoint.config.n_routed_experts)
        for module in modules:
            names = (f"{prefix}.{number}.{module}.weight" for number in numbers)
            if len({(name in self._fp8_weights, name in self._fp4_weights) for name in names}) > 1:
                raise InputError(f"--dp-size must be 1, since only some of {prefix}.*.{module} are quantized")

    def _dummy(self, name: str) -> Tensor:
        return dummy_stored_tensor(self._checkpoint, name)

    def _read_fp4(self, name: str) -> tuple[Tensor, Tensor]:
        pairs, scales = self.read_raw(name), self.read_raw(scale_name(name, self._headers))
        return pairs.view(FP4_PAIR).to(self.ops.device), scales.view(torch.uint8).to(self.ops.device)

    def _bias(self, module: str, outputs: Shard) -> Tensor:
        """Zeros for a module that has none."""
        if f"{module}.bias" in self._shapes:
            bias = self.float32(f"{module}.bias")
        else:
            bias = torch.zeros(self._shapes[f"{module}.weight"][0], device=self.ops.device)
        return bias[outputs.part_of(len(bias))]

    def _row_scales(self, name: str, region: Region) -> Tensor:
        """`[rows, blocks]`. With scales of its own for each row, a matrix can be joined or cut at any row."""
        block_scales = self.read_raw(scale_name(name, self._headers)).to(self.ops.device, torch.float32)
        num_rows = self._shapes[name][0]
        return block_scales.repeat_interleave(FP8_BLOCK, 0)[:num_rows][region[:1]]

    def _pack_stack(
        self, stack: list[tuple[str, ...]], bias: Tensor | None, outputs: Shard, inputs: Shard, num_groups: int = 1
    ) -> Matrix:
        """Each matrix of the stack is several modules' weights, joined by their outputs, or one of their groups."""
        names = [f"{module}.weight" for modules in stack for module in modules]
        columns = inputs.part_of(self._shapes[names[0]][1])
        num_columns = columns.stop - columns.start
        regions = {name: (outputs.part_of(self._shapes[name][0]), columns) for name in names}
        shape = (len(stack) * num_groups, -1, num_columns)
        stays_fp8 = not self._int8 and self._fp8_weights.issuperset(names) and columns.start % FP8_BLOCK == 0
        if not stays_fp8:
            return self.pack(torch.cat([self.read(name, regions[name]) for name in names]).view(shape), bias)

        heights = [rows.stop - rows.start for rows, _ in regions.values()]
        weight = torch.empty(sum(heights), num_columns, dtype=FP8, device=self.ops.device)
        for name, part in zip(names, weight.split(heights), strict=True):
            part.copy_(self.read_raw(name, regions[name]))
        blocks = slice(columns.start // FP8_BLOCK, cdiv(columns.stop, FP8_BLOCK))
        scales = torch.cat([self._row_scales(name, regions[name])[:, blocks] for name in names])
        return self.ops.pack(weight.view(shape), bias, scales.unflatten(0, shape[:2]))
