"""Pools groups of tokens into entries. A task is a row, which folds its own entries from their first tokens on."""

import numpy as np

from kvbaton.kernels.cpu.compiler import at
from kvbaton.kernels.cpu.rowwise import at_slot
from kvbaton.kernels.cpu.simd import LANES, Pointer, copy, exp, fma, helper, load, maximum, splat, store


@helper
def _fill(out: Pointer, count: int, value: float) -> None:
    for i in range(0, count, LANES):
        store(out + i, count - i, splat(value))


@helper
def _fold(state: Pointer, values: Pointer, scores: Pointer, bias: Pointer, width: int) -> None:
    """One more token, into a running softmax."""
    for i in range(0, width, LANES):
        count, tops, totals, sums = width - i, state + i, state + width + i, state + 2 * width + i
        score, top = load(scores + i, count, 0.0) + load(bias + i, count, 0.0), load(tops, count, 0.0)
        higher = maximum(score, top)
        decay, share = exp(top - higher), exp(score - higher)
        store(tops, count, higher)
        store(totals, count, fma(load(totals, count, 0.0), decay, share))
        store(sums, count, fma(load(sums, count, 0.0), decay, load(values + i, count, 0.0) * share))


def compress(args: Pointer, row: int, scratch: Pointer) -> None:
    """States go to a temporary: in the pages they could overwrite the snapshot that another row has yet to read."""
    out, states, x, bias, snapshots, previous_slots, slots, overlap, positions, starts = args[0]
    width, ratio, position, start = out.width, bias.rows, np.int64(positions[row]), np.int64(starts[row])
    group, finishes = position // ratio, (position + 1) % ratio == 0
    num_needed = overlap if slots[row] >= 0 else 1 if finishes else 0
    for entry in range(group, group + num_needed):
        state, first_group = at(states, row) + (entry - group) * 3 * width, entry + 1 - overlap
        first = max(0, first_group * ratio)
        if first < start:
            before = at_slot(snapshots, previous_slots[row])
            copy(state, before + (entry - (start - 1) // ratio) * 3 * width, 3 * width)
        else:
            _fill(state, width, -np.inf)
            _fill(state + width, 2 * width, 0.0)
        for token in range(max(first, start), position + 1):
            column = (token // ratio - first_group) * width
            values = at(x, row - position + token) + column
            _fold(state, values, values + bias.width, at(bias, token % ratio) + column, width)
    if not finishes:
        _fill(at(out, row), width, 0.0)
        return
    totals = at(states, row) + width
    for i in range(0, width, LANES):
        store(at(out, row) + i, width - i, load(totals + width + i, width - i, 0.0) / load(totals + i, width - i, 1.0))
