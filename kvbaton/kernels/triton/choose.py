"""These kernels sample tokens, with a program for each block of a row's logits.

The blocks follow the vocabulary alone. Probabilities are summed in fixed point, so their totals do
not depend on how a row is spread over threads.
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


class BlockSummaries(NamedTuple):
    """Each block leaves these for the last program of its row. All but the first are
    `[rows, blocks]`.
    """

    shortlists: Tile  # [rows, blocks, SHORTLIST]: each block's highest logits
    edges: Tile  # the lowest logit of each shortlist
    tops: Tile  # each block's highest logit
    masses: Tile  # each block's probability mass, relative to its own top


@jit
def _load(values: Tile, start: Tile, count: Tile, CHUNK: tl.constexpr) -> Tile:
    index = start + tl.arange(0, CHUNK)
    value = load_others(values + index, index < count, float("-inf"))
    return value, ranks_of(value, index < count)


@jit
def _inverse(temperature: Tile) -> Tile:
    return 1 / tl.maximum(temperature, 1e-30)


@jit
def _weights(value: Tile, top: Tile, inverse_temperature: Tile) -> Tile:
    """Returns each value's probability over that of `top`, in fixed point. Without a `top`, each is
    1.
    """
    if top is None:
        weight = tl.full(value.shape, 1, tl.int64)
    else:
        weight = tl.where(value > float("-inf"), tl.exp((value - top) * inverse_temperature) * _UNIT, 0.0).to(tl.int64)
    return weight


@jit
def _kept(values: Tile, count: Tile, cutoff: Tile, top: Tile, inverse_temperature: Tile, CHUNK: tl.constexpr) -> Tile:
    """Returns the mass of the values whose rank is at least the cut-off, and the lowest such rank."""
    mass = tl.full((), 0, tl.int64)
    lowest = tl.full((), 0x7FFFFFFF, tl.int32)
    for start in range(0, count, CHUNK):
        value, rank = _load(values, start, count, CHUNK)
        is_kept = (rank >= cutoff) & (rank > LOWEST)
        mass += tl.sum(tl.where(is_kept, _weights(value, top, inverse_temperature), 0))
        lowest = tl.minimum(lowest, tl.min(tl.where(is_kept, rank, 0x7FFFFFFF)))
    return mass, lowest


@jit
def _cutoff(values: Tile, count: Tile, target: Tile, top: Tile, inverse_temperature: Tile, CHUNK: tl.constexpr) -> Tile:
    """Returns a rank that keeps the fewest values whose mass reaches the target."""
    low, step = first_range()
    while step > 0:
        a = tl.full((), 0, tl.int64)
        b = a
        c = a
        for start in range(0, count, CHUNK):
            value, rank = _load(values, start, count, CHUNK)
            more = weigh_quarters(rank, _weights(value, top, inverse_temperature), low, step)
            a = a + more[0]
            b = b + more[1]
            c = c + more[2]
        low, step = next_range(low, step, a, b, c, target)
    return low.to(tl.int32)


@jit
def _filter(values: Tile, count: Tile, settings: Tile, top: Tile, mass: Tile, CHUNK: tl.constexpr) -> Tile:
    """Returns the lowest value that top-k and top-p leave, and the lowest that had a say in that.

    `mass` is the whole row's.
    """
    inverse_temperature, k, top_p = settings
    cutoff = tl.full((), LOWEST, tl.int32)
    if k > 0:
        kth_rank = _cutoff(values, count, k, None, None, CHUNK)
        mass, cutoff = _kept(values, count, kth_rank, top, inverse_temperature, CHUNK)
    lowest = cutoff
    if top_p < 1:
        wanted = (top_p.to(tl.float64) * mass.to(tl.float64)).to(tl.int64) + 1
        lowest = tl.maximum(cutoff, _cutoff(values, count, wanted, top, inverse_temperature, CHUNK))
        lowest = _kept(values, count, lowest, None, None, CHUNK)[1]
    return value_of(lowest), value_of(tl.where(k > 0, cutoff, lowest))


@jit
def find_bounds(
    bounds: Tile,
    all_logits: View,
    filters: View,
    blocks: BlockSummaries,
    counters: Tile,
    count: Tile,
    CHUNK: tl.constexpr,
    SHORTLIST: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Writes the lowest logit that may be sampled, and the highest, to `bounds[row]`.

    The filters' cut-off is looked for among the blocks' shortlists. The whole row is read only if
    the cut-off lies below a shortlist.
    """
    row = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1)
    num_blocks = tl.num_programs(1)
    logits = all_logits.data + row * all_logits.stride
    row_filters = filters.data + row * filters.stride
    temperature = tl.load(row_filters)
    top_p = tl.load(row_filters + 2)
    min_p = tl.load(row_filters + 3)
    k = tl.where(tl.load(row_filters + 1) < count, tl.load(row_filters + 1), 0).to(tl.int32)
    inverse_temperature = _inverse(temperature)
    is_filtered = (temperature > 0) & ((k > 0) | (top_p < 1))
    own = row * num_blocks + block
    value, rank = _load(logits, block * CHUNK, count, CHUNK)
    tl.store(blocks.tops + own, tl.max(value))
    if is_filtered:
        kept, place = keep_highest(rank, SHORTLIST)
        tl.store(blocks.shortlists + own * SHORTLIST + place, value, kept)
        tl.store(blocks.edges + own, tl.min(tl.where(kept, value, float("inf"))))
        tl.store(blocks.masses + own, tl.sum(_weights(value, tl.max(value), inverse_temperature)).to(tl.float32))
    if is_last(counters + row, num_blocks):
        every = row * num_blocks + tl.arange(0, BLOCKS)
        live = tl.arange(0, BLOCKS) < num_blocks
        tops = load_others(blocks.tops + every, live, float("-inf"))
        top = tl.max(tops)
        lowest = tl.where(min_p > 0, top + temperature * tl.log(tl.maximum(min_p, 1e-37)), float("-inf"))
        if is_filtered:
            masses = load_others(blocks.masses + every, live, 0.0) * tl.exp((tops - top) * inverse_temperature)
            mass = tl.sum(masses.to(tl.int64))
            settings = (inverse_temperature, k, top_p)
            edge = tl.max(load_others(blocks.edges + every, live, float("-inf")))
            shortlists = blocks.shortlists + row * num_blocks * SHORTLIST
            cutoff, lowest_used = _filter(shortlists, num_blocks * SHORTLIST, settings, top, mass, CHUNK)
            if (lowest_used <= edge) & (edge > float("-inf")):
                cutoff = _filter(logits, count, settings, top, mass, CHUNK)[0]
            lowest = tl.maximum(lowest, cutoff)
        tl.store(bounds + 2 * row, tl.where(temperature > 0, lowest, top))
        tl.store(bounds + 2 * row + 1, top)


