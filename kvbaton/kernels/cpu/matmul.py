"""These kernels compute linear layers and experts."""

from typing import Any, NamedTuple

import numpy as np
from numba.extending import overload

from kvbaton.kernels.cpu.arguments import ArrayArg, at
from kvbaton.kernels.cpu.packing import SPAN_BASE, SPAN_DEPTH, SPAN_FIRST, SPAN_OFFSET
from kvbaton.kernels.cpu.panels import FP4_PER_WORD, PANEL, PLANES, SQUEEZED_ROW, PanelFormat
from kvbaton.kernels.cpu.simd import LANES, Pointer, fma, helper, load, store
from kvbaton.kernels.cpu.squeeze import NOT_SQUEEZED
from kvbaton.kernels.cpu.tiles import TILE_ROWS, PackedPanel, multiply, widen_panel
from kvbaton.kernels.cpu.words import per_word
from kvbaton.kernels.operands import FP4_BLOCK, FP8_BLOCK
from kvbaton.rounding import cdiv

ROW_BLOCK = 11 * TILE_ROWS  # rows that stay in the L2 cache while panels stream past
_WIDE_DEPTH = FP8_BLOCK  # inputs that are widened at a time, and stay in the L1 cache
SCRATCH = (ROW_BLOCK + _WIDE_DEPTH) * PANEL  # the sums, and then the widened weights


class _Span(NamedTuple):
    """Says where a panel is stored, and which inputs it has."""

    format: PanelFormat
    start: Pointer
    plane_stride: int
    first: int  # the first input, in words
    depth: int  # the number of inputs, in words
    base: int
    block_scales: Pointer  # for FP8


def _plain_panel(sums: Pointer, x: Pointer, stride: int, rows: int, span: _Span) -> None:
    length = cdiv(span.depth, PLANES) * PANEL
    following = (span.start + (length if rows > TILE_ROWS else 0), span.plane_stride)
    weights = PackedPanel(span.format, span.start, span.plane_stride, scales=None, base=None)
    multiply(sums, x + span.first * per_word(x), stride, weights, span.depth, rows, False, following)


def _squeezed_panel(sums: Pointer, x: Pointer, stride: int, rows: int, span: _Span) -> None:
    wide = sums + ROW_BLOCK * PANEL
    x = x + span.first * per_word(x)
    is_squeezed = span.base != NOT_SQUEEZED
    row_length = SQUEEZED_ROW if is_squeezed else PANEL
    if is_squeezed and rows <= TILE_ROWS:
        whole = PackedPanel(span.format, span.start, span.plane_stride, scales=None, base=span.base)
        return multiply(sums, x, stride, whole, span.depth, rows, False)
    for first in range(0, max(1, span.depth), _WIDE_DEPTH):
        start = span.start + first // PLANES * row_length
        depth = min(_WIDE_DEPTH, span.depth - first)
        if not is_squeezed:
            plain = PackedPanel(span.format, start, span.plane_stride, scales=None, base=None)
            widen_panel(wide, plain, depth)
        else:
            squeezed = PackedPanel(span.format, start, span.plane_stride, scales=None, base=span.base)
            widen_panel(wide, squeezed, depth)
        following = (start + cdiv(depth, PLANES) * row_length, span.plane_stride)
        multiply(sums, x + first * per_word(x), stride, wide, depth, rows, first > 0, following)


