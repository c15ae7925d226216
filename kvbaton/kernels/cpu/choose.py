"""These kernels sample tokens. Top-k and top-p find a cut-off by bisection, so neither sorts."""

import math
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from kvbaton.kernels.cpu.arguments import ArrayArg, at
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
# A draw below _COMMON_DRAW gives a noise of at most 5.544.
_COMMON_DRAW = 0xFF000000
_COMMON_NOISE = 5.55


@helper
def mass(values: Pointer, weights: Pointer, weighted: bool, count: int, cutoff: float) -> float:
    """Returns the number of the values at or above the cut-off, or with `weighted` their weight."""
    total = splat(0.0)
    for i in range(0, count, LANES):
        weight = load(weights + i, count - i, 0.0) if weighted else splat(1.0)
        total = total + where_at_least(load(values + i, count - i, np.nan), cutoff, weight)
    return lane_sum(total)


@helper
def _ordered(rank: int) -> Any:
    """Returns the float of that rank among all floats: rank 0 is 0.0, and ±_INFINITY is ±inf."""
    magnitude = np.int32(abs(rank)).view(np.float32)
    return magnitude if rank >= 0 else -magnitude


@helper
def cutoff_for(values: Pointer, weights: Pointer, weighted: bool, count: int, target: float) -> float:
    """Returns a cut-off that keeps the fewest values whose mass reaches the target."""
    low = -_INFINITY
    high = _INFINITY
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
    """Emits SplitMix64's hash of a number, or of each number in a vector."""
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
    """Returns a mask whose bit i is set if `_draw(first, i)` is at least _COMMON_DRAW."""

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
def _gumbel_argmax(
    logits: Pointer, count: int, best: int, cutoff: float, floor: float, temperature: float, stream: int
) -> int:
    """Returns the token with the highest score plus noise. `best` starts as the most likely token.

    Most tokens are ruled out a vector at a time, without a logarithm.
    """
    top = logits[best]
    best_score = _gumbel(_draw(stream, best))
    inverse_temperature = 1 / temperature
    for start in range(0, count, LANES):
        values = load(logits + start, count - start, np.nan)
        lanes = lanes_at_least(values, cutoff)
        if lanes:
            scores = (values - top) * min(inverse_temperature, 1e30)  # the factor must fit float32
            could_win = lanes_at_least(scores, best_score - _COMMON_NOISE)
            lanes &= could_win | _rare_draws(stream + start)
        while lanes:
            token = start + lowest_bit(lanes)
            lanes = lanes & (lanes - 1)
            score = (np.float64(logits[token]) - top) * inverse_temperature
            if score >= floor:
                score += _gumbel(_draw(stream, token))
                if score > best_score:
                    best_score = score
                    best = token
    return best


class SampleArgs(NamedTuple):
    out: Pointer
    logits: ArrayArg
    filters: ArrayArg  # this and `counters` are those of `SamplingInputs`
    counters: ArrayArg


def sample(arguments: Pointer, row: int, scratch: Pointer) -> None:
    args: SampleArgs = arguments[0]
    logits = at(args.logits, row)
    count = args.logits.width
    settings = at(args.filters, row)
    temperature = float(settings[0])
    k = float(settings[1])
    top_p = float(settings[2])
    min_p = float(settings[3])
    top = largest(logits, count)
    best = _find(logits, count, top)
    if temperature > 0:
        cutoff = cutoff_for(logits, logits, False, count, k) if 0 < k < count else np.float32(-np.inf)
        if top_p < 1:
            exponentials(scratch, logits, count, top, 1 / temperature)
            target = top_p * mass(logits, scratch, True, count, cutoff)
            cutoff = max(cutoff, cutoff_for(logits, scratch, True, count, target))
        floor = math.log(min_p) if min_p > 0 else -np.inf
        seed = at(args.counters, row)[0]
        position = at(args.counters, row)[1]
        stream = _mix(_mix(seed) + position)
        best = _gumbel_argmax(logits, count, best, cutoff, floor, temperature, stream)
    args.out[row] = best


class FiniteRowsArgs(NamedTuple):
    out: Pointer
    logits: ArrayArg


def finite_rows(arguments: Pointer, row: int, scratch: Pointer) -> None:
    args: FiniteRowsArgs = arguments[0]
    logits = args.logits
    total = splat(0.0)
    for i in range(0, logits.width, LANES):
        total = total + load(at(logits, row) + i, logits.width - i, 0.0) * 0.0  # NaN, from NaN or an infinity
    args.out[row] = lane_sum(total) == 0


class LogSoftmaxArgs(NamedTuple):
    out: ArrayArg
    logits: ArrayArg


def log_softmax(arguments: Pointer, row: int, scratch: Pointer) -> None:
    args: LogSoftmaxArgs = arguments[0]
    source = at(args.logits, row)
    count = args.logits.width
    top = largest(source, count)
    log_total = math.log(np.float64(exponentials(at(args.out, row), source, count, top, 1.0)))
    for i in range(0, count, LANES):
        store(at(args.out, row) + i, count - i, load(source + i, count - i, 0.0) - top - log_total)
