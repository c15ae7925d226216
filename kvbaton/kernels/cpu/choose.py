"""Sampling. Top-k and top-p find a cut-off value by bisection, so neither sorts."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from kvbaton.kernels.cpu.compiler import at
from kvbaton.kernels.cpu.simd import (
    LANES,
    Pointer,
    broadcast,
    exponentials,
    helper,
    lane_sum,
    lanes_at_least,
    largest,
    load,
    lowest_bit,
    splat,
    store,
    where_at_least,
)

_INFINITY = 0x7F800000  # as bits
_COMMON_DRAW, _COMMON_NOISE = 0xFF000000, 5.55  # a draw below the first gives a noise of at most 5.544


@helper
def mass(values: Pointer, weights: Pointer, weighted: bool, count: int, cutoff: float) -> float:
    """The number, or the weight, of the values at or above the cut-off."""
    total = splat(0.0)
    for i in range(0, count, LANES):
        weight = load(weights + i, count - i, 0.0) if weighted else splat(1.0)
        total = total + where_at_least(load(values + i, count - i, np.nan), cutoff, weight)
    return lane_sum(total)


@helper
def _ordered(rank: int) -> Any:
    """Floats in order: rank 0 is 0.0, and rank ±_INFINITY is ±inf."""
    magnitude = np.int32(abs(rank)).view(np.float32)
    return magnitude if rank >= 0 else -magnitude


@helper
def cutoff_for(values: Pointer, weights: Pointer, weighted: bool, count: int, target: float) -> float:
    """A cut-off that keeps the fewest values whose mass reaches the target."""
    low, high = -_INFINITY, _INFINITY
    while low < high:
        middle = (low + high + 1) >> 1
        kept = mass(values, weights, weighted, count, _ordered(middle))
        if kept == target and not weighted:
            return _ordered(middle)
        if kept >= target:
            low = middle
        else:
            high = middle - 1
    return _ordered(low)


def _emit_mix(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """SplitMix64, of a number or of each in a vector."""
    x = builder.add(x, x.type(0x9E3779B97F4A7C15))
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        x = builder.mul(builder.xor(x, builder.lshr(x, x.type(shift))), x.type(factor))
    return builder.xor(x, builder.lshr(x, x.type(31)))


_mix = intrinsic(lambda typing, x: (types.int64(types.int64), lambda _, builder, __, args: _emit_mix(builder, *args)))


@helper
def _draw(stream: int, token: int) -> int:
    return _mix(stream + token) >> 32 & 0xFFFFFFFF


@intrinsic
def _rare_draws(typing: Any, first: Any) -> Any:
    """Bit i is set if `_draw(first, i)` is not a common one."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        counters = broadcast(builder, args[0])
        mixed = _emit_mix(builder, builder.add(counters, counters.type(list(range(LANES)))))
        is_rare = builder.icmp_unsigned(">=", mixed, mixed.type(_COMMON_DRAW << 32))
        return builder.zext(builder.bitcast(is_rare, ir.IntType(LANES)), args[0].type)

    return types.int64(types.int64), emit


@helper
def _gumbel(draw: int) -> float:
    return -math.log(-math.log((draw + 0.5) / 2.0**32))


@helper
def _find(values: Pointer, count: int, top: float) -> int:
    for start in range(0, count, LANES):
        lanes = lanes_at_least(load(values + start, count - start, np.nan), top)
        if lanes:
            return start + lowest_bit(lanes)
    return count - 1  # all are NaN


@helper
def _race(logits: Pointer, count: int, best: int, cutoff: float, floor: float, temperature: float, stream: int) -> int:
    """The token with the highest score plus noise. Most are ruled out a vector at a time, without a logarithm."""
    top, record, coldness = logits[best], _gumbel(_draw(stream, best)), 1 / temperature
    for start in range(0, count, LANES):
        values = load(logits + start, count - start, np.nan)
        lanes = lanes_at_least(values, cutoff)
        if lanes:
            hopeful = lanes_at_least((values - top) * min(coldness, 1e30), record - _COMMON_NOISE)  # within float32
            lanes &= hopeful | _rare_draws(stream + start)
        while lanes:
            token, lanes = start + lowest_bit(lanes), lanes & (lanes - 1)
            score = (np.float64(logits[token]) - top) * coldness
            if score >= floor:
                score += _gumbel(_draw(stream, token))
                if score > record:
                    record, best = score, token
    return best


def sample(args: Pointer, row: int, scratch: Pointer) -> None:
    out, all_logits, filters, counters = args[0]
    logits, count, settings = at(all_logits, row), all_logits.width, at(filters, row)
    temperature, k, top_p, min_p = float(settings[0]), float(settings[1]), float(settings[2]), float(settings[3])
    top = largest(logits, count)
    best = _find(logits, count, top)
    if temperature > 0:
        cutoff = cutoff_for(logits, logits, False, count, k) if 0 < k < count else np.float32(-np.inf)
        if top_p < 1:
            exponentials(scratch, logits, count, top, 1 / temperature)
            target = top_p * mass(logits, scratch, True, count, cutoff)
            cutoff = max(cutoff, cutoff_for(logits, scratch, True, count, target))
        floor = math.log(min_p) if min_p > 0 else -np.inf
        stream = _mix(_mix(at(counters, row)[0]) + at(counters, row)[1])
        best = _race(logits, count, best, cutoff, floor, temperature, stream)
    out[row] = best


def finite_rows(args: Pointer, row: int, scratch: Pointer) -> None:
    out, logits = args[0]
    total = splat(0.0)
    for i in range(0, logits.width, LANES):
        total = total + load(at(logits, row) + i, logits.width - i, 0.0) * 0.0  # NaN, from NaN or an infinity
    out[row] = lane_sum(total) == 0


def log_softmax(args: Pointer, row: int, scratch: Pointer) -> None:
    out, logits = args[0]
    source, count = at(logits, row), logits.width
    top = largest(source, count)
    log_total = math.log(np.float64(exponentials(at(out, row), source, count, top, 1.0)))
    for i in range(0, count, LANES):
        store(at(out, row) + i, count - i, load(source + i, count - i, 0.0) - top - log_total)
