"""Top-k and sampling. Both find a cut-off value by bisection, so neither sorts."""

import math
from typing import Any

import numpy as np

from kvbaton.kernels.cpu.compiler import at
from kvbaton.kernels.cpu.simd import (
    LANES,
    Pointer,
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
_COMMON_DRAW, _COMMON_NOISE = 0xFF000000, 5.55  # any draw below the first gives less Gumbel noise than the second


@helper
def _mass(values: Pointer, weights: Pointer, weighted: bool, count: int, cutoff: float) -> float:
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
def _cutoff(values: Pointer, weights: Pointer, weighted: bool, count: int, target: float) -> float:
    """A cut-off that keeps the fewest values whose mass reaches the target."""
    low, high = -_INFINITY, _INFINITY
    while low < high:
        middle = (low + high + 1) >> 1
        mass = _mass(values, weights, weighted, count, _ordered(middle))
        if mass == target and not weighted:
            return _ordered(middle)
        if mass >= target:
            low = middle
        else:
            high = middle - 1
    return _ordered(low)


def top_k(args: Pointer, row: int, scratch: Pointer) -> None:
    selected, scores, positions, first = args[0]
    out, values, k = at(selected, row), at(scores, row), selected.width
    count = positions[row] + 1 - first
    for i in range(k):  # the answer for a short row, and a safe one should the scores be NaN
        out[i] = first + i
    if count <= k:
        return
    cutoff = _cutoff(values, values, False, count, float(k))
    ties = k - int(_mass(values, values, False, count, np.nextafter(cutoff, np.float32(np.inf))))
    found = 0
    for start in range(0, count, LANES):
        lanes = lanes_at_least(load(values + start, count - start, np.nan), cutoff)
        while lanes and found < k:
            i, lanes = start + lowest_bit(lanes), lanes & (lanes - 1)
            tie = values[i] == cutoff
            out[found] = first + i
            found += (not tie) | (ties > 0)
            ties -= tie


@helper
def _mix(x: np.uint64) -> np.uint64:
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@helper
def _draw(stream: np.uint64, token: int) -> int:
    return int(np.int64(_mix(stream + np.uint64(token)) >> np.uint64(32)))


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


def sample(args: Pointer, row: int, scratch: Pointer) -> None:
    out, all_logits, filters, counters = args[0]
    logits, count, settings = at(all_logits, row), all_logits.width, at(filters, row)
    temperature, k, top_p, min_p = float(settings[0]), float(settings[1]), float(settings[2]), float(settings[3])
    top = largest(logits, count)
    best = _find(logits, count, top)
    if temperature > 0:
        cutoff = _cutoff(logits, logits, False, count, k) if 0 < k < count else np.float32(-np.inf)
        if top_p < 1:
            exponentials(scratch, logits, count, top, 1 / temperature)
            target = top_p * _mass(logits, scratch, True, count, cutoff)
            cutoff = max(cutoff, _cutoff(logits, scratch, True, count, target))
        floor = math.log(min_p) if min_p > 0 else -np.inf
        stream = _mix(_mix(np.uint64(at(counters, row)[0])) + np.uint64(at(counters, row)[1]))
        record, coldness = _gumbel(_draw(stream, best)), 1 / temperature
        for token in range(count):
            if logits[token] >= cutoff:
                score, draw = (np.float64(logits[token]) - top) * coldness, _draw(stream, token)
                if score >= floor and (draw >= _COMMON_DRAW or score + _COMMON_NOISE > record):
                    score += _gumbel(draw)
                    if score > record:
                        record, best = score, token
    out[row] = best


def log_softmax(args: Pointer, row: int, scratch: Pointer) -> None:
    out, logits = args[0]
    source, count = at(logits, row), logits.width
    top = largest(source, count)
    log_total = math.log(np.float64(exponentials(at(out, row), source, count, top, 1.0)))
    for i in range(0, count, LANES):
        store(at(out, row) + i, count - i, load(source + i, count - i, 0.0) - top - log_total)
