"""These kernels round keys and queries to codes."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, register_jitable

from kvbaton.kernels.cpu import simd
from kvbaton.kernels.cpu.arguments import ArrayArg, at
from kvbaton.kernels.cpu.dot import I8, filled
from kvbaton.kernels.cpu.integer_attention.quads import QUAD, store_quad
from kvbaton.kernels.cpu.integer_attention.tiles import STEP_BYTES
from kvbaton.kernels.cpu.rowwise import at_slot
from kvbaton.kernels.cpu.simd import (
    FLOATS,
    LANES,
    WORDS,
    Pointer,
    helper,
    lane_sum,
    like,
    load,
    splat,
    store,
    vector,
)
from kvbaton.kernels.cpu.words import ROUNDER, per_word
from kvbaton.kernels.integer_cache import QUERY_OFFSET, TINY, UNROUNDED_SHARE
from kvbaton.kernels.operands import INTEGER_STRIP
from kvbaton.rounding import round_up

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
            return simd.call(builder, "llvm.fma.v16f32", FLOATS, value, signs, partner)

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


def _magnitudes(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Emits integers that are ordered as the floats' sizes are, with NaN above infinity."""
    return builder.and_(builder.bitcast(value, WORDS), simd.words(0x7FFFFFFF))


@intrinsic
def _larger_magnitude(typing: Any, top: Any, value: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        top, value = builder.bitcast(args[0], WORDS), _magnitudes(builder, args[1])
        return builder.bitcast(simd.call(builder, "llvm.umax.v16i32", WORDS, top, value), FLOATS)

    return vector(vector, vector), emit


@intrinsic
def _largest_magnitude(typing: Any, value: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        bits = simd.call(builder, "llvm.vector.reduce.umax.v16i32", simd.I32, _magnitudes(builder, args[0]))
        return builder.bitcast(bits, FLOATS.element)

    return types.float32(vector), emit


@intrinsic
def _copy_query_step(typing: Any, out: Any, codes: Any) -> Any:
    """Copies STEP_BYTES of codes, and adds QUERY_OFFSET to them if they are bytes."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        target, source = (simd.lanes_at(builder, pointer, I8, STEP_BYTES) for pointer in args)
        step = builder.load(source, align=1)
        offset = filled(step.type, QUERY_OFFSET if codes.dtype == types.int8 else 0)
        builder.store(builder.add(step, offset), target, align=1)

    return types.void(out, codes), emit


@helper
def _quantize(codes: Pointer, x: Pointer, width: int, last: float, largest: int, mixed: Pointer) -> tuple[Any, ...]:
    """Writes whole vectors of codes, padded with zeros. `last` is the unrounded channel, or else 0.

    Returns the scale, the sum of the codes, and the code of `last`.
    """
    whole = width - width % INTEGER_STRIP
    for i in range(0, whole, INTEGER_STRIP):
        mix_strip(mixed + i, x + i)
    for i in range(whole, width, LANES):
        store(mixed + i, LANES, load(x + i, width - i, 0.0))
    tops = splat(abs(last) * np.float32(UNROUNDED_SHARE))
    for i in range(0, width, LANES):
        tops = _larger_magnitude(tops, load(mixed + i, LANES, 0.0))
    top = _largest_magnitude(tops)
    inverse = np.float32(largest) / (top if top > TINY else np.float32(TINY))
    total = splat(0.0)
    for i in range(0, width, LANES):
        total = total + store_codes(codes + i, load(mixed + i, LANES, 0.0) * inverse)
    return top / np.float32(largest) + top * np.float32(0), lane_sum(total), last * inverse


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
    x, width = at(args.x, row), args.field.width
    has_unrounded = args.x.width > width
    scale, total, last = _quantize(codes, x, width, x[width] if has_unrounded else np.float32(0), args.largest, scratch)
    scales = at_slot(args.scales, slot)
    scales[0] = scale
    scales[1] = total * QUERY_OFFSET if per_word(codes) == 4 else 0.0
    if has_unrounded:
        scales[2] = last


class QueryCodesArgs(NamedTuple):
    codes: ArrayArg  # `[rows, head quads, codes]`: 16 bytes of each of the four heads, and then the next 16
    factors: ArrayArg  # `[rows, head quads, lanes]`: what a head's dot products are multiplied by
    unrounded: ArrayArg  # likewise, the code of a head's unrounded channel. Absent if there is none
    query: ArrayArg
    weights: ArrayArg  # a further factor for each head, or absent
    scale: float  # a further factor for all
    largest: int


@helper
def _round_quad(arguments: Pointer, row: int, quad: int, scratch: Pointer) -> None:
    """The last head is repeated, with a factor of zero, to fill a quad."""
    args: QueryCodesArgs = arguments[0]
    query = args.query
    has_unrounded = args.unrounded.rows > 0
    width = query.width - has_unrounded
    codes = like(args.codes.data, scratch + round_up(width, LANES))
    per_step = QUAD * per_word(codes)
    for place in range(QUAD):
        head = quad * QUAD + place
        factor = last = np.float32(0)
        if head < query.groups:
            x = at(query, row, head)
            scale, _, last = _quantize(codes, x, width, x[width] if has_unrounded else last, args.largest, scratch)
            factor = scale * np.float32(args.scale)
            if args.weights.rows:
                factor *= at(args.weights, row)[head]
        out = at(args.codes, row, quad) + place * per_step
        for start in range(0, width, per_step):
            _copy_query_step(out + start * QUAD, codes + start)
        store_quad(at(args.factors, row, quad) + place * QUAD, splat(factor))
        if has_unrounded:
            store_quad(at(args.unrounded, row, quad) + place * QUAD, splat(last))


def query_codes(arguments: Pointer, row: int, scratch: Pointer) -> None:
    args: QueryCodesArgs = arguments[0]
    for quad in range(args.codes.groups):
        _round_quad(arguments, row, quad, scratch)
