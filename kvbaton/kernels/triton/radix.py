"""Finds a cut-off among floats without sorting, two bits at a time.

The search adds only integers, so the order of its sums does not matter.
"""

from kvbaton.kernels.triton.common import Tile, jit, tl

LOWEST = tl.constexpr(-(2**31))  # below the rank of every float


@jit
def ranks_of(value: Tile, live: Tile) -> Tile:
    """Returns integers that are in the same order as the values."""
    bits = value.to(tl.int32, bitcast=True)
    return tl.where(live, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), LOWEST)


@jit
def value_of(rank: Tile) -> Tile:
    return tl.where(rank < 0, -rank | LOWEST, rank).to(tl.float32, bitcast=True)


@jit
def first_range() -> Tile:
    """Returns `low` and `step`. The cut-off is at least `low`, and less than four steps above it."""
    return tl.full((), LOWEST, tl.int64), tl.full((), 1 << 30, tl.int64)


@jit
def weigh_quarters(rank: Tile, weight: Tile, low: Tile, step: Tile) -> Tile:
    """Returns the weight at or above each of the range's three inner edges."""
    a = tl.sum(tl.where(rank >= (low + step).to(tl.int32), weight, 0))
    b = tl.sum(tl.where(rank >= (low + 2 * step).to(tl.int32), weight, 0))
    return a, b, tl.sum(tl.where(rank >= (low + 3 * step).to(tl.int32), weight, 0))


@jit
def next_range(low: Tile, step: Tile, a: Tile, b: Tile, c: Tile, target: Tile) -> Tile:
    """Narrows the range by the weights from `weigh_quarters`. The step is 0 once `low` is the
    cut-off.
    """
    low += step * ((a >= target).to(tl.int64) + (b >= target).to(tl.int64) + (c >= target).to(tl.int64))
    return low, tl.where((a == target) | (b == target) | (c == target), 0, step >> 2)


@jit
def keep_highest(rank: Tile, k: Tile) -> Tile:
    """Marks the `k` highest of a tile, and returns the place of each among those. Ties go to the
    first.
    """
    low, step = first_range()
    while step > 0:
        a, b, c = weigh_quarters(rank, 1, low, step)
        low, step = next_range(low, step, a, b, c, k)
    is_above = rank > low.to(tl.int32)
    is_tied = rank == low.to(tl.int32)
    tl.static_assert(rank.shape[0] < 1 << 16)  # so that one scan can count both, each in half of a word
    counts = tl.cumsum(is_above.to(tl.uint32) | is_tied.to(tl.uint32) << 16, 0)
    above = (counts & 0xFFFF).to(tl.int32)
    ties = (counts >> 16).to(tl.int32)
    room_for_ties = k - tl.sum(is_above.to(tl.int32))
    return is_above | (is_tied & (ties <= room_for_ties)), above + tl.minimum(ties, room_for_ties) - 1
