"""Index scoring and top-k. Keys are vector lanes, and heads are a tile's rows.

Where the processor multiplies int16 pairs, keys are first *screened*: scored with rounded vectors, at twice the
speed. Every screened score of a row is within a known `error` of the exact one. So only the keys within twice that
of the k-th best are in doubt. Those are scored exactly, and the selection is the one that exact scores would give.

The bound: a vector is scaled to a length of _LENGTH and rounded, which moves it by at most `sqrt(width) / 2`.
By Cauchy-Schwarz, a dot product then moves by at most `sqrt(width) / _LENGTH * |query| * |key|`, and a ReLU of it by no
more. Float32 rounding, here and in the exact score, adds less than 2**-23 of `|query| * |key|` for each term of a sum.
"""

from typing import Any

import numpy as np

from kvbaton.kernels.cpu.choose import cutoff_for, mass
from kvbaton.kernels.cpu.compiler import Array, at
from kvbaton.kernels.cpu.gather import locate, transpose
from kvbaton.kernels.cpu.panels import PANEL
from kvbaton.kernels.cpu.simd import (
    LANES,
    Pointer,
    Vector,
    as_int32,
    as_int64,
    choose_above,
    count_bits,
    evens,
    fma,
    helper,
    is_fp8,
    lane_max,
    lane_sum,
    lanes_at_least,
    largest,
    like,
    load,
    lowest_bit,
    maximum,
    odds,
    prefetch,
    splat,
    square_root,
    store,
)
from kvbaton.kernels.cpu.tiles import product
from kvbaton.kernels.cpu.words import HAS_INT16_PAIRS, as_sums, per_word, store_pairs
from kvbaton.kernels.ops import FP8_BLOCK
from kvbaton.rounding import cdiv, round_up

ROWS, KEYS = 32, 128  # one task of scoring
_LINE = 4 * PANEL  # where the scratch has a float for each key of a panel
_FEWEST_HEADS = 16  # with fewer, fetching and rounding a key take longer than screening saves
_LENGTH = 32000.0  # so that an element fits int16, and a dot product int32
_SHORTEST, _LONGEST = 2.0**-40, 2.0**40  # between these lengths, nothing overflows and no underflow matters


def screens(heads: int) -> bool:
    return HAS_INT16_PAIRS and heads >= _FEWEST_HEADS


def scratch_floats(heads: int, width: int, context: int) -> int:
    """A panel's offsets, scales or lengths, dot products, keys and pairs. Then the keys in doubt, with their scores."""
    return (5 + heads + width + 1 + cdiv(width, 2)) * PANEL + 2 * round_up(context, PANEL)


@helper
def _buffers(scratch: Pointer, heads: int, width: int) -> tuple[Pointer, Pointer, Pointer]:
    dots = scratch + 5 * PANEL
    return dots, dots + heads * PANEL, dots + (heads + width + 1) * PANEL


