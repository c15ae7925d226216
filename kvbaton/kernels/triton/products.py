"""The host's side of `matmul.py`: packs matrices, gets rows into their type, and launches."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvbaton.kernels.ops import FP4_BLOCK, FP8_BLOCK, Cache, Scaled
from kvbaton.kernels.quantization import FP4_PAIR, FP8
from kvbaton.kernels.triton import matmul
from kvbaton.kernels.triton.common import tl
from kvbaton.kernels.triton.launch import Launcher, constants, quantized, view
from kvbaton.kernels.triton.tiling import ProductTile, num_parts, power_of_two
from kvbaton.rounding import cdiv, round_up

_NARROW_OUTPUTS = 512  # up to this, few programs read each row, so they round it themselves
_ROWS_PER_EXPERT_ROW = 8  # for choosing a tile. An expert gets about a thirtieth of the rows, and the busiest far more
_DOTS = {FP8: tl.float8e4nv, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}


class Packed(NamedTuple):
    """As `matmul.Weights` has it."""

    weight: Tensor
    scales: Tensor | None
    gains: Tensor | None
    bias: Tensor | None
    inputs: int
    depth: int  # inputs in a step

    @property
    def outputs(self) -> int:
        return self.weight.shape[1]

    @property
    def steps(self) -> int:
        return cdiv(self.inputs, self.depth)


class Prerounded(Tensor):
    """Rows whose producer also left them as some matrix takes them. Any op but a slice of rows gives a plain tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    rounded: Cache

    @classmethod
    def of(cls, x: Tensor, rounded: Cache) -> "Prerounded":
        both = x.as_subclass(cls)
        both.rounded = rounded
        return both

    def __getitem__(self, index: Any) -> Tensor:
        part = super().__getitem__(index)
        if not isinstance(index, slice):
            return part
        rounded = self.rounded
        return self.of(part, Scaled(*(x[index] for x in rounded)) if isinstance(rounded, Scaled) else rounded[index])


class ExpertLists(NamedTuple):
    order: Tensor  # [experts * pairs]: each expert's (row, choice) pairs
    counts: Tensor
    first: int  # the stack's first expert


