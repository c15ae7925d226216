"""Rounds rows to int8, into the records that `block_layout.py` describes."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from kvbaton.kernels.block_sizes import ROUNDING_BLOCK
from kvbaton.kernels.cpu import simd
from kvbaton.kernels.cpu.arguments import ArrayArg, at
from kvbaton.kernels.cpu.block_layout import RECORD_HALF_SUMS, RECORD_SCALE, RECORD_SUM, RECORD_WORDS
from kvbaton.kernels.cpu.dot import I8
from kvbaton.kernels.cpu.simd import I32, LANES, WORDS, Pointer, load, vector
from kvbaton.kernels.cpu.words import ROUNDER

_FLOAT = ir.FloatType()
_TINY = float(np.finfo(np.float32).tiny)


@intrinsic
def store_record(typing: Any, record: Any, low: Any, high: Any) -> Any:
    """Rounds the two halves of a block as `round_to_int8` does."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        def put(word: int, value: ir.Value) -> None:
            builder.store(value, builder.bitcast(builder.gep(args[0], [I32(word)]), value.type.as_pointer()), align=4)

        # Compared as integers, a NaN is the largest magnitude of all, and so it reaches the scale.
        magnitudes = [builder.and_(builder.bitcast(half, WORDS), simd.words(0x7FFFFFFF)) for half in args[1:]]
        larger = simd.call(builder, "llvm.smax.v16i32", WORDS, *magnitudes)
        largest = simd.call(builder, "llvm.vector.reduce.smax.v16i32", I32, larger)
        scale = builder.fdiv(builder.bitcast(largest, _FLOAT), _FLOAT(127))
        divisor = builder.select(builder.fcmp_ordered(">", scale, _FLOAT(_TINY)), scale, _FLOAT(_TINY))
        inverse = simd.broadcast(builder, builder.fdiv(_FLOAT(1), divisor))
        put(RECORD_SCALE, scale)

        rounder = simd.floats(ROUNDER)
        negated_sums = []
        for number, half in enumerate(args[1:]):
            whole = builder.bitcast(builder.fadd(builder.fmul(half, inverse), rounder), WORDS)
            put(number * LANES // 4, builder.trunc(whole, ir.VectorType(I8, LANES)))
            negated = builder.sub(builder.bitcast(rounder, WORDS), whole)
            negated_sums.append(simd.call(builder, "llvm.vector.reduce.add.v16i32", I32, negated))
            put(RECORD_HALF_SUMS + number, negated_sums[-1])
        put(RECORD_SUM, builder.add(*negated_sums))

    return types.void(record, vector, vector), emit


class RoundArgs(NamedTuple):
    records: ArrayArg  # [heads * blocks, rows * RECORD_WORDS]
    x: ArrayArg
    sources: ArrayArg  # one row, which says which row of `x` each one comes from, or -1. It may be absent


def round_blocks(arguments: Pointer, row: int, scratch: Pointer) -> None:
    """A task is a row."""
    args: RoundArgs = arguments[0]
    source = np.int64(args.sources.data[row]) if args.sources.rows else row
    if source < 0:
        return
    record = args.records.data + row * RECORD_WORDS
    for head in range(args.x.groups):
        for first in range(0, args.x.width, ROUNDING_BLOCK):
            x = at(args.x, source, head) + first
            count = args.x.width - first
            store_record(record, load(x, count, 0.0), load(x + LANES, count - LANES, 0.0))
            record = record + args.records.stride