@helper
def _gather(panel: Pointer, keys: Array, scales: Array, table: Pointer, scratch: Pointer) -> None:
    """`panel[column, key]`, for the PANEL positions that `scratch` starts with."""
    offsets, scale_offsets, line = as_int64(scratch), as_int64(scratch) + PANEL, scratch + _LINE
    for key in range(PANEL):
        page, slot = locate(table, offsets[key], keys.groups)
        offsets[key] = page * keys.stride + slot * keys.group_stride
        scale_offsets[key] = page * scales.stride + slot * scales.group_stride
    transpose(panel, PANEL, keys.data, offsets, keys.width)
    for start in range(0, keys.width if is_fp8(keys.data) else 0, FP8_BLOCK):
        for key in range(PANEL):
            line[key] = scales.data[scale_offsets[key] + start // FP8_BLOCK]
        for i in range(start * PANEL, min(start + FP8_BLOCK, keys.width) * PANEL, LANES):
            store(panel + i, LANES, load(panel + i, LANES, 0.0) * load(line + i % PANEL, LANES, 0.0))


@helper
def _score(out: Pointer, count: int, query: Array, weights: Array, row: int, width: int, scratch: Pointer) -> None:
    """The gathered panel: exactly, or from its rounded pairs if `query` is rounded too."""
    (dots, panel, pairs), pair = _buffers(scratch, query.groups, width), per_word(query.data)
    keys = pairs if pair == 2 else panel
    product(dots, at(query, row), query.group_stride, keys, cdiv(width, pair), query.groups, False)
    for lane in range(0, PANEL, LANES):
        total = splat(0.0)
        for head in range(query.groups):
            dot = load(as_sums(query.data, dots + head * PANEL + lane), LANES, 0.0)
            total = fma(maximum(dot, 0.0), at(weights, row)[head], total)
        store(out + lane, count - lane, total * load(scratch + _LINE + lane, LANES, 0.0) if pair == 2 else total)


@helper
def _bounded(length: Vector) -> Vector:
    """At least `length`. Infinite if it is too long or NaN, which puts every key of the row in doubt."""
    return choose_above(_LONGEST, length, maximum(length, _SHORTEST), np.inf)


def round_queries(args: Pointer, row: int, scratch: Pointer) -> None:
    """`factors` is each head's weight, with its scaling undone. `reach` bounds the score of a key of length one."""
    rounded, factors, reach, query, weights = args[0]
    total = 0.0
    for head in range(query.groups):
        source, squares = at(query, row, head), splat(0.0)
        for i in range(0, query.width, LANES):
            value = load(source + i, query.width - i, 0.0)
            squares = fma(value, value, squares)
        length = lane_max(_bounded(square_root(splat(lane_sum(squares)))))
        scale = np.float32(_LENGTH) / length
        for i in range(0, query.width, 2 * LANES):
            low, high = load(source + i, query.width - i, 0.0), load(source + i + LANES, query.width - i - LANES, 0.0)
            store_pairs(at(rounded, row, head) + i, evens(low, high) * scale, odds(low, high) * scale)
        at(factors, row)[head] = at(weights, row)[head] * (length / _LENGTH**2)
        total += abs(at(weights, row)[head]) * np.float64(length)
    reach[row] = lane_max(_bounded(splat(total)))


@helper
def _round_keys(pairs: Pointer, lengths: Pointer, panel: Pointer, width: int) -> None:
    for lane in range(0, PANEL, LANES):
        column, even, odd = panel + lane, splat(0.0), splat(0.0)
        store(column + width * PANEL, LANES, splat(0.0))  # to pair an odd last column with
        for i in range(0, width * PANEL, 2 * PANEL):
            a, b = load(column + i, LANES, 0.0), load(column + i + PANEL, LANES, 0.0)
            even, odd = fma(a, a, even), fma(b, b, odd)
        length = _bounded(square_root(even + odd))
        store(lengths + lane, LANES, length)
        scale = _LENGTH / length
        for i in range(0, width * PANEL, 2 * PANEL):
            a, b = load(column + i, LANES, 0.0), load(column + i + PANEL, LANES, 0.0)
            store_pairs(pairs + i + 2 * lane, a * scale, b * scale)


def index_scores(args: Pointer, task: int, scratch: Pointer) -> None:
    """`scores[row, i]` is for position `first + i`. Rows that see at most `k` keys need none.

    To screen, `longest` has rows, and gets each task's longest key. `query` and `weights` are then `round_queries`'s.
    """
    scores, longest, query, weights, keys, scales, positions, sequences, tables, first, k = args[0]
    (_, panel, pairs), lengths = _buffers(scratch, query.groups, keys.width), scratch + _LINE
    row_block, key_block = divmod(task, cdiv(scores.width, KEYS))
    start, end, base = row_block * ROWS, min((row_block + 1) * ROWS, query.rows), key_block * KEYS
    while start < end:
        stop = start + 1  # rows start..stop belong to one sequence, and share each gathered panel
        while stop < end and sequences[stop] == sequences[start]:
            stop += 1
        visible, table, length = positions[stop - 1] + 1 - first, at(tables, sequences[start]), np.float32(0)
        for key in range(base, min(base + KEYS, visible) if visible > k else 0, PANEL):
            for i in range(PANEL):  # the last key is repeated to fill a panel: no other slot is read
                as_int64(scratch)[i] = first + min(key + i, visible - 1)
            _gather(panel, keys, scales, table, scratch)
            for i in range(key + PANEL, min(key + 2 * PANEL, visible)):
                prefetch(at(keys, *locate(table, first + i, keys.groups)), keys.width)
            if longest.rows:
                _round_keys(like(query.data, pairs), lengths, panel, keys.width)
                length = max(length, largest(lengths, PANEL))
            for row in range(start, stop):
                if positions[row] + 1 - first > max(k, key):
                    _score(at(scores, row) + key, visible - key, query, weights, row, keys.width, scratch)
        for row in range(start, stop if longest.rows else start):
            at(longest, row)[key_block] = length
        start = stop


@helper
def _count_at_least(values: Pointer, count: int, cutoff: float) -> int:
    total = 0
    for i in range(0, count, LANES):
        total += count_bits(lanes_at_least(load(values + i, count - i, np.nan), cutoff))
    return total


@helper
def _doubtful_range(values: Pointer, count: int, k: int, bound: float, error: float) -> tuple[Any, Any]:
    """A key that was screened at or above its end is surely selected, and one below its start is surely not."""
    low, high = np.float32(-2 * bound), np.float32(2 * bound)  # the k-th best is at least the one, and below the other
    while high - low > error / 4:
        middle = np.float32((low + high) / 2)
        low, high = (middle, high) if _count_at_least(values, count, middle) >= k else (low, middle)
    return np.float32(low - 2 * error), np.float32(high + 2 * error)


@helper
def _list_doubtful(doubtful: Pointer, values: Pointer, count: int, low: float, high: float) -> tuple[int, int]:
    """Returns how many there are, and how many keys are sure."""
    found = sure = 0
    for start in range(0, count, LANES):
        value = load(values + start, count - start, np.nan)
        above = lanes_at_least(value, high)
        lanes, sure = lanes_at_least(value, low) & ~above, sure + count_bits(above)
        while lanes:
            doubtful[found], lanes, found = start + lowest_bit(lanes), lanes & (lanes - 1), found + 1
    return found, sure


@helper
def _take_from(out: Pointer, k: int, values: Pointer, count: int, cutoff: float, ties: int, first: int) -> None:
    """The positions of the values above the cut-off, and of the earliest `ties` that equal it."""
    found = 0
    for start in range(0, count, LANES):
        lanes = lanes_at_least(load(values + start, count - start, np.nan), cutoff)
        while lanes and found < k:
            i, lanes = start + lowest_bit(lanes), lanes & (lanes - 1)
            tie = values[i] == cutoff
            out[found] = first + i
            found += (not tie) | (ties > 0)
            ties -= tie


def top_k(args: Pointer, row: int, scratch: Pointer) -> None:
    selected, scores, longest, reach, query, weights, keys, scales, positions, sequences, tables, first = args[0]
    out, values, k = at(selected, row), at(scores, row), selected.width
    count = positions[row] + 1 - first
    for i in range(k):  # the answer for a short row, and a safe one should the scores be NaN
        out[i] = first + i
    if count <= k:
        return
    exact, found, sure, low = values, count, 0, np.float32(-np.inf)
    if longest.rows:
        _, panel, pairs = _buffers(scratch, query.groups, query.width)
        exact = pairs + cdiv(query.width, 2) * PANEL
        doubtful, table = as_int32(exact + round_up(count, PANEL)), at(tables, sequences[row])
        bound = np.float64(reach[row]) * largest(at(longest, row), cdiv(count, KEYS))
        error = bound * (1.01 * np.sqrt(query.width) / _LENGTH + (3 * query.width + 2 * query.groups + 16) * 2.0**-23)
        if bound < np.inf:
            low, high = _doubtful_range(values, count, k, bound, error)
            found, sure = _list_doubtful(doubtful, values, count, low, high)
        else:
            for i in range(count):
                doubtful[i] = i
        for start in range(0, found, PANEL):
            for i in range(PANEL):
                as_int64(scratch)[i] = first + doubtful[min(start + i, found - 1)]
            _gather(panel, keys, scales, table, scratch)
            for i in range(start + PANEL, min(start + 2 * PANEL, found)):
                prefetch(at(keys, *locate(table, first + doubtful[i], keys.groups)), keys.width)
            _score(exact + start, PANEL, query, weights, row, query.width, scratch)
        for i in range(found):
            values[doubtful[i]] = exact[i]
    cutoff = max(low, cutoff_for(exact, exact, False, found, float(k - sure)))
    ties = k - sure - int(mass(exact, exact, False, found, np.nextafter(cutoff, np.float32(np.inf))))
    _take_from(out, k, values, count, cutoff, ties, first)
