"""Emits the one matmul that is behind linear layers, index scoring and attention.

Each output is a single chain of multiply-adds in input order. A *tile* is the outputs whose chains
advance together, in registers. Its shape decides nothing else, so it can follow the batch and the
CPU without changing a bit.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kvbaton.kernels.cpu import simd
from kvbaton.kernels.cpu.panels import PANEL, PLANES, Panel, PanelFormat, for_each_input
from kvbaton.kernels.cpu.simd import I32, LANES, Pointer, helper
from kvbaton.kernels.cpu.words import HAS_AVX512, multiply_add, sums_of

TILE_ROWS = 12 if HAS_AVX512 else 6  # as many rows of PANEL sums as the registers hold
_QUARTERS = 4


class TileLoop(NamedTuple):
    """Describes the loop that computes a tile:

    c[row] = sum(a[row * row_stride + word * word_stride] * b[word] for word in range(depth))
    """

    c: ir.Value
    c_stride: ir.Value
    a: ir.Value
    dtype: types.Type  # of `a`, which says what a word contains
    row_stride: ir.Value
    word_stride: ir.Value
    b: Panel
    depth: ir.Value
    add: ir.Value  # whether the chains continue from `c`
    each_word: Callable[[ir.Value], None] = lambda word: None  # emits more of the loop's body


def _emit_rows(builder: ir.IRBuilder, tile: TileLoop, rows: int) -> None:
    index = tile.depth.type
    kind = sums_of(tile.dtype)
    cells = [(row, column) for row in range(rows) for column in range(tile.b.width // LANES)]

    def output(row: int, column: int) -> ir.Value:
        offset = builder.add(builder.mul(tile.c_stride, index(row)), index(column * LANES))
        return simd.lanes_at(builder, builder.gep(tile.c, [offset]), kind.element)

    sums = {cell: cgutils.alloca_once_value(builder, ir.Constant(kind, None)) for cell in cells}
    with builder.if_then(tile.add):
        for cell in cells:
            builder.store(builder.load(output(*cell), align=4), sums[cell])
    # Unrolling gives each plane a load instruction of its own.
    unroll = PLANES if tile.b.planar and rows <= TILE_ROWS // 2 else 1
    with for_each_input(builder, tile.b, tile.depth, unroll) as (word, columns):
        tile.each_word(word)
        first = builder.gep(tile.a, [builder.mul(word, tile.word_stride)])
        for row in range(rows):
            place = builder.gep(first, [builder.mul(tile.row_stride, index(row))])
            word_of_a = builder.load(builder.bitcast(place, I32.as_pointer()), align=2)
            scalar = simd.broadcast(builder, word_of_a)
            for column, value in enumerate(columns):
                total = sums[row, column]
                updated = multiply_add(builder, tile.dtype, scalar, value, builder.load(total))
                builder.store(updated, total)
    for cell in cells:
        builder.store(builder.load(sums[cell]), output(*cell), align=4)


def emit_tile(builder: ir.IRBuilder, tile: TileLoop, rows: ir.Value, heights: Sequence[int]) -> None:
    """Emits a loop for each of `heights`, and a switch that picks the one for `rows`."""
    done = builder.append_basic_block()
    switch = builder.switch(rows, done)
    for height in heights:
        block = builder.append_basic_block()
        switch.add_case(height, block)
        builder.position_at_end(block)
        _emit_rows(builder, tile, height)
        builder.branch(done)
    builder.position_at_end(done)


@helper
def tile_rows(rows: int, most: int) -> int:
    """Returns the next tile's height.

    The last two tiles share the rows that are left, because a thin tile waits on its own sums.
    """
    return rows if rows <= most else min(most, (rows + 1) >> 1)


class PackedPanel(NamedTuple):
    """A kernel describes some inputs of a packed panel so. A field that does not apply is None."""

    format: PanelFormat
    start: Pointer
    plane_stride: int
    scales: Pointer | None  # for FP8 and MXFP4. Every input has the same scales
    base: int | None  # of a squeezed panel


def plain_panel(start: ir.Value, stride: ir.Value, width: int = PANEL) -> Panel:
    """Describes rows of words that are multiplied as they are stored."""
    return Panel(PanelFormat.FLOAT32, start, element_bits=32, stride=stride, planar=False, scales=None, width=width)


def _panel_of(builder: ir.IRBuilder, kind: Any, value: ir.Value) -> Panel:
    """Describes a `PackedPanel`, or a pointer to plain rows of words. `kind` is its Numba type."""
    if isinstance(kind, types.CPointer):
        return plain_panel(value, stride=cgutils.intp_t(PANEL))
    kinds = PackedPanel(*kind)
    values = PackedPanel(*cgutils.unpack_tuple(builder, value))
    format_kind: Any = kinds.format
    return Panel(
        format=format_kind.member,
        start=values.start,
        element_bits=kinds.start.dtype.bitwidth,
        stride=values.plane_stride,
        planar=True,
        scales=None if kinds.scales == types.none else values.scales,
        base=None if kinds.base == types.none else values.base,
    )


@intrinsic
def _tile(typing: Any, c: Any, a: Any, a_stride: Any, b: Any, depth: Any, rows: Any, add: Any, ahead: Any) -> Any:
    """Computes one tile of `multiply`, and meanwhile prefetches from `ahead` unless that is None."""
    a_kind = a
    b_kind = b
    ahead_kind = ahead

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        c, a, a_stride, b, depth, rows, add, ahead = values
        index = depth.type

        def prefetch_next(word: ir.Value) -> None:
            if ahead_kind != types.none:
                offset = builder.mul(word, index(PANEL // _QUARTERS))
                simd.emit_prefetch(builder, builder.gep(ahead, [offset]), 0, 2)

        tile = TileLoop(
            c=c,
            c_stride=index(PANEL),
            a=a,
            dtype=a_kind.dtype,
            row_stride=a_stride,
            word_stride=index(32 // a_kind.dtype.bitwidth),
            b=_panel_of(builder, b_kind, b),
            depth=depth,
            add=add,
            each_word=prefetch_next,
        )
        emit_tile(builder, tile, rows, range(1, TILE_ROWS + 1))

    return types.void(c, a, types.int64, b, types.int64, types.int64, types.boolean, ahead), emit


@helper
def multiply(
    c: Pointer, a: Pointer, a_stride: int, b: Any, depth: int, rows: int, add: bool, following: Any = None
) -> None:
    """Computes `c[rows, PANEL] = a[rows, depth] @ b[depth, PANEL]`, where `depth` counts words.

    With `add`, the chains continue from `c`. `following` is the start of the next weights, and the
    stride of their planes. Each tile prefetches a quarter of those weights, or else the first tile
    of the next call would wait for memory.
    """
    number = 0
    while rows > 0:
        count = tile_rows(rows, TILE_ROWS)
        if following is None:
            _tile(c, a, a_stride, b, depth, count, add, None)
        else:
            part, plane = divmod(number % _QUARTERS, PLANES)
            next_start, plane_stride = following
            ahead = next_start + (plane * plane_stride + part * depth * (PANEL // _QUARTERS))
            _tile(c, a, a_stride, b, depth, count, add, ahead)
        c = c + count * PANEL
        a = a + count * a_stride
        rows = rows - count
        number = number + 1


@intrinsic
def widen_panel(typing: Any, out: Any, weights: Any, depth: Any) -> Any:
    """Widens weights to plain words, for rows that take several tiles and would widen them in each."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        panel = _panel_of(builder, weights, args[1])
        with for_each_input(builder, panel, args[2]) as (number, columns):
            for column, value in enumerate(columns):
                offset = builder.add(builder.mul(number, number.type(PANEL)), number.type(column * LANES))
                place = simd.lanes_at(builder, builder.gep(args[0], [offset]), value.type.element)
                builder.store(value, place, align=4)

    return types.void(out, weights, types.int64), emit
