"""These kernels score index keys and select the best. Keys are vector lanes, and heads are a tile's
rows.

Where the processor multiplies int16 pairs, keys are first *screened*: scored with rounded vectors,
at twice the speed. Every screened score of a row is within a known `error` of the exact one. So
only the keys within twice that of the k-th best are in doubt. Those are scored exactly, and the
selection is the one that exact scores would give.

The bound comes about as follows. A vector is scaled to a length of _LENGTH and rounded, which moves
it by at most `sqrt(width) / 2`. By Cauchy-Schwarz, a dot product then moves by at most
`sqrt(width) / _LENGTH * |query| * |key|`, and a ReLU of it by no more. Float32 rounding, here and
in the exact score, adds less than 2**-23 of `|query| * |key|` for each term of a sum.
"""

from typing import Any, NamedTuple

import numpy as np

from kvbaton.kernels.cpu.arguments import Array, ArrayArg, at
from kvbaton.kernels.cpu.choose import cutoff_for, mass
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
from kvbaton.kernels.cpu.tiles import multiply
from kvbaton.kernels.cpu.words import HAS_INT16_PAIRS, as_sums, per_word, store_pairs
from kvbaton.kernels.operands import FP8_BLOCK
from kvbaton.rounding import cdiv, round_up

# A task of scoring has so many rows and keys.
ROWS = 32
KEYS = 128
_PER_KEY = 4 * PANEL  # where the scratch has a float for each key of a panel
_FEWEST_HEADS = 16  # with fewer, fetching and rounding a key take longer than screening saves
_LENGTH = 32000.0  # so that an element fits int16, and a dot product int32
# Between these lengths, nothing overflows and no underflow matters.
_SHORTEST = 2.0**-40
_LONGEST = 2.0**40


def screens(heads: int) -> bool:
    return HAS_INT16_PAIRS and heads >= _FEWEST_HEADS


def scratch_floats(heads: int, width: int, context: int) -> int:
    """The scratch starts with a panel's offsets, scales or lengths, dot products, keys and pairs.

    The keys in doubt and their scores come after those.
    """
    return (5 + heads + width + 1 + cdiv(width, 2)) * PANEL + 2 * round_up(context, PANEL)


@helper
def _buffers(scratch: Pointer, heads: int, width: int) -> tuple[Pointer, Pointer, Pointer]:
    """Returns where the scratch has the dot products, the panel of keys, and its rounded pairs."""
    dots = scratch + 5 * PANEL
    return dots, dots + heads * PANEL, dots + (heads + width + 1) * PANEL


