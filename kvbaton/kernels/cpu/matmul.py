"""Linear layers and experts."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from kvbaton.kernels.cpu.compiler import Array, at
from kvbaton.kernels.cpu.panels import FP4_PER_WORD, PANEL, PLANES, SQUEEZED_LINE, SQUEEZES
from kvbaton.kernels.cpu.simd import LANES, Pointer, fma, helper, load, store
from kvbaton.kernels.cpu.squeeze import NOT_SQUEEZED
from kvbaton.kernels.cpu.tiles import TILE_ROWS, Weights, product, widen_panel
from kvbaton.kernels.cpu.words import per_word
from kvbaton.kernels.ops import FP4_BLOCK, FP8_BLOCK
from kvbaton.rounding import cdiv

ROW_BLOCK = 11 * TILE_ROWS  # rows that stay in the L2 cache while panels stream past
_WIDE_LINES = FP8_BLOCK  # widened at a time, so that they stay in the first-level cache
SCRATCH = (ROW_BLOCK + _WIDE_LINES) * PANEL


def _plain_panel(
    sums: Pointer, x: Pointer, stride: int, data: Array, span: Pointer, scales: Pointer, rows: int
) -> None:
    start, depth = data.data + span[0], span[2]
    following = (start + (cdiv(depth, PLANES) * PANEL if rows > TILE_ROWS else 0), data.stride)
    weights = Weights(start, data.stride, None, None)
    product(sums, x + span[1] * per_word(x), stride, weights, depth, rows, False, following)


def _squeezed_panel(
    sums: Pointer, x: Pointer, stride: int, data: Array, span: Pointer, scales: Pointer, rows: int
) -> None:
    wide, words, base = sums + ROW_BLOCK * PANEL, span[2], span[3]
    start, x, length = data.data + span[0], x + span[1] * per_word(x), PANEL if base == NOT_SQUEEZED else SQUEEZED_LINE
    if base != NOT_SQUEEZED and rows <= TILE_ROWS:
        return product(sums, x, stride, Weights(start, data.stride, None, base), words, rows, False)
    for first in range(0, max(1, words), _WIDE_LINES):
        lines, depth = start + first // PLANES * length, min(_WIDE_LINES, words - first)
        if base == NOT_SQUEEZED:
            widen_panel(wide, Weights(lines, data.stride, None, None), depth)
        else:
            widen_panel(wide, Weights(lines, data.stride, None, base), depth)
        following = (lines + cdiv(depth, PLANES) * length, data.stride)
        product(sums, x + first * per_word(x), stride, wide, depth, rows, first > 0, following)


def _fp8_panel(sums: Pointer, x: Pointer, stride: int, data: Array, span: Pointer, scales: Pointer, rows: int) -> None:
    wide, first, end = sums + ROW_BLOCK * PANEL, span[1], span[1] + span[2]
    for block in range(first // FP8_BLOCK, max(first, end - 1) // FP8_BLOCK + 1):
        start, stop = max(first, block * FP8_BLOCK), min(end, block * FP8_BLOCK + FP8_BLOCK)
        lines = data.data + span[0] + (start - first) // PLANES * PANEL
        weights, depth, goes_on = Weights(lines, data.stride, scales + block * PANEL, None), stop - start, start > first
        if rows <= TILE_ROWS:
            product(sums, x + start, stride, weights, depth, rows, goes_on)
        else:
            widen_panel(wide, weights, depth)
            following = (lines + depth // PLANES * PANEL, data.stride)
            product(sums, x + start, stride, wide, depth, rows, goes_on, following)


def _fp4_panel(sums: Pointer, x: Pointer, stride: int, data: Array, span: Pointer, scales: Pointer, rows: int) -> None:
    wide, codes, inputs = sums + ROW_BLOCK * PANEL, data.data + span[0], span[2]
    for start in range(0, inputs, _WIDE_LINES):
        stop = min(inputs, start + _WIDE_LINES)
        for block in range(start, stop, FP4_BLOCK):
            scale = codes + inputs // FP4_PER_WORD * PANEL + block // FP4_BLOCK * PANEL // 4
            weights = Weights(codes + block // FP4_PER_WORD * PANEL, 0, scale, None)
            if rows <= TILE_ROWS:
                product(sums, x + block, stride, weights, FP4_BLOCK, rows, block > 0)
            else:
                widen_panel(wide + (block - start) * PANEL, weights, FP4_BLOCK)
        if rows > TILE_ROWS:
            product(sums, x + start, stride, wide, stop - start, rows, start > 0)


def _panel(sums: Pointer, x: Pointer, stride: int, data: Array, span: Pointer, scales: Pointer, rows: int) -> None:
    """`sums[rows, PANEL] = x @ panel`. Kernels get one of those above, by the weights' type."""
    raise NotImplementedError


