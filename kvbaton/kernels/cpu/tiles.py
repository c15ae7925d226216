"""The one matrix product behind linear layers, index scoring and attention.

Each output is a single chain of multiply-adds in input order. The tile's shape only decides which chains advance
together, so it can follow the batch and the CPU without changing a bit. The type of `a` says what a word holds.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kvbaton.kernels.cpu import simd
from kvbaton.kernels.cpu.panels import PANEL, PLANES, Panel, for_each_line
from kvbaton.kernels.cpu.simd import I32, LANES, Pointer, helper
from kvbaton.kernels.cpu.words import HAS_AVX512, multiply_add, sums_of

TILE_ROWS = 12 if HAS_AVX512 else 6  # of a panel's width: as many sums as the registers hold
_QUARTERS = 4


class Tile(NamedTuple):
    """`c[row] = sum(a[row * row_stride + word * word_stride] * b[word] for word in range(depth))`."""

    c: ir.Value
    c_stride: ir.Value
    a: ir.Value
    dtype: types.Type
    row_stride: ir.Value
    word_stride: ir.Value
    b: Panel
    depth: ir.Value
    add: ir.Value  # whether the chains continue from `c`
    each_word: Callable[[ir.Value], None] = lambda word: None


def _emit_rows(builder: ir.IRBuilder, tile: Tile, rows: int) -> None:
    index, kind = tile.depth.type, sums_of(tile.dtype)
    cells = [(row, column) for row in range(rows) for column in range(tile.b.width // LANES)]

    def output(row: int, column: int) -> ir.Value:
        offset = builder.add(builder.mul(tile.c_stride, index(row)), index(column * LANES))
        return simd.lanes_at(builder, builder.gep(tile.c, [offset]), kind.element)

    sums = {cell: cgutils.alloca_once_value(builder, ir.Constant(kind, None)) for cell in cells}
    with builder.if_then(tile.add):
        for cell in cells:
            builder.store(builder.load(output(*cell), align=4), sums[cell])
    unroll = PLANES if tile.b.planar and rows <= TILE_ROWS // 2 else 1  # so that each plane has a load of its own
    with for_each_line(builder, tile.b, tile.depth, unroll) as (word, columns):
        tile.each_word(word)
        first = builder.gep(tile.a, [builder.mul(word, tile.word_stride)])
        for row in range(rows):
            place = builder.gep(first, [builder.mul(tile.row_stride, index(row))])
            scalar = simd.broadcast(builder, builder.load(builder.bitcast(place, I32.as_pointer()), align=2))
            for column, value in enumerate(columns):
                total = sums[row, column]
                builder.store(multiply_add(builder, tile.dtype, scalar, value, builder.load(total)), total)
    for cell in cells:
        builder.store(builder.load(sums[cell]), output(*cell), align=4)


def emit_tile(builder: ir.IRBuilder, tile: Tile, rows: ir.Value, heights: Sequence[int]) -> None:
    """A loop of its own for each number of rows that it may be given."""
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
    """The last two tiles share what is left, because a thin one waits on its own sums."""
    return rows if rows <= most else min(most, (rows + 1) >> 1)


class Weights(NamedTuple):
    """A panel in planes. What does not apply is None."""

    start: Pointer
    plane_stride: int
    scales: Pointer | None  # for FP8 and MXFP4. They are the same for every input
    base: int | None  # if it is squeezed


def _panel_of(builder: ir.IRBuilder, kind: Any, value: ir.Value) -> Panel:
    """From `Weights`, or from a pointer to plain lines of words."""
    if isinstance(kind, types.CPointer):
        return Panel(value, kind.dtype, cgutils.intp_t(PANEL), planar=False, scales=None)
    fields = zip(kind, cgutils.unpack_tuple(builder, value), strict=True)
    start, stride, scales, base = (None if field_kind == types.none else field for field_kind, field in fields)
    return Panel(start, kind[0].dtype, stride, planar=True, scales=scales, base=base)


@intrinsic
def _tile(typing: Any, arguments: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        c, a, a_stride, depth, rows, add, ahead, b = cgutils.unpack_tuple(builder, values[0])
        index, dtype, panel = depth.type, arguments[1].dtype, _panel_of(builder, arguments[7], b)

        def ask(word: ir.Value) -> None:
            if arguments[6] != types.none:
                simd.emit_prefetch(builder, builder.gep(ahead, [builder.mul(word, index(PANEL // _QUARTERS))]), 0, 2)

        tile = Tile(c, index(PANEL), a, dtype, a_stride, index(32 // dtype.bitwidth), panel, depth, add, ask)
        emit_tile(builder, tile, rows, range(1, TILE_ROWS + 1))

    return types.void(arguments), emit


@helper
def product(
    c: Pointer, a: Pointer, a_stride: int, b: Any, depth: int, rows: int, add: bool, following: Any = None
) -> None:
    """`c[rows, PANEL] = a[rows, depth] @ b[depth, PANEL]`, in words. With `add`, the chains continue from `c`.

    `following` is the weights that come next, with the stride of their planes. Each tile asks for a quarter of them,
    or else the first tile of the next product would wait for memory.
    """
    number = 0
    while rows > 0:
        count = tile_rows(rows, TILE_ROWS)
        if following is None:
            _tile((c, a, a_stride, depth, count, add, None, b))
        else:
            part, plane = divmod(number % _QUARTERS, PLANES)
            ahead = following[0] + (plane * following[1] + part * depth * (PANEL // _QUARTERS))
            _tile((c, a, a_stride, depth, count, add, ahead, b))
        c, a, rows, number = c + count * PANEL, a + count * a_stride, rows - count, number + 1


@intrinsic
def widen_panel(typing: Any, out: Any, weights: Any, depth: Any) -> Any:
    """To plain words, for rows that take several tiles and so would widen the weights several times."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        with for_each_line(builder, _panel_of(builder, weights, args[1]), args[2]) as (number, columns):
            for column, value in enumerate(columns):
                offset = builder.add(builder.mul(number, number.type(PANEL)), number.type(column * LANES))
                place = simd.lanes_at(builder, builder.gep(args[0], [offset]), value.type.element)
                builder.store(value, place, align=4)

    return types.void(out, weights, types.int64), emit
