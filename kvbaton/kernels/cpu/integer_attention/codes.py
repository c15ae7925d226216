"""These kernels round keys and queries to codes."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, register_jitable

from kvbaton.kernels.cpu import simd
from kvbaton.kernels.cpu.arguments import ArrayArg, at
from kvbaton.kernels.cpu.integer_attention.quads import QUAD
from kvbaton.kernels.cpu.rowwise import at_slot
from kvbaton.kernels.cpu.simd import (
    FLOATS,
    LANES,
    WORDS,
    Pointer,
    as_int32,
    copy,
    fma,
    helper,
    lane_max,
    lane_sum,
    like,
    load,
    maximum,
    splat,
    vector,
)
from kvbaton.kernels.cpu.words import ROUNDER, per_word
from kvbaton.kernels.integer_cache import QUERY_OFFSET, TINY
from kvbaton.kernels.ops import INTEGER_STRIP
from kvbaton.rounding import cdiv, round_up

_FLIP_SIGNS = np.int32(-0x7F7F7F80)  # 0x80808080, which adds QUERY_OFFSET to each byte

as_bytes = intrinsic(lambda typing, pointer: (types.CPointer(types.int8)(pointer), simd.cast))


@intrinsic
def mix_strip(typing: Any, out: Any, x: Any) -> Any:
    """Computes `integer_cache.mix` of one strip. `out` may be `x`."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        def vectors_at(pointer: ir.Value) -> list[ir.Value]:
            starts = range(0, INTEGER_STRIP, LANES)
            return [simd.lanes_at(builder, builder.gep(pointer, [simd.I32(i)]), FLOATS.element) for i in starts]

        def within(value: ir.Value, half: int) -> ir.Value:
            partner = simd.shuffle(builder, value, value, [lane ^ half for lane in range(LANES)])
            signs = ir.Constant(FLOATS, [-1.0 if lane & half else 1.0 for lane in range(LANES)])
            return builder.fadd(builder.fmul(value, signs), partner)

        values = [builder.load(place, align=4) for place in vectors_at(args[1])]
        for half in (1, 2, 4, 8):
            values = [within(value, half) for value in values]
        for half in (1, 2):
            values = [
                builder.fsub(values[i ^ half], value) if i & half else builder.fadd(value, values[i ^ half])
                for i, value in enumerate(values)
            ]
        for value, place in zip(values, vectors_at(args[0]), strict=True):
            builder.store(builder.fmul(value, simd.floats(INTEGER_STRIP**-0.5)), place, align=4)

    return types.void(out, x), emit


@intrinsic
def store_codes(typing: Any, pointer: Any, value: Any) -> Any:
    """Rounds 16 values to nearest even, stores the low bits of each, and returns the rounded values."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        element = context.get_data_type(pointer.dtype)
        shifted = builder.fadd(args[1], simd.floats(ROUNDER))
        codes = builder.trunc(builder.bitcast(shifted, WORDS), ir.VectorType(element, LANES))
        builder.store(codes, simd.lanes_at(builder, args[0], element), align=1)
        return builder.fsub(shifted, simd.floats(ROUNDER))

    return vector(pointer, vector), emit


@helper
def _quantize(codes: Pointer, x: Pointer, width: int, largest: int, mixed: Pointer) -> tuple[Any, Any]:
    """Writes whole vectors of codes, padded with zeros. Returns their scale and their sum."""
    whole = width - width % INTEGER_STRIP
    for i in range(0, whole, INTEGER_STRIP):
        mix_strip(mixed + i, x + i)
    copy(mixed + whole, x + whole, width - whole)
    tops = splat(0.0)
    zeros = splat(0.0)  # or NaN, which `maximum` would drop
    for i in range(0, width, LANES):
        value = load(mixed + i, width - i, 0.0)
        tops = maximum(maximum(value, 0.0 - value), tops)
        zeros = fma(value, 0.0, zeros)
    top = lane_max(tops)
    inverse = np.float32(largest) / (top if top > TINY else np.float32(TINY))
    total = splat(0.0)
    for i in range(0, width, LANES):
        total = total + store_codes(codes + i, load(mixed + i, width - i, 0.0) * inverse)
    return top / np.float32(largest) + lane_sum(zeros), lane_sum(total)


@register_jitable
def scratch_floats(width: int) -> int:
    return 2 * round_up(width, LANES)


class WriteCodesArgs(NamedTuple):
    x: ArrayArg
    slots: Pointer
    field: ArrayArg
    scales: ArrayArg
    largest: int


def write_codes(arguments: Pointer, row: int, scratch: Pointer) -> None:
    args: WriteCodesArgs = arguments[0]
    slot = args.slots[row]
    if slot < 0:
        return
    codes = at_slot(args.field, slot)
    scale, total = _quantize(codes, at(args.x, row), args.x.width, args.largest, scratch)
    scales = at_slot(args.scales, slot)
    scales[0] = scale
    scales[1] = total * QUERY_OFFSET if per_word(codes) == 4 else 0.0


class QueryCodesArgs(NamedTuple):
    codes: ArrayArg  # `[rows, head quads, codes]`: 16 bytes of each of the four heads, and then the next 16
    factors: ArrayArg  # `[rows, head quads, lanes]`: what a head's dot products are multiplied by
    query: ArrayArg
    weights: ArrayArg  # a further factor for each head, or absent
    scale: float  # a further factor for all
    largest: int


def query_codes(arguments: Pointer, task: int, scratch: Pointer) -> None:
    """A task is a quad of one row's heads. The last head is repeated, with a factor of zero, to fill a quad."""
    args: QueryCodesArgs = arguments[0]
    query = args.query
    row, quad = divmod(task, args.codes.groups)
    codes = like(args.codes.data, scratch + round_up(query.width, LANES))
    words = as_int32(codes)
    flip = _FLIP_SIGNS if per_word(codes) == 4 else np.int32(0)
    for place in range(QUAD):
        head = min(quad * QUAD + place, query.groups - 1)
        scale, _ = _quantize(codes, at(query, row, head), query.width, args.largest, scratch)
        factor = scale * np.float32(args.scale) if head == quad * QUAD + place else np.float32(0)
        if args.weights.rows:
            factor *= at(args.weights, row)[head]
        out = as_int32(at(args.codes, row, quad)) + place * QUAD
        for step in range(cdiv(query.width, QUAD * per_word(codes))):
            for word in range(QUAD):
                out[step * LANES + word] = words[step * QUAD + word] ^ flip
        for lane in range(place * QUAD, (place + 1) * QUAD):
            at(args.factors, row, quad)[lane] = factor
