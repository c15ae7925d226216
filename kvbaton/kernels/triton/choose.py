"""Sampling, with a program for each block of a row's logits. Blocks follow the vocabulary alone.

Probabilities are summed in fixed point, so their totals do not depend on how a row is spread over threads.
"""

from typing import NamedTuple

from kvbaton.kernels.triton.common import Tile, View, is_last, jit, load_others, mix, tl
from kvbaton.kernels.triton.radix import (
    LOWEST,
    first_range,
    keep_highest,
    next_range,
    ranks_of,
    value_of,
    weigh_quarters,
)

_UNIT = tl.constexpr(2.0**40)


class Blocks(NamedTuple):
    """What each block leaves for the last program of its row. All but the first are `[rows, blocks]`."""

    shortlists: Tile  # [rows, blocks, SHORTLIST]: its highest logits
    edges: Tile  # the lowest of those
    tops: Tile
    masses: Tile  # relative to its own top


@jit
def _load(values: Tile, start: Tile, count: Tile, CHUNK: tl.constexpr) -> Tile:
    index = start + tl.arange(0, CHUNK)
    value = load_others(values + index, index < count, float("-inf"))
    return value, ranks_of(value, index < count)


@jit
def _coldness(temperature: Tile) -> Tile:
    return 1 / tl.maximum(temperature, 1e-30)


@jit
def _weights(value: Tile, top: Tile, coldness: Tile) -> Tile:
    """Each value's probability over that of the top one; or 1, if there is no `top`."""
    if top is None:
        weight = tl.full(value.shape, 1, tl.int64)
    else:
        weight = tl.where(value > float("-inf"), tl.exp((value - top) * coldness) * _UNIT, 0.0).to(tl.int64)
    return weight


@jit
def _kept(values: Tile, count: Tile, cutoff: Tile, top: Tile, coldness: Tile, CHUNK: tl.constexpr) -> Tile:
    """The mass of the values whose rank is at least the cut-off, and the lowest such rank."""
    mass, lowest = tl.full((), 0, tl.int64), tl.full((), 0x7FFFFFFF, tl.int32)
    for start in range(0, count, CHUNK):
        value, rank = _load(values, start, count, CHUNK)
        is_kept = (rank >= cutoff) & (rank > LOWEST)
        mass += tl.sum(tl.where(is_kept, _weights(value, top, coldness), 0))
        lowest = tl.minimum(lowest, tl.min(tl.where(is_kept, rank, 0x7FFFFFFF)))
    return mass, lowest


@jit
def _cutoff(values: Tile, count: Tile, target: Tile, top: Tile, coldness: Tile, CHUNK: tl.constexpr) -> Tile:
    """A rank that keeps the fewest values whose mass reaches the target."""
    low, step = first_range()
    while step > 0:
        a = tl.full((), 0, tl.int64)
        b, c = a, a
        for start in range(0, count, CHUNK):
            value, rank = _load(values, start, count, CHUNK)
            more = weigh_quarters(rank, _weights(value, top, coldness), low, step)
            a, b, c = a + more[0], b + more[1], c + more[2]
        low, step = next_range(low, step, a, b, c, target)
    return low.to(tl.int32)


@jit
def _filter(values: Tile, count: Tile, settings: Tile, top: Tile, mass: Tile, CHUNK: tl.constexpr) -> Tile:
    """The lowest value that top-k and top-p leave, and the lowest that had a say in that. `mass` is the row's."""
    coldness, k, top_p = settings
    cutoff = tl.full((), LOWEST, tl.int32)
    if k > 0:
        mass, cutoff = _kept(values, count, _cutoff(values, count, k, None, None, CHUNK), top, coldness, CHUNK)
    lowest = cutoff
    if top_p < 1:
        wanted = (top_p.to(tl.float64) * mass.to(tl.float64)).to(tl.int64) + 1
        lowest = tl.maximum(cutoff, _cutoff(values, count, wanted, top, coldness, CHUNK))
        lowest = _kept(values, count, lowest, None, None, CHUNK)[1]
    return value_of(lowest), value_of(tl.where(k > 0, cutoff, lowest))