@helper
def _gather(panel: Pointer, keys: Array, scales: Array, table: Pointer, scratch: Pointer) -> None:
    """Fills `panel[column, key]` with the keys at the PANEL positions that `scratch` starts with."""
    offsets = as_int64(scratch)
    scale_offsets = as_int64(scratch) + PANEL
    key_scales = scratch + _PER_KEY
    for key in range(PANEL):
        page, slot = locate(table, offsets[key], keys.groups)
        offsets[key] = page * keys.stride + slot * keys.group_stride
        scale_offsets[key] = page * scales.stride + slot * scales.group_stride
    transpose(panel, PANEL, keys.data, offsets, keys.width)
    if not is_fp8(keys.data):
        return
    for start in range(0, keys.width, FP8_BLOCK):
        for key in range(PANEL):
            key_scales[key] = scales.data[scale_offsets[key] + start // FP8_BLOCK]
        for i in range(start * PANEL, min(start + FP8_BLOCK, keys.width) * PANEL, LANES):
            store(panel + i, LANES, load(panel + i, LANES, 0.0) * load(key_scales + i % PANEL, LANES, 0.0))


@helper
def _score(out: Pointer, count: int, query: Array, weights: Array, row: int, width: int, scratch: Pointer) -> None:
    """Scores the gathered panel exactly, or from its rounded pairs if `query` is rounded too."""
    dots, panel, pairs = _buffers(scratch, query.groups, width)
    pair = per_word(query.data)
    keys = pairs if pair == 2 else panel
    multiply(dots, at(query, row), query.group_stride, keys, cdiv(width, pair), query.groups, False)
    for lane in range(0, PANEL, LANES):
        total = splat(0.0)
        for head in range(query.groups):
            dot = load(as_sums(query.data, dots + head * PANEL + lane), LANES, 0.0)
            total = fma(maximum(dot, 0.0), at(weights, row)[head], total)
        if pair == 2:  # each key was divided by its length
            total = total * load(scratch + _PER_KEY + lane, LANES, 0.0)
        store(out + lane, count - lane, total)


@helper
def _bounded(length: Vector) -> Vector:
    """Returns a bound of at least `length`.

    The bound is infinite for NaN or too great a length, which puts every key of the row in doubt.
    """
    return choose_above(_LONGEST, length, maximum(length, _SHORTEST), np.inf)


class RoundQueriesArgs(NamedTuple):
    rounded: ArrayArg  # gets the queries, scaled to _LENGTH, in int16
    factors: ArrayArg  # gets each head's weight, with that scaling undone
    score_bounds: Pointer  # gets each row's bound on the score of a key of length one
    query: ArrayArg
    weights: ArrayArg


def round_queries(arguments: Pointer, row: int, scratch: Pointer) -> None:
    args: RoundQueriesArgs = arguments[0]
    query = args.query
    total = 0.0
    for head in range(query.groups):
        source = at(query, row, head)
        squares = splat(0.0)
        for i in range(0, query.width, LANES):
            value = load(source + i, query.width - i, 0.0)
            squares = fma(value, value, squares)
        length = lane_max(_bounded(square_root(splat(lane_sum(squares)))))
        scale = np.float32(_LENGTH) / length
        for i in range(0, query.width, 2 * LANES):
            low = load(source + i, query.width - i, 0.0)
            high = load(source + i + LANES, query.width - i - LANES, 0.0)
            store_pairs(at(args.rounded, row, head) + i, evens(low, high) * scale, odds(low, high) * scale)
        at(args.factors, row)[head] = at(args.weights, row)[head] * (length / _LENGTH**2)
        total += abs(at(args.weights, row)[head]) * np.float64(length)
    args.score_bounds[row] = lane_max(_bounded(splat(total)))


@helper
def _round_keys(pairs: Pointer, lengths: Pointer, panel: Pointer, width: int) -> None:
    for lane in range(0, PANEL, LANES):
        column = panel + lane
        even = splat(0.0)
        odd = splat(0.0)
        store(column + width * PANEL, LANES, splat(0.0))  # to pair an odd last column with
        for i in range(0, width * PANEL, 2 * PANEL):
            a = load(column + i, LANES, 0.0)
            b = load(column + i + PANEL, LANES, 0.0)
            even = fma(a, a, even)
            odd = fma(b, b, odd)
        length = _bounded(square_root(even + odd))
        store(lengths + lane, LANES, length)
        scale = _LENGTH / length
        for i in range(0, width * PANEL, 2 * PANEL):
            a = load(column + i, LANES, 0.0)
            b = load(column + i + PANEL, LANES, 0.0)
            store_pairs(pairs + i + 2 * lane, a * scale, b * scale)


@helper
def count_keys(position: int, first: int, candidates: Array, block_size: int) -> int:
    """Counts the keys that a row scores. Of its candidate blocks, only the newest may be partly hidden."""
    if not candidates.rows:
        return position + 1 - first
    return min(position, (candidates.width - 1) * block_size + position % block_size) + 1


@helper
def position_of_key(number: int, first: int, candidates: Array, block_size: int, row: int) -> int:
    if not candidates.rows:
        return first + number
    block, offset = locate(at(candidates, row), number, block_size)
    return block * block_size + offset


class ScoreArgs(NamedTuple):
    scores: ArrayArg  # `scores[row, i]` is for position `first + i`, or else for the row's candidate key i
    longest: ArrayArg  # gets the length of each task's longest key. Absent without screening
    query: ArrayArg  # with screening, this and `weights` come from `round_queries`
    weights: ArrayArg
    keys: ArrayArg
    scales: ArrayArg
    positions: Pointer
    sequences: Pointer
    tables: ArrayArg
    first: int
    k: int
    candidates: ArrayArg  # the blocks of `Candidates`, or absent
    block_size: int


def index_scores(arguments: Pointer, task: int, scratch: Pointer) -> None:
    """A task scores KEYS keys for ROWS rows. A row that sees at most `k` keys needs no scores."""
    args: ScoreArgs = arguments[0]
    query = args.query
    keys = args.keys
    first = args.first
    candidates = args.candidates
    size = args.block_size
    _, panel, pairs = _buffers(scratch, query.groups, keys.width)
    lengths = scratch + _PER_KEY
    row_block, key_block = divmod(task, cdiv(args.scores.width, KEYS))
    start = row_block * ROWS
    end = min((row_block + 1) * ROWS, query.rows)
    base = key_block * KEYS
    while start < end:
        stop = start + 1  # rows start..stop belong to one sequence, and share each gathered panel
        while stop < end and args.sequences[stop] == args.sequences[start] and not candidates.rows:
            stop += 1
        visible = count_keys(args.positions[stop - 1], first, candidates, size)
        table = at(args.tables, args.sequences[start])
        length = np.float32(0)
        end_key = min(base + KEYS, visible) if visible > args.k else 0
        for key in range(base, end_key, PANEL):
            for i in range(PANEL):  # the last key is repeated to fill a panel: no other slot is read
                as_int64(scratch)[i] = position_of_key(min(key + i, visible - 1), first, candidates, size, start)
            _gather(panel, keys, args.scales, table, scratch)
            for i in range(key + PANEL, min(key + 2 * PANEL, visible)):
                position = position_of_key(i, first, candidates, size, start)
                prefetch(at(keys, *locate(table, position, keys.groups)), keys.width)
            if args.longest.rows:
                _round_keys(like(query.data, pairs), lengths, panel, keys.width)
                length = max(length, largest(lengths, PANEL))
            for row in range(start, stop):
                if count_keys(args.positions[row], first, candidates, size) > max(args.k, key):
                    _score(at(args.scores, row) + key, visible - key, query, args.weights, row, keys.width, scratch)
        if args.longest.rows:
            for row in range(start, stop):
                at(args.longest, row)[key_block] = length
        start = stop


@helper
def count_at_least(values: Pointer, count: int, cutoff: float) -> int:
    total = 0
    for i in range(0, count, LANES):
        total += count_bits(lanes_at_least(load(values + i, count - i, np.nan), cutoff))
    return total


@helper
def _doubtful_range(values: Pointer, count: int, k: int, bound: float, error: float) -> tuple[Any, Any]:
    """Returns the range of screened scores that leave a key in doubt.

    A key at or above the range's end is surely selected, and one below its start is surely not.
    """
    # The k-th best score is at least `low`, and below `high`.
    low = np.float32(-2 * bound)
    high = np.float32(2 * bound)
    while high - low > error / 4:
        middle = np.float32((low + high) / 2)
        if count_at_least(values, count, middle) >= k:
            low = middle
        else:
            high = middle
    return np.float32(low - 2 * error), np.float32(high + 2 * error)


@helper
def _list_doubtful(doubtful: Pointer, values: Pointer, count: int, low: float, high: float) -> tuple[int, int]:
    """Lists the keys in doubt. Returns their number, and the number of keys that are surely
    selected.
    """
    found = 0
    sure = 0
    for start in range(0, count, LANES):
        value = load(values + start, count - start, np.nan)
        above = lanes_at_least(value, high)
        lanes = lanes_at_least(value, low) & ~above
        sure = sure + count_bits(above)
        while lanes:
            doubtful[found] = start + lowest_bit(lanes)
            lanes = lanes & (lanes - 1)
            found = found + 1
    return found, sure


@helper
def count_ties(values: Pointer, count: int, k: int, cutoff: float) -> int:
    """Returns how many of the best `k` values equal the cut-off."""
    just_above = np.nextafter(cutoff, np.float32(np.inf))
    return k - int(mass(values, values, False, count, just_above))


@helper
def take_from(out: Pointer, k: int, values: Pointer, count: int, cutoff: float, ties: int, first: int) -> None:
    """Writes the positions of the values above the cut-off, and of the earliest `ties` that equal
    it.
    """
    found = 0
    for start in range(0, count, LANES):
        lanes = lanes_at_least(load(values + start, count - start, np.nan), cutoff)
        while lanes and found < k:
            i = start + lowest_bit(lanes)
            lanes = lanes & (lanes - 1)
            tie = values[i] == cutoff
            out[found] = first + i
            found += (not tie) | (ties > 0)
            ties -= tie


class TopKArgs(NamedTuple):
    selected: ArrayArg
    scores: ArrayArg
    longest: ArrayArg  # absent without screening
    score_bounds: Pointer
    query: ArrayArg  # this and `weights` are never rounded
    weights: ArrayArg
    keys: ArrayArg
    scales: ArrayArg
    positions: Pointer
    sequences: Pointer
    tables: ArrayArg
    first: int


def top_k(arguments: Pointer, row: int, scratch: Pointer) -> None:
    args: TopKArgs = arguments[0]
    query = args.query
    keys = args.keys
    first = args.first
    out = at(args.selected, row)
    values = at(args.scores, row)
    k = args.selected.width
    count = args.positions[row] + 1 - first
    for i in range(k):  # the answer for a short row, and a safe one should the scores be NaN
        out[i] = first + i
    if count <= k:
        return
    exact = values
    found = count
    sure = 0
    low = np.float32(-np.inf)
    if args.longest.rows:
        _, panel, pairs = _buffers(scratch, query.groups, query.width)
        exact = pairs + cdiv(query.width, 2) * PANEL
        doubtful = as_int32(exact + round_up(count, PANEL))
        table = at(args.tables, args.sequences[row])
        bound = np.float64(args.score_bounds[row]) * largest(at(args.longest, row), cdiv(count, KEYS))
        int16_error = 1.01 * np.sqrt(query.width) / _LENGTH
        float32_error = (3 * query.width + 2 * query.groups + 16) * 2.0**-23
        error = bound * (int16_error + float32_error)
        if bound < np.inf:
            low, high = _doubtful_range(values, count, k, bound, error)
            found, sure = _list_doubtful(doubtful, values, count, low, high)
        else:
            for i in range(count):
                doubtful[i] = i
        for start in range(0, found, PANEL):
            for i in range(PANEL):
                as_int64(scratch)[i] = first + doubtful[min(start + i, found - 1)]
            _gather(panel, keys, args.scales, table, scratch)
            for i in range(start + PANEL, min(start + 2 * PANEL, found)):
                prefetch(at(keys, *locate(table, first + doubtful[i], keys.groups)), keys.width)
            _score(exact + start, PANEL, query, args.weights, row, query.width, scratch)
        for i in range(found):
            values[doubtful[i]] = exact[i]
    cutoff = max(low, cutoff_for(exact, exact, False, found, float(k - sure)))
    ties = count_ties(exact, found, k - sure, cutoff)
    take_from(out, k, values, count, cutoff, ties, first)
