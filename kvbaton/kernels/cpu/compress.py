"""This kernel pools groups of tokens into entries.

A task is a row, which folds its own entries from their first tokens on.
"""

from typing import NamedTuple

import numpy as np

from kvbaton.kernels.cpu.arguments import ArrayArg, at
from kvbaton.kernels.cpu.rowwise import at_slot
from kvbaton.kernels.cpu.simd import LANES, Pointer, copy, exp, fma, helper, load, maximum, splat, store


@helper
def _fill(out: Pointer, count: int, value: float) -> None:
    for i in range(0, count, LANES):
        store(out + i, count - i, splat(value))


@helper
def _fold(state: Pointer, values: Pointer, scores: Pointer, bias: Pointer, width: int) -> None:
    """Folds one more token into a running softmax."""
    for i in range(0, width, LANES):
        count = width - i
        tops = state + i
        totals = state + width + i
        sums = state + 2 * width + i
        score = load(scores + i, count, 0.0) + load(bias + i, count, 0.0)
        top = load(tops, count, 0.0)
        higher = maximum(score, top)
        decay = exp(top - higher)
        share = exp(score - higher)
        store(tops, count, higher)
        store(totals, count, fma(load(totals, count, 0.0), decay, share))
        store(sums, count, fma(load(sums, count, 0.0), decay, load(values + i, count, 0.0) * share))


class CompressArgs(NamedTuple):
    out: ArrayArg
    states: ArrayArg
    x: ArrayArg
    bias: ArrayArg
    snapshots: ArrayArg  # this and the next three are those of `Snapshots`
    previous_slots: Pointer
    slots: Pointer
    overlap: int
    positions: Pointer
    starts: Pointer


def compress(arguments: Pointer, row: int, scratch: Pointer) -> None:
    """The states go to a temporary: in the pages, one could overwrite a snapshot that is yet to be
    read.
    """
    args: CompressArgs = arguments[0]
    width = args.out.width
    ratio = args.bias.rows
    position = np.int64(args.positions[row])
    start = np.int64(args.starts[row])
    group = position // ratio
    finishes = (position + 1) % ratio == 0
    takes_snapshot = args.slots[row] >= 0
    num_needed = args.overlap if takes_snapshot else int(finishes)
    for entry in range(group, group + num_needed):
        state = at(args.states, row) + (entry - group) * 3 * width
        first_group = entry + 1 - args.overlap
        first = max(0, first_group * ratio)
        if first < start:
            before = at_slot(args.snapshots, args.previous_slots[row])
            copy(state, before + (entry - (start - 1) // ratio) * 3 * width, 3 * width)
        else:
            _fill(state, width, -np.inf)
            _fill(state + width, 2 * width, 0.0)
        for token in range(max(first, start), position + 1):
            column = (token // ratio - first_group) * width
            values = at(args.x, row - position + token) + column
            _fold(state, values, values + args.bias.width, at(args.bias, token % ratio) + column, width)
    if not finishes:
        _fill(at(args.out, row), width, 0.0)
        return
    totals = at(args.states, row) + width
    for i in range(0, width, LANES):
        mean = load(totals + width + i, width - i, 0.0) / load(totals + i, width - i, 1.0)
        store(at(args.out, row) + i, width - i, mean)