@jit
def find_bounds(
    bounds: Tile,
    all_logits: View,
    filters: View,
    blocks: Blocks,
    counters: Tile,
    count: Tile,
    CHUNK: tl.constexpr,
    SHORTLIST: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """`bounds[row]` is the lowest logit that may be sampled, and the highest.

    The filters' cut-off is looked for among the blocks' shortlists. Only if it lies below one is the whole row read.
    """
    row, block, num_blocks = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    logits, line = all_logits.data + row * all_logits.stride, filters.data + row * filters.stride
    temperature, top_p, min_p = tl.load(line), tl.load(line + 2), tl.load(line + 3)
    k, coldness = tl.where(tl.load(line + 1) < count, tl.load(line + 1), 0).to(tl.int32), _coldness(temperature)
    is_filtered, own = (temperature > 0) & ((k > 0) | (top_p < 1)), row * num_blocks + block
    value, rank = _load(logits, block * CHUNK, count, CHUNK)
    tl.store(blocks.tops + own, tl.max(value))
    if is_filtered:
        kept, place = keep_highest(rank, SHORTLIST)
        tl.store(blocks.shortlists + own * SHORTLIST + place, value, kept)
        tl.store(blocks.edges + own, tl.min(tl.where(kept, value, float("inf"))))
        tl.store(blocks.masses + own, tl.sum(_weights(value, tl.max(value), coldness)).to(tl.float32))
    if is_last(counters + row, num_blocks):
        every, live = row * num_blocks + tl.arange(0, BLOCKS), tl.arange(0, BLOCKS) < num_blocks
        tops = load_others(blocks.tops + every, live, float("-inf"))
        top = tl.max(tops)
        lowest = tl.where(min_p > 0, top + temperature * tl.log(tl.maximum(min_p, 1e-37)), float("-inf"))
        if is_filtered:
            masses = load_others(blocks.masses + every, live, 0.0) * tl.exp((tops - top) * coldness)
            mass, settings = tl.sum(masses.to(tl.int64)), (coldness, k, top_p)
            edge = tl.max(load_others(blocks.edges + every, live, float("-inf")))
            shortlists = blocks.shortlists + row * num_blocks * SHORTLIST
            cutoff, reach = _filter(shortlists, num_blocks * SHORTLIST, settings, top, mass, CHUNK)
            if (reach <= edge) & (edge > float("-inf")):
                cutoff = _filter(logits, count, settings, top, mass, CHUNK)[0]
            lowest = tl.maximum(lowest, cutoff)
        tl.store(bounds + 2 * row, tl.where(temperature > 0, lowest, top))
        tl.store(bounds + 2 * row + 1, top)


@jit
def _gumbel(bits: Tile) -> Tile:
    """From a uniform of 32 bits. Near 1, where the winners are, float32 holds only its distance from 1."""
    uniform, gap = (bits.to(tl.float32) + 0.5) * 2.0**-32, ((bits ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * 2.0**-32
    series = gap * (1 + gap * (1 / 2 + gap * (1 / 3 + gap * (1 / 4 + gap / 5))))
    return -tl.log(tl.where(gap < 1 / 16, series, -tl.log(uniform)))


@jit
def race(
    out: Tile,
    all_logits: View,
    filters: View,
    seeds: View,
    bounds: Tile,
    records: Tile,
    counters: Tile,
    count: Tile,
    CHUNK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """The token with the highest noisy score. A record has its rank and then its id, so ties go to the lower id."""
    row, block, num_blocks = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    token, temperature = block * CHUNK + tl.arange(0, CHUNK), tl.load(filters.data + row * filters.stride)
    score = _load(all_logits.data + row * all_logits.stride, block * CHUNK, count, CHUNK)[0]
    runs = (token < count) & (score >= tl.load(bounds + 2 * row))
    if (temperature > 0) & (tl.max(runs.to(tl.int32)) > 0):
        seed, position = tl.load(seeds.data + row * seeds.stride), tl.load(seeds.data + row * seeds.stride + 1)
        stream = mix(mix(seed.to(tl.uint64, bitcast=True)) + position.to(tl.uint64, bitcast=True))
        noise = _gumbel((mix(stream + token.to(tl.uint64)) >> 32).to(tl.uint32))
        score = (score - tl.load(bounds + 2 * row + 1)) * _coldness(temperature) + noise
    tl.store(records + row * num_blocks + block, tl.max(ranks_of(score, runs).to(tl.int64) << 32 | 0x7FFFFFFF - token))
    if is_last(counters + row, num_blocks):
        every = tl.minimum(tl.arange(0, BLOCKS), num_blocks - 1)
        best = tl.max(load_others(records + row * num_blocks + every, every >= 0, 0))
        tl.store(out + row, 0x7FFFFFFF - best.to(tl.int32))


@jit
def log_softmax(out: View, all_logits: View, count: Tile, CHUNK: tl.constexpr) -> None:
    """A program has a whole row."""
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, CHUNK)
    logits, top = all_logits.data + row * all_logits.stride, tl.full((), float("-inf"), tl.float32)
    for start in range(0, count, CHUNK):
        top = tl.maximum(top, tl.max(_load(logits, start, count, CHUNK)[0]))
    log_total = tl.log(_kept(logits, count, LOWEST, top, 1.0, CHUNK)[0].to(tl.float64) / _UNIT).to(tl.float32)
    for start in range(0, count, CHUNK):
        value = tl.load(logits + start + lane, start + lane < count, 0.0)
        tl.store(out.data + row * out.stride + start + lane, value - top - log_total, start + lane < count)
