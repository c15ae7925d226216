"""Brings scattered rows of a paged field together, with a row in each lane."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from kvbaton.kernels.cpu import simd
from kvbaton.kernels.cpu.simd import I32, LANES, Pointer, helper


@helper
def locate(table: Pointer, position: int, page_size: int) -> tuple[Any, Any]:
    """Returns a position's page, and its slot in that page."""
    page, slot = divmod(np.uint32(position), np.uint32(page_size))  # a quicker division, in 32 bits
    return np.int64(table[page]), np.int64(slot)


@intrinsic
def _columns_per_block(typing: Any, source: Any) -> Any:
    return types.int64(source), lambda context, *_: context.get_constant(types.int64, 128 // source.dtype.bitwidth)


@intrinsic
def _transpose_block(typing: Any, out: Any, stride: Any, source: Any, offsets: Any) -> Any:
    """Takes 16 bytes from each of 16 rows, and writes a vector for each column.

    Its shuffles stay within 128 bits.
    """

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        def piece(row: int) -> ir.Value:
            start = builder.gep(args[2], [builder.load(builder.gep(args[3], [I32(row)]))])
            return builder.load(simd.lanes_at(builder, start, I32, 4), align=1)

        def join(a: ir.Value, b: ir.Value) -> ir.Value:
            return simd.shuffle(builder, a, b, list(range(2 * a.type.count)))

        def mix(a: ir.Value, b: ir.Value, pattern: tuple[int, ...]) -> ir.Value:
            return simd.shuffle(builder, a, b, [lane + pick for lane in range(0, LANES, 4) for pick in pattern])

        rows = [join(join(piece(i), piece(i + 4)), join(piece(i + 8), piece(i + 12))) for i in range(4)]
        columns = []
        for pattern in ((0, 16, 1, 17), (2, 18, 3, 19)):
            upper = mix(rows[0], rows[1], pattern)
            lower = mix(rows[2], rows[3], pattern)
            columns += [mix(upper, lower, (0, 1, 16, 17)), mix(upper, lower, (2, 3, 18, 19))]
        if source.dtype == types.uint16:  # each word holds two bfloat16 columns
            halves = [(builder.shl(word, simd.words(16)), builder.and_(word, simd.words(-65536))) for word in columns]
            columns = [half for pair in halves for half in pair]
        if source.dtype == types.uint8:
            codes = [builder.lshr(word, simd.words(shift)) for word in columns for shift in (0, 8, 16, 24)]
            columns = [builder.bitcast(simd.from_e4m3(builder, code), simd.WORDS) for code in codes]
        for number, column in enumerate(columns):
            target = builder.gep(args[0], [builder.mul(args[1], args[1].type(number))])
            builder.store(column, simd.lanes_at(builder, target, I32), align=4)

    return types.void(out, types.int64, source, offsets), emit


@helper
def transpose(out: Pointer, lanes: int, source: Pointer, offsets: Pointer, width: int) -> None:
    """Sets `out[column, lane] = source[offsets[lane] + column]` in float32, for a multiple of 16
    lanes.
    """
    step = _columns_per_block(source)
    if width < step:
        for lane in range(lanes):
            for column in range(width):
                out[column * lanes + lane] = simd.load_one(source + offsets[lane] + column)
        return
    for lane in range(0, lanes, LANES):
        for start in range(0, width, step):
            column = min(start, width - step)  # the last block overlaps the one before
            _transpose_block(out + column * lanes + lane, lanes, source + column, offsets + lane)