@overload(_panel, jit_options={"error_model": "numpy"}, strict=False)
def _choose_panel(sums: Any, x: Any, stride: Any, data: Any, span: Any, scales: Any, rows: Any) -> Any:
    if SQUEEZES and data[0].dtype in (types.uint16, types.uint32):
        return _squeezed_panel
    return {types.uint8: _fp8_panel, types.int32: _fp4_panel}.get(data[0].dtype, _plain_panel)


@helper
def _multiply(
    out: Array, x: Array, residual: Array, matrix: tuple[Array, Array, Array], which: tuple[int, ...], sums: Pointer
) -> None:
    """Some rows of one group of `x`, times some panels of one matrix of the stack."""
    data, spans, affine = matrix
    member, group, first_row, last_row, first_panel, last_panel = which
    for start in range(first_row, last_row, ROW_BLOCK):
        rows = min(ROW_BLOCK, last_row - start)
        for panel in range(first_panel, min(last_panel, spans.groups)):
            span, scales = at(spans, member, panel), at(affine, member, panel)
            _panel(sums, at(x, start, group), x.stride, data, span, scales + 2 * PANEL, rows)
            for lane in range(0, PANEL, LANES):
                column = panel * PANEL + lane
                count = out.width - column
                scale, bias = load(scales + lane, LANES, 0.0), load(scales + PANEL + lane, LANES, 0.0)
                for row in range(rows):
                    value = fma(load(sums + row * PANEL + lane, LANES, 0.0), scale, bias)
                    if residual.rows:
                        value = value + load(at(residual, start + row, group) + column, count, 0.0)
                    store(at(out, start + row, group) + column, count, value)


def linear(args: Pointer, task: int, scratch: Pointer) -> None:
    out, x, residual, data, spans, affine, panels = args[0]
    rest, block = divmod(task, cdiv(spans.groups, panels))
    row_block, head = divmod(rest, x.groups)
    start = row_block * ROW_BLOCK
    which = (head, head, start, min(start + ROW_BLOCK, x.rows), block * panels, (block + 1) * panels)
    _multiply(out, x, residual, (data, spans, affine), which, scratch)


def expert_linear(args: Pointer, task: int, scratch: Pointer) -> None:
    """Rows `starts[e]..starts[e + 1]` go through expert e."""
    out, x, residual, data, spans, affine, panels, starts = args[0]
    expert, block = divmod(task, cdiv(spans.groups, panels))
    which = (
        expert,
        np.int64(0),
        np.int64(starts[expert]),
        np.int64(starts[expert + 1]),
        block * panels,
        (block + 1) * panels,
    )
    _multiply(out, x, residual, (data, spans, affine), which, scratch)


def sort_by_expert(args: Pointer, task: int, scratch: Pointer) -> None:
    """A counting sort of (row, choice) pairs: `sources` names each sorted row, and `places` is the way back."""
    starts, sources, places, chosen, experts = args[0]
    for expert in range(experts + 1):
        starts[expert] = 0
    for row in range(chosen.rows):
        for choice in range(chosen.width):
            sources[row * chosen.width + choice] = at(places, row)[choice] = -1
            if 0 <= at(chosen, row)[choice] < experts:
                starts[at(chosen, row)[choice]] += 1
    for expert in range(experts):
        starts[expert + 1] += starts[expert]
    for row in range(chosen.rows):
        for choice in range(chosen.width):
            expert = at(chosen, row)[choice]
            if 0 <= expert < experts:
                starts[expert] -= 1
                sources[starts[expert]] = row
                at(places, row)[choice] = starts[expert]


def combine(args: Pointer, row: int, scratch: Pointer) -> None:
    out, results, places, weights, residual = args[0]
    for i in range(0, out.width, LANES):
        count = out.width - i
        total = load(at(residual, row) + i, count, 0.0)
        for choice in range(places.width):
            if at(places, row)[choice] >= 0:
                total = fma(load(at(results, at(places, row)[choice]) + i, count, 0.0), at(weights, row)[choice], total)
        store(at(out, row) + i, count, total)
