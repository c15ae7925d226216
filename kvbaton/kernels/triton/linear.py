"""Launches the kernels of `matmul.py`. It also packs their matrices, and rounds their rows."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from kvbaton.kernels.block_weights import BlockWeight
from kvbaton.kernels.integer_products import cut_into_pieces
from kvbaton.kernels.operands import FP8_BLOCK, Cache, Quantization, QuantizedWeight, Scaled
from kvbaton.kernels.quantization import FP8
from kvbaton.kernels.triton import block_packing, blocks, matmul
from kvbaton.kernels.triton.common import tl
from kvbaton.kernels.triton.launch import Launcher, constants, scaled_view, values_of, view
from kvbaton.kernels.triton.tiling import MatmulTile, num_parts, power_of_two
from kvbaton.rounding import cdiv, round_up

_FEW_OUTPUTS = 512  # up to this, few programs read each row, so they round it themselves
# An expert's tile is chosen for this share of the rows. The mean expert gets about a thirtieth of
# them, and the busiest far more.
_ROWS_PER_EXPERT_ROW = 8
_ROUNDED_ROWS = 16  # in a program of `round_rows` or `look_up`


class Packed(NamedTuple):
    """A packed matrix has the tensors of `matmul.Matrix`."""

    weight: Tensor
    bias: Tensor | None
    inputs: int
    depth: int  # inputs in a step of the main loop
    quantization: Quantization | None = None
    block_scales: Tensor | None = None
    output_scales: Tensor | None = None
    codes: blocks.BlockCodes | None = None

    @property
    def outputs(self) -> int:
        return self.weight.shape[1]

    @property
    def steps(self) -> int:
        return cdiv(self.inputs, self.depth)


class SideBySide(NamedTuple):
    """Joins matrices of different types, each of which has a launch of its own."""

    parts: tuple[Packed, ...]

    @property
    def inputs(self) -> int:
        return self.parts[0].inputs

    @property
    def outputs(self) -> int:
        return sum(part.outputs for part in self.parts)


AnyPacked = Packed | SideBySide


class Prerounded(Tensor):
    """These rows carry a copy that `norm_for` rounded for a matmul.

    It is a tensor, so that a model can use it as any other rows. A slice of rows keeps the copy. Any
    other torch op gives a plain tensor, which a matmul rounds to the same values.
    """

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
        if isinstance(self.rounded, Scaled):
            return self.of(part, Scaled(self.rounded.values[index], self.rounded.scales[index]))
        return self.of(part, self.rounded[index])


class ExpertLists(NamedTuple):
    order: Tensor  # [experts * pairs]: each expert's (row, choice) pairs
    counts: Tensor  # how many pairs each expert has


class _Setup(NamedTuple):
    """Holds what the launches of `linear` and `expert_linear` have in common."""

    grid: tuple[int, int, int]
    epilogue: matmul.Epilogue
    weights: matmul.Matrix
    plan: matmul.MatmulPlan


def _finite(limit: float | None) -> float | None:
    return float(limit) if limit is not None and limit < math.inf else None


class LinearOps:
    """Multiplies on tensor cores if `on_tensor_cores` is set, and otherwise in float32."""

    def __init__(self, launch: Launcher, on_tensor_cores: bool) -> None:
        self._launch = launch
        self._on_tensor_cores = on_tensor_cores

    def pack(self, weight: Tensor | QuantizedWeight | BlockWeight, bias: Tensor | None) -> Packed:
        """The result may share a tensor that is on the GPU already, so the caller must not change that."""
        is_mxfp4 = isinstance(weight, QuantizedWeight) and weight.quantization is Quantization.MXFP4
        if isinstance(weight, BlockWeight) or (isinstance(weight, QuantizedWeight) and is_mxfp4):
            return self.pack_pieces(*cut_into_pieces(weight), bias)
        bias = None if bias is None else self._padded(bias)
        if not isinstance(weight, QuantizedWeight):
            stack = weight if weight.ndim > 2 else weight[None]
            depth = 32 if weight.dtype == torch.float32 else 64
            return Packed(self._padded(stack, depth), bias, inputs=weight.shape[-1], depth=depth)

        is_stack = weight.values.ndim > 2
        values = weight.values if is_stack else weight.values[None]
        scales = weight.scales if is_stack else weight.scales[None]
        is_fp8 = weight.quantization is Quantization.FP8
        depth = FP8_BLOCK if is_fp8 else 64
        return Packed(
            weight=self._padded(values, depth),
            bias=bias,
            inputs=values.shape[2],
            depth=depth,
            quantization=weight.quantization,
            block_scales=self._padded(scales.mT) if is_fp8 else None,
            output_scales=None if is_fp8 else self._padded(scales),
        )

    def pack_pieces(
        self, pieces: Iterable[BlockWeight], members: int, outputs: int, bias: Tensor | None = None
    ) -> Packed:
        packed = block_packing.pack_blocks(pieces, members, outputs, self._launch)
        return Packed(
            weight=packed.low_plane,
            bias=None if bias is None else self._padded(bias),
            inputs=packed.inputs,
            depth=block_packing.STEP,
            output_scales=packed.output_scales,
            codes=packed.codes,
        )

    def _padded(self, tensor: Tensor, multiple: int = 1) -> Tensor:
        """Returns a tensor on the device, with its last dimension padded with zeros to that multiple.

        One that is there in that form already is kept, since a card may have no room for a layer's experts twice.
        """
        *outer, width = tensor.shape
        is_on_card = not tensor.is_cpu  # the host's memory may be a mapped file
        is_whole = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
        if is_on_card and is_whole and width % multiple == 0:
            return tensor.flatten().view(tensor.shape)  # a dimension of size 1 could have had any stride
        padded = torch.zeros(*outer, round_up(width, multiple), dtype=tensor.dtype, device=self._launch.device)
        padded[..., :width] = tensor
        return padded

    def look_up(self, matrix: Packed, ids: Tensor, out: Tensor | None = None) -> Tensor:
        out = self._launch.empty(len(ids), matrix.inputs) if out is None else out
        self._launch(
            blocks.look_up,
            (cdiv(len(ids), _ROUNDED_ROWS), matrix.steps),
            out=out,
            ids=ids,
            low_plane=matrix.weight,
            blocks=matrix.codes,
            output_scales=matrix.output_scales,
            rows=len(ids),
            width=matrix.inputs,
            ROWS=_ROUNDED_ROWS,
        )
        return out

    def operand_type(self, matrix: AnyPacked) -> torch.dtype:
        """Returns the type that rows are rounded to for this matrix."""
        if not self._on_tensor_cores:
            return torch.float32
        if isinstance(matrix, SideBySide):  # every kind of part can take this type
            return torch.bfloat16
        if matrix.weight.dtype == torch.float32:
            return torch.float32
        return FP8 if matrix.quantization is Quantization.FP8 else torch.bfloat16

    def empty_operand(self, matrix: AnyPacked, *rows: int) -> Cache:
        dtype = self.operand_type(matrix)
        width = round_up(matrix.inputs, FP8_BLOCK)
        values = self._launch.empty(*rows, width, dtype=dtype)
        if dtype != FP8:
            return values
        return Scaled(values, self._launch.empty(*rows, width // FP8_BLOCK))

    def operand(self, x: Tensor, matrix: AnyPacked) -> Cache:
        """Returns rows that the matmul can read. Whichever kernel rounds them, the values are the same."""
        is_aligned = all(step % 16 == 0 for step in (x.storage_offset(), *x.stride()[:-1]))
        can_stay = self._takes_float32_rows(matrix) and is_aligned and x.dtype == torch.float32
        return x if can_stay and not self._is_prerounded(x, matrix) else self.rounded(x, matrix)

    def _is_prerounded(self, x: Tensor, matrix: AnyPacked) -> bool:
        return isinstance(x, Prerounded) and values_of(x.rounded).dtype == self.operand_type(matrix)

    def rounded(self, x: Tensor, matrix: AnyPacked) -> Cache:
        """Returns rows with the layout of `empty_operand`, wherever they come from."""
        if self._is_prerounded(x, matrix):
            return cast(Prerounded, x).rounded
        out = self.empty_operand(matrix, *x.shape[:-1])
        self._round_rows(out, x)
        return out

    def _takes_float32_rows(self, matrix: AnyPacked) -> bool:
        if isinstance(matrix, SideBySide) or matrix.inputs % matrix.depth:
            return False
        if self.operand_type(matrix) == torch.float32:
            return True
        # In float32, the rows of a deeper step would not fit in every card's shared memory.
        return matrix.outputs <= _FEW_OUTPUTS and matrix.depth < FP8_BLOCK

    def _round_rows(self, out: Cache, x: Tensor, up: Tensor | None = None, limit: float | None = None) -> None:
        padded_width = values_of(out).shape[-1]
        heads = x.shape[1] if x.ndim > 2 else 1
        self._launch(
            matmul.round_rows,
            (cdiv(len(x), _ROUNDED_ROWS), padded_width // FP8_BLOCK, heads),
            out=scaled_view(out),
            x=x,
            up=up,
            limit=_finite(limit),
            rows=len(x),
            width=x.shape[-1],
            padded_width=padded_width,
            ROWS=_ROUNDED_ROWS,
        )

    def _by_parts(
        self, out: Cache, matrix: SideBySide, limit: float | None, multiply: Callable[[Tensor, Packed, slice], None]
    ) -> None:
        """Calls `multiply(its sums, part, its columns)` for each part, and then does any SwiGLU."""
        sums = values_of(out) if limit is None else self._launch.empty(len(values_of(out)), matrix.outputs)
        start = 0
        for part in matrix.parts:
            columns = slice(start, start + part.outputs)
            multiply(sums[..., columns], part, columns)
            start = columns.stop
        if limit is not None:
            gate, up = sums.chunk(2, 1)
            self._round_rows(out, gate, up, limit)

    def linear(
        self, out: Cache, x: Cache, matrix: AnyPacked, residual: Tensor | None = None, limit: float | None = None
    ) -> None:
        """With a `limit`, `out` gets the SwiGLU of the matmul's result."""
        if isinstance(matrix, SideBySide):

            def multiply(sums: Tensor, part: Packed, columns: slice) -> None:
                self.linear(sums, x, part, None if residual is None else residual[..., columns])

            return self._by_parts(out, matrix, limit, multiply)
        rows = len(values_of(x))
        stack = len(matrix.weight)
        parts = num_parts(stack, matrix.outputs, matrix.steps)
        tile = self._tile(rows, matrix)
        row_tiles = cdiv(rows, tile.rows)
        setup = self._set_up(out, x, matrix, residual, limit, tile, row_tiles=row_tiles, stack=stack, parts=parts)
        self._launch(
            matmul.linear,
            setup.grid,
            epilogue=setup.epilogue,
            x=scaled_view(x),
            weights=setup.weights,
            rows=rows,
            steps=matrix.steps,
            parts=parts,
            plan=setup.plan,
            num_warps=tile.warps,
        )

    def expert_linear(
        self,
        out: Cache,
        x: Cache,
        matrix: AnyPacked,
        lists: ExpertLists,
        *,
        first: int,
        rows: int,
        limit: float | None = None,
    ) -> None:
        """Multiplies each listed pair by its expert. The stack begins at expert `first`.

        An expert's inputs are never cut into parts, so its bits do not depend on how many other
        experts its rank has.
        """
        if isinstance(matrix, SideBySide):

            def multiply(sums: Tensor, part: Packed, _: slice) -> None:
                self.expert_linear(sums, x, part, lists, first=first, rows=rows)

            return self._by_parts(out, matrix, limit, multiply)
        pairs = len(values_of(out))
        experts = len(matrix.weight)
        tile = self._tile(cdiv(rows, _ROWS_PER_EXPERT_ROW), matrix)
        most_tiles = min(pairs, experts + pairs // tile.rows)
        setup = self._set_up(out, x, matrix, None, limit, tile, row_tiles=most_tiles, stack=1, parts=1)
        self._launch(
            matmul.expert_linear,
            setup.grid,
            epilogue=setup.epilogue,
            x=scaled_view(x),
            weights=setup.weights,
            order=lists.order,
            counts=lists.counts,
            capacity=pairs,
            first=first,
            experts=experts,
            pairs_per_row=pairs // len(values_of(x)),
            steps=matrix.steps,
            EXPERTS=power_of_two(experts),
            plan=setup.plan,
            num_warps=tile.warps,
        )

    def _tile(self, rows: int, matrix: Packed) -> MatmulTile:
        tiling = self._launch.tiling
        if not self._on_tensor_cores:
            return tiling.matmul_tile(1)
        if self._launch.card.capability < 90 and matrix.codes and not matrix.codes.FITS_BFLOAT16.value:
            # A warp of the large tile has 64 outputs there, and no registers for all their factors in float32.
            _, medium, _ = tiling.matmul_tiles
            rows = min(rows, medium.rows)
        return tiling.matmul_tile(rows)

    def _set_up(
        self,
        out: Cache,
        x: Cache,
        matrix: Packed,
        residual: Tensor | None,
        limit: float | None,
        tile: MatmulTile,
        *,
        row_tiles: int,
        stack: int,
        parts: int,
    ) -> _Setup:
        is_gated = limit is not None
        halves = 2 if is_gated else 1
        rows, *_, padded_width = values_of(out).shape
        group_width = tile.outputs if padded_width <= tile.outputs else FP8_BLOCK
        groups = cdiv(padded_width, group_width)
        partials = None
        counters = None
        if parts > 1 or is_gated or padded_width > matrix.outputs or isinstance(out, Scaled):
            partials = self._launch.empty(rows * stack * parts * matrix.outputs)
            counters = self._launch.counters(row_tiles * groups * stack)
        epilogue = matmul.Epilogue(
            out=scaled_view(out),
            residual=view(residual),
            width=matrix.outputs // halves,
            padded_width=padded_width,
            limit=_finite(limit),
            partials=partials,
            counters=counters,
        )
        weights = matmul.Matrix(
            elements=view(matrix.weight),
            blocks=matrix.codes,
            block_scales=view(matrix.block_scales),
            output_scales=view(matrix.output_scales),
            bias=matrix.bias,
        )
        plan = matmul.MatmulPlan(
            **constants(
                DOT=self._dot_type(x),
                DEPTH=matrix.depth,
                GATED=is_gated,
                GROUP=group_width,
                OUTPUTS=tile.outputs,
                ROWS=tile.rows,
                STAGES=self._stages(matrix, values_of(x), tile),
                CAPABILITY=self._launch.card.capability,
            )
        )
        programs_per_group = parts * halves * group_width // tile.outputs
        return _Setup((row_tiles * programs_per_group, groups, stack), epilogue, weights, plan)

    def _dot_type(self, x: Cache) -> Any:
        if isinstance(x, Scaled):
            return tl.float8e4nv
        return tl.bfloat16 if self._on_tensor_cores else tl.float32

    def _stages(self, matrix: Packed, x: Tensor, tile: MatmulTile) -> int:
        """Returns how many steps are prefetched into shared memory. Each output and row has a scale too."""
        output_bytes = matrix.depth * matrix.weight.itemsize + 4
        if matrix.codes:
            output_bytes = block_packing.step_bytes(matrix.codes)
        row_bytes = matrix.depth * x.itemsize + 4
        stage_bytes = tile.outputs * output_bytes + tile.rows * row_bytes
        fitting = self._launch.card.shared_bytes * 3 // 4 // stage_bytes
        return max(2, min(tile.stages, fitting))