@jit
def _gumbel(bits: Tile) -> Tile:
    """Makes noise from a uniform of 32 bits.

    Near 1, where the winners are, float32 can represent only the uniform's distance from 1.
    """
    uniform = (bits.to(tl.float32) + 0.5) * 2.0**-32
    gap = ((bits ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * 2.0**-32
    series = gap * (1 + gap * (1 / 2 + gap * (1 / 3 + gap * (1 / 4 + gap / 5))))
    return -tl.log(tl.where(gap < 1 / 16, series, -tl.log(uniform)))


@jit
def gumbel_argmax(
    out: Tile,
    all_logits: View,
    filters: View,
    seeds: View,
    bounds: Tile,
    winners: Tile,
    counters: Tile,
    count: Tile,
    CHUNK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Picks the token with the highest noisy score.

    A block's winner is its score's rank and then its inverted id, so ties go to the lower id.
    """
    row = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1)
    num_blocks = tl.num_programs(1)
    token = block * CHUNK + tl.arange(0, CHUNK)
    temperature = tl.load(filters.data + row * filters.stride)
    score = _load(all_logits.data + row * all_logits.stride, block * CHUNK, count, CHUNK)[0]
    is_candidate = (token < count) & (score >= tl.load(bounds + 2 * row))
    if (temperature > 0) & (tl.max(is_candidate.to(tl.int32)) > 0):
        seed = tl.load(seeds.data + row * seeds.stride)
        position = tl.load(seeds.data + row * seeds.stride + 1)
        stream = mix(mix(seed.to(tl.uint64, bitcast=True)) + position.to(tl.uint64, bitcast=True))
        noise = _gumbel((mix(stream + token.to(tl.uint64)) >> 32).to(tl.uint32))
        score = (score - tl.load(bounds + 2 * row + 1)) * _inverse(temperature) + noise
    own = winners + row * num_blocks + block
    tl.store(own, tl.max(ranks_of(score, is_candidate).to(tl.int64) << 32 | 0x7FFFFFFF - token))
    if is_last(counters + row, num_blocks):
        every = tl.minimum(tl.arange(0, BLOCKS), num_blocks - 1)
        best = tl.max(load_others(winners + row * num_blocks + every, every >= 0, 0))
        tl.store(out + row, 0x7FFFFFFF - best.to(tl.int32))


@jit
def log_softmax(out: View, all_logits: View, count: Tile, CHUNK: tl.constexpr) -> None:
    """A program has a whole row."""
    row = tl.program_id(0).to(tl.int64)
    lane = tl.arange(0, CHUNK)
    logits = all_logits.data + row * all_logits.stride
    top = tl.full((), float("-inf"), tl.float32)
    for start in range(0, count, CHUNK):
        top = tl.maximum(top, tl.max(_load(logits, start, count, CHUNK)[0]))
    mass, _ = _kept(logits, count, LOWEST, top, 1.0, CHUNK)
    log_total = tl.log(mass.to(tl.float64) / _UNIT).to(tl.float32)
    for start in range(0, count, CHUNK):
        value = tl.load(logits + start + lane, start + lane < count, 0.0)
        tl.store(out.data + row * out.stride + start + lane, value - top - log_total, start + lane < count)
