"""This kernel pools groups of tokens into entries.

A program has some channels of one row, and folds that row's entries itself.
"""

from kvbaton.kernels.triton.common import Tile, View, jit, tl


@jit
def compress(
    out: View,
    states: View,
    x: View,
    bias: View,
    snapshots: View,
    previous_slots: Tile,
    slots: Tile,
    OVERLAP: tl.constexpr,
    positions: Tile,
    starts: Tile,
    RATIO: tl.constexpr,
    SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The states go to a temporary: in the pages, one could overwrite a snapshot that is yet to be
    read.
    """
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    position = tl.load(positions + row)
    start = tl.load(starts + row)
    live = column < WIDTH
    group = position // RATIO
    finishes = (position + 1) % RATIO == 0
    previous = tl.maximum(tl.load(previous_slots + row), 0).to(tl.int64)
    before = snapshots.data + previous // SLOTS * snapshots.stride + previous % SLOTS * snapshots.group_stride + column
    num_needed = tl.where(tl.load(slots + row) >= 0, OVERLAP, finishes.to(tl.int32))
    result = tl.full((COLUMNS,), 0.0, tl.float32)
    for entry in range(group, group + num_needed):
        first_group = entry + 1 - OVERLAP
        first = tl.maximum(0, first_group * RATIO)
        saved = before + (entry - (start - 1) // RATIO) * 3 * WIDTH
        resumed = live & (first < start)
        top = tl.load(saved, resumed, float("-inf"))
        total = tl.load(saved + WIDTH, resumed, 0.0)
        weighted = tl.load(saved + 2 * WIDTH, resumed, 0.0)
        for token in range(tl.maximum(first, start), position + 1):
            channel = (token // RATIO - first_group) * WIDTH + column
            values = x.data + (row - position + token) * x.stride + channel
            score = tl.load(values + OVERLAP * WIDTH, live, 0.0)
            score += tl.load(bias.data + token % RATIO * bias.stride + channel, live, 0.0)
            higher = tl.maximum(top, score)
            decay = tl.exp(top - higher)
            share = tl.exp(score - higher)
            top = higher
            # Fused by hand, so that no copy of the loop's body can be rounded differently.
            total = tl.fma(total, decay, share)
            weighted = tl.fma(weighted, decay, tl.load(values, live, 0.0) * share)
        state = states.data + row * states.stride + (entry - group) * 3 * WIDTH + column
        tl.store(state, top, live)
        tl.store(state + WIDTH, total, live)
        tl.store(state + 2 * WIDTH, weighted, live)
        result = tl.where(finishes & (entry == group), weighted / total, result)
    tl.store(out.data + row * out.stride + column, result, live)
