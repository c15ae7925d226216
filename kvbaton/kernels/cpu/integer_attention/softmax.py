"""Keeps the running softmax of a quad of heads.

Its *state* is a vector of the highest scores, a vector of the total weights, and a row of weighted
sums for each head. A head's four lanes have the same highest score, and a part each of its total.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.extending import intrinsic, register_jitable

from kvbaton.kernels.cpu import simd
from kvbaton.kernels.cpu.integer_attention.codes import as_bytes, mix_strip, store_codes
from kvbaton.kernels.cpu.integer_attention.quads import QUAD, load_quad, max_over_keys, sum_over_keys
from kvbaton.kernels.cpu.integer_attention.tiles import restore_order
from kvbaton.kernels.cpu.simd import (
    FLOATS,
    LANES,
    WORDS,
    Pointer,
    Vector,
    exp,
    fma,
    helper,
    load,
    maximum,
    splat,
    store,
    vector,
)
from kvbaton.kernels.cpu.words import ROUNDER
from kvbaton.kernels.integer_cache import BLOCK_KEYS, LARGEST_WEIGHT, TINY
from kvbaton.kernels.operands import INTEGER_STRIP
from kvbaton.rounding import round_up

TOTALS = LANES
SUMS = 2 * LANES
# A block's *weights* are a vector of shrinks, a vector of factors, and the codes, as `ValueTile` takes them.
FACTORS = LANES
CODES = 2 * LANES
WEIGHTS_FLOATS = CODES + BLOCK_KEYS
_LOG2_E = 1.4426950408889634
_LOWEST_EXPONENT = -60.0  # so that no weight is subnormal, even times its key's scale


@register_jitable
def sums_stride(width: int) -> int:
    return round_up(width, INTEGER_STRIP)


@register_jitable
def state_floats(width: int) -> int:
    return SUMS + QUAD * sums_stride(width)


@helper
def begin(state: Pointer, width: int) -> None:
    store(state, LANES, splat(-np.inf))
    for i in range(TOTALS, state_floats(width), LANES):
        store(state + i, LANES, splat(0.0))


@helper
def add_sink(state: Pointer, head: int, sink: float) -> None:
    """Starts a head as if the sink were a first key, with a value of zero."""
    for lane in range(head * QUAD, (head + 1) * QUAD):
        state[lane] = sink
        state[TOTALS + lane] = 1 / QUAD


@intrinsic
def _times_power_of_two(typing: Any, value: Any, shifted: Any) -> Any:
    """Returns `value * 2**n`, where `shifted` is `n + ROUNDER`."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        bits, exponents = (builder.bitcast(arg, WORDS) for arg in args)
        return builder.bitcast(builder.add(bits, builder.shl(exponents, simd.words(23))), FLOATS)

    return vector(vector, vector), emit


@helper
def _weight_of(x: Vector) -> Vector:
    """Computes `exp` of what is not positive, in half the usual instructions. The series is fitted to `2**r`."""
    x = maximum(x, _LOWEST_EXPONENT)
    shifted = fma(x, _LOG2_E, ROUNDER)
    r = fma(x, _LOG2_E, ROUNDER - shifted)
    series = fma(fma(fma(r, 0.00132647273, 0.00967151305), r, 0.0555073375), r, 0.240222421)
    return _times_power_of_two(fma(fma(series, r, 0.693146978), r, 1.0), shifted)


@helper
def weigh(
    weights: Pointer, state: Pointer, scores: Pointer, tops: Vector, key_scales: Pointer, key_quads: int, zeros: Vector
) -> None:
    """Turns a block's scores, whose highest in each lane are `tops`, into weights.

    `zeros` is NaN in the lanes that have met a NaN, which `exp` would drop.
    """
    old_top = load(state, LANES, 0.0)
    top = maximum(max_over_keys(tops), old_top)
    shrink = exp(old_top - top)
    total = zeros
    largest = splat(TINY)
    for quad in range(key_quads):
        weight = _weight_of(load(scores + quad * LANES, LANES, 0.0) - top)
        total = total + weight
        weight = weight * load_quad(key_scales + quad * QUAD)
        largest = maximum(weight, largest)
        store(scores + quad * LANES, LANES, weight)
    largest = max_over_keys(largest)
    inverse = LARGEST_WEIGHT / largest
    codes = as_bytes(weights + CODES)
    for i in range(0, key_quads * LANES, LANES):
        store_codes(codes + i, load(scores + i, LANES, 0.0) * inverse)
    store(weights, LANES, shrink)
    store(weights + FACTORS, LANES, largest / LARGEST_WEIGHT)
    store(state, LANES, top)
    store(state + TOTALS, LANES, fma(load(state + TOTALS, LANES, 0.0), shrink, total))


@helper
def merge(state: Pointer, later: Pointer, width: int, scratch: Pointer) -> None:
    """Adds the state of some later keys to `state`."""
    top = maximum(load(later, LANES, 0.0), load(state, LANES, 0.0))
    own_shrink = exp(load(state, LANES, 0.0) - top)
    later_shrink = exp(load(later, LANES, 0.0) - top)
    total = fma(load(later + TOTALS, LANES, 0.0), later_shrink, load(state + TOTALS, LANES, 0.0) * own_shrink)
    store(state, LANES, top)
    store(state + TOTALS, LANES, total)
    store(scratch, LANES, own_shrink)
    store(scratch + LANES, LANES, later_shrink)
    stride = sums_stride(width)
    for head in range(QUAD):
        own_factor = scratch[head * QUAD]
        later_factor = scratch[LANES + head * QUAD]
        for i in range(SUMS + head * stride, SUMS + (head + 1) * stride, LANES):
            own = load(state + i, LANES, 0.0) * own_factor
            store(state + i, LANES, fma(load(later + i, LANES, 0.0), later_factor, own))


@helper
def finish(out: Pointer, state: Pointer, head: int, width: int, scratch: Pointer) -> None:
    """Writes a head's result. The values were mixed, so their weighted sum is mixed again."""
    store(scratch, LANES, 1.0 / sum_over_keys(load(state + TOTALS, LANES, 0.0)))
    inverse = scratch[head * QUAD]
    sums = state + SUMS + head * sums_stride(width)
    for start in range(0, width, INTEGER_STRIP):
        restore_order(sums + start)
        if start + INTEGER_STRIP <= width:
            mix_strip(sums + start, sums + start)
    for i in range(0, width, LANES):
        store(out + i, width - i, load(sums + i, LANES, 0.0) * inverse)