def _fp8_panel(sums: Pointer, x: Pointer, stride: int, rows: int, span: _Span) -> None:
    wide = sums + ROW_BLOCK * PANEL
    end = span.first + span.depth
    last_block = max(span.first, end - 1) // FP8_BLOCK
    for block in range(span.first // FP8_BLOCK, last_block + 1):
        first = max(span.first, block * FP8_BLOCK)
        depth = min(end, block * FP8_BLOCK + FP8_BLOCK) - first
        start = span.start + (first - span.first) // PLANES * PANEL
        scales = span.block_scales + block * PANEL
        weights = PackedPanel(span.format, start, span.plane_stride, scales, base=None)
        add = first > span.first
        if rows <= TILE_ROWS:
            multiply(sums, x + first, stride, weights, depth, rows, add)
        else:
            widen_panel(wide, weights, depth)
            following = (start + depth // PLANES * PANEL, span.plane_stride)
            multiply(sums, x + first, stride, wide, depth, rows, add, following)


def _mxfp4_panel(sums: Pointer, x: Pointer, stride: int, rows: int, span: _Span) -> None:
    wide = sums + ROW_BLOCK * PANEL
    all_scales = span.start + span.depth // FP4_PER_WORD * PANEL
    for first in range(0, span.depth, _WIDE_DEPTH):
        end = min(span.depth, first + _WIDE_DEPTH)
        for block in range(first, end, FP4_BLOCK):
            scales = all_scales + block // FP4_BLOCK * PANEL // 4  # four bytes to a word
            codes = span.start + block // FP4_PER_WORD * PANEL
            weights = PackedPanel(span.format, codes, plane_stride=0, scales=scales, base=None)
            if rows <= TILE_ROWS:
                multiply(sums, x + block, stride, weights, FP4_BLOCK, rows, block > 0)
            else:
                widen_panel(wide + (block - first) * PANEL, weights, FP4_BLOCK)
        if rows > TILE_ROWS:
            multiply(sums, x + first, stride, wide, end - first, rows, first > 0)


def _panel(sums: Pointer, x: Pointer, stride: int, rows: int, span: _Span) -> None:
    """Computes `sums[rows, PANEL] = x @ panel`. A kernel gets its format's function in place of this."""
    raise NotImplementedError


@overload(_panel, jit_options={"error_model": "numpy"}, strict=False)
def _choose_panel(sums: Any, x: Any, stride: Any, rows: Any, span: Any) -> Any:
    format = span[span.fields.index("format")].member
    if format.may_be_squeezed:
        return _squeezed_panel
    return {PanelFormat.FP8: _fp8_panel, PanelFormat.MXFP4: _mxfp4_panel}.get(format, _plain_panel)


class MatmulArgs(NamedTuple):
    out: ArrayArg
    x: ArrayArg
    residual: ArrayArg
    format: PanelFormat  # this and the next three are those of a `Packed`
    data: ArrayArg
    spans: ArrayArg
    affine: ArrayArg
    panels_per_task: int
    expert_starts: Pointer  # for `expert_linear`: each expert's first row, and then the last one's end


@helper
def _multiply_block(
    args: MatmulArgs, member: int, head: int, first_row: int, end_row: int, panel_block: int, sums: Pointer
) -> None:
    """Multiplies some rows of one head of `x` by one task's panels of one member of the stack."""
    out = args.out
    first_panel = panel_block * args.panels_per_task
    end_panel = min(first_panel + args.panels_per_task, args.spans.groups)
    for start in range(first_row, end_row, ROW_BLOCK):
        rows = min(ROW_BLOCK, end_row - start)
        for panel in range(first_panel, end_panel):
            numbers = at(args.spans, member, panel)
            affine = at(args.affine, member, panel)
            span = _Span(
                format=args.format,
                start=args.data.data + numbers[SPAN_OFFSET],
                plane_stride=args.data.stride,
                first=numbers[SPAN_FIRST],
                depth=numbers[SPAN_DEPTH],
                base=numbers[SPAN_BASE],
                block_scales=affine + 2 * PANEL,
            )
            _panel(sums, at(args.x, start, head), args.x.stride, rows, span)
            for lane in range(0, PANEL, LANES):
                column = panel * PANEL + lane
                count = out.width - column
                scale = load(affine + lane, LANES, 0.0)
                bias = load(affine + PANEL + lane, LANES, 0.0)
                for row in range(rows):
                    value = fma(load(sums + row * PANEL + lane, LANES, 0.0), scale, bias)
                    if args.residual.rows:
                        value = value + load(at(args.residual, start + row, head) + column, count, 0.0)
                    store(at(out, start + row, head) + column, count, value)


def linear(arguments: Pointer, task: int, scratch: Pointer) -> None:
    """A task is a block of rows, a head, and a block of panels."""
    args: MatmulArgs = arguments[0]
    rest, panel_block = divmod(task, cdiv(args.spans.groups, args.panels_per_task))
    row_block, head = divmod(rest, args.x.groups)
    first_row = row_block * ROW_BLOCK
    end_row = min(first_row + ROW_BLOCK, args.x.rows)
    _multiply_block(args, head, head, first_row, end_row, panel_block, scratch)


def expert_linear(arguments: Pointer, task: int, scratch: Pointer) -> None:
    """A task is all the rows of an expert, and a block of panels."""
    args: MatmulArgs = arguments[0]
    expert, panel_block = divmod(task, cdiv(args.spans.groups, args.panels_per_task))
    first_row = np.int64(args.expert_starts[expert])
    end_row = np.int64(args.expert_starts[expert + 1])
    _multiply_block(args, expert, np.int64(0), first_row, end_row, panel_block, scratch)


class SortArgs(NamedTuple):
    starts: Pointer  # gets each expert's first sorted row
    sources: Pointer  # gets the batch's row for each sorted row, or -1
    places: ArrayArg  # gets the sorted row for each choice, or -1
    chosen: ArrayArg
    experts: int


def sort_by_expert(arguments: Pointer, task: int, scratch: Pointer) -> None:
    """Sorts the (row, choice) pairs by counting, and leaves out the experts of other ranks."""
    args: SortArgs = arguments[0]
    starts = args.starts
    chosen = args.chosen
    for expert in range(args.experts + 1):
        starts[expert] = 0
    for row in range(chosen.rows):
        for choice in range(chosen.width):
            args.sources[row * chosen.width + choice] = -1
            at(args.places, row)[choice] = -1
            expert = at(chosen, row)[choice]
            if 0 <= expert < args.experts:
                starts[expert] += 1
    for expert in range(args.experts):
        starts[expert + 1] += starts[expert]
    for row in range(chosen.rows):
        for choice in range(chosen.width):
            expert = at(chosen, row)[choice]
            if 0 <= expert < args.experts:
                starts[expert] -= 1
                args.sources[starts[expert]] = row
                at(args.places, row)[choice] = starts[expert]


class CombineArgs(NamedTuple):
    out: ArrayArg
    results: ArrayArg
    places: ArrayArg
    weights: ArrayArg
    residual: ArrayArg


def combine(arguments: Pointer, row: int, scratch: Pointer) -> None:
    """Adds the weighted results of a row's experts to its residual."""
    args: CombineArgs = arguments[0]
    for i in range(0, args.out.width, LANES):
        count = args.out.width - i
        total = load(at(args.residual, row) + i, count, 0.0)
        for choice in range(args.places.width):
            place = at(args.places, row)[choice]
            if place >= 0:
                result = load(at(args.results, place) + i, count, 0.0)
                total = fma(result, at(args.weights, row)[choice], total)
        store(at(args.out, row) + i, count, total)