class Products:
    """With `narrow`, they run on tensor cores."""

    def __init__(self, launch: Launcher, narrow: bool) -> None:
        self._launch = launch
        self._narrow = narrow

    def pack(self, weight: Tensor, bias: Tensor | None, scale: Tensor | None) -> Packed:
        if weight.ndim == 2:
            weight, scale = weight[None], None if scale is None else scale[None]
        in_blocks, per_item = weight.dtype in (FP8, FP4_PAIR), 2 if weight.dtype == FP4_PAIR else 1
        inputs, depth = per_item * weight.shape[2], FP8_BLOCK if in_blocks else 32 if weight.itemsize == 4 else 64
        scales, gains = None, None
        if scale is not None and weight.dtype == FP4_PAIR:
            scales = self._padded(self._padded(scale, FP8_BLOCK // FP4_BLOCK).view(torch.int32).mT, 1)
        elif scale is not None and in_blocks:
            scales = self._padded(scale.mT, 1)
        elif scale is not None:
            gains = self._padded(scale, 1)
        bias = None if bias is None else self._padded(bias, 1)
        return Packed(self._padded(weight, depth // per_item), scales, gains, bias, inputs, depth)

    def _padded(self, tensor: Tensor, multiple: int) -> Tensor:
        """A copy on the device."""
        *outer, width = tensor.shape
        padded = torch.zeros(*outer, round_up(width, multiple), dtype=tensor.dtype, device=self._launch.device)
        padded[..., :width] = tensor
        return padded

    def operand_type(self, matrix: Packed) -> torch.dtype:
        stored = matrix.weight.dtype
        return (
            torch.float32 if not self._narrow or stored == torch.float32 else FP8 if stored == FP8 else torch.bfloat16
        )

    def empty_operand(self, matrix: Packed, *rows: int) -> Cache:
        dtype, width = self.operand_type(matrix), round_up(matrix.inputs, FP8_BLOCK)
        values = self._launch.empty(*rows, width, dtype=dtype)
        return Scaled(values, self._launch.empty(*rows, width // FP8_BLOCK)) if dtype == FP8 else values

    def operand(self, x: Tensor, matrix: Packed) -> Cache:
        """Whichever kernel rounds the rows, the values are the same."""
        dtype = self.operand_type(matrix)
        if isinstance(x, Prerounded) and quantized(x.rounded).elements.data.dtype == dtype:
            return x.rounded
        rounds_itself = dtype == torch.float32 or (dtype == torch.bfloat16 and matrix.outputs <= _NARROW_OUTPUTS)
        is_aligned = all(step % 16 == 0 for step in (x.storage_offset(), *x.stride()[:-1]))
        if rounds_itself and is_aligned and x.dtype == torch.float32 and matrix.inputs % matrix.depth == 0:
            return x
        out, blocks = self.empty_operand(matrix, *x.shape[:-1]), cdiv(matrix.inputs, FP8_BLOCK)
        grid = (cdiv(len(x), 16), blocks, x.shape[1] if x.ndim > 2 else 1)
        self._launch(matmul.round_rows, grid, quantized(out), x, len(x), matrix.inputs, blocks * FP8_BLOCK, ROWS=16)
        return out

    def linear(
        self, out: Cache, x: Cache, matrix: Packed, residual: Tensor | None = None, limit: float | None = None
    ) -> None:
        """With a `limit`, `out` gets the SwiGLU of the product."""
        rows, stack = len(quantized(x).elements.data), len(matrix.weight)
        parts, tile = num_parts(stack, matrix.outputs, matrix.steps), self._tile(rows)
        grid, arguments, plan = self._prepare(
            out, x, matrix, residual, limit, tile, cdiv(rows, tile.rows), stack, parts
        )
        self._launch(matmul.linear, grid, *arguments, rows, matrix.steps, parts, plan, num_warps=tile.warps)

    def expert_linear(
        self, out: Cache, x: Cache, matrix: Packed, lists: ExpertLists, rows: int, limit: float | None = None
    ) -> None:
        """An expert's inputs are never cut, so its bits do not depend on how many others its rank has."""
        pairs, experts = len(quantized(out).elements.data), len(matrix.weight)
        tile = self._tile(cdiv(rows, _ROWS_PER_EXPERT_ROW))
        most_tiles = min(pairs, experts + pairs // tile.rows)
        grid, arguments, plan = self._prepare(out, x, matrix, None, limit, tile, most_tiles, stack=1, parts=1)
        sizes = (pairs, lists.first, experts, pairs // len(quantized(x).elements.data), matrix.steps)
        arguments += (lists.order, lists.counts, *sizes, power_of_two(experts), plan)
        self._launch(matmul.expert_linear, grid, *arguments, num_warps=tile.warps)

    def _tile(self, rows: int) -> ProductTile:
        return self._launch.tiling.product_tile(rows if self._narrow else 1)

    def _prepare(
        self,
        out: Cache,
        x: Cache,
        matrix: Packed,
        residual: Tensor | None,
        limit: float | None,
        tile: ProductTile,
        row_tiles: int,
        stack: int,
        parts: int,
    ) -> tuple[tuple[int, int, int], tuple[Any, ...], matmul.Plan]:
        target, source, halves = quantized(out), quantized(x), 1 if limit is None else 2
        rows, padded_width = len(target.elements.data), target.elements.data.shape[-1]
        group = tile.outputs if padded_width <= tile.outputs else FP8_BLOCK
        groups, partials, counters = cdiv(padded_width, group), None, None
        if parts > 1 or limit is not None or padded_width > matrix.outputs or isinstance(out, Scaled):
            partials = self._launch.empty(rows * stack * parts * matrix.outputs)
            counters = self._launch.counters(row_tiles * groups * stack)
        clamp = float(limit) if limit is not None and limit < math.inf else None
        result = matmul.Result(
            target, view(residual), matrix.outputs // halves, padded_width, clamp, partials, counters
        )
        weights = matmul.Weights(view(matrix.weight), view(matrix.scales), view(matrix.gains), matrix.bias)
        dot = _DOTS[FP8 if isinstance(x, Scaled) else torch.bfloat16 if self._narrow else torch.float32]
        stages = self._stages(matrix, source.elements.data, tile)
        card = self._launch.card.capability
        plan = matmul.Plan(*constants(dot, matrix.depth, halves > 1, group, tile.outputs, tile.rows, stages, card))
        grid = (row_tiles * parts * halves * group // tile.outputs, groups, stack)
        return grid, (result, source, weights), plan

    def _stages(self, matrix: Packed, x: Tensor, tile: ProductTile) -> int:
        line_bytes = matrix.weight.shape[2] // matrix.steps * matrix.weight.itemsize
        stage_bytes = tile.outputs * (line_bytes + 4) + tile.rows * (matrix.depth * x.itemsize + 4)
        return max(2, min(tile.stages, self._launch.card.shared_bytes * 3 // 4 // stage_bytes))
