"""Top-k and sampling, with a program for each row. Neither sorts: both search for a cut-off, two bits at a time.

Probabilities are summed in fixed point, so their totals do not depend on how a row is spread over threads.
"""

from kvbaton.kernels.triton.common import Tile, View, jit, mix, tl

_LOWEST = tl.constexpr(-(2**31))  # below the rank of every float
_UNIT = tl.constexpr(2.0**40)


@jit
def _ranks(values: Tile, index: Tile, count: Tile) -> Tile:
    """Values, and integers in the same order."""
    value = tl.load(values + index, index < count, float("-inf"))
    bits = value.to(tl.int32, bitcast=True)
    return value, tl.where(index < count, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), _LOWEST)


@jit
def _weights(value: Tile, top: Tile, coldness: Tile) -> Tile:
    """Each value's probability over that of the top one; or 1, if there is no `top`."""
    if top is None:
        weight = tl.full(value.shape, 1, tl.int32)
    else:
        weight = (tl.exp((value - top) * coldness) * _UNIT).to(tl.int64)
    return weight


@jit
def _mass(values: Tile, count: Tile, cutoff: Tile, top: Tile, coldness: Tile, CHUNK: tl.constexpr) -> Tile:
    total = tl.full((CHUNK,), 0, tl.int32 if top is None else tl.int64)
    for start in range(0, count, CHUNK):
        value, rank = _ranks(values, start + tl.arange(0, CHUNK), count)
        total += tl.where(rank >= cutoff, _weights(value, top, coldness), 0)
    return tl.sum(total)


@jit
def _cutoff(values: Tile, count: Tile, target: Tile, top: Tile, coldness: Tile, CHUNK: tl.constexpr) -> Tile:
    """A rank that keeps the fewest values whose mass reaches the target."""
    low, step = tl.full((), _LOWEST, tl.int64), tl.full((), 1 << 30, tl.int64)
    while step > 0:
        quarter = tl.full((CHUNK,), 0, tl.int32 if top is None else tl.int64)
        half, rest = quarter, quarter
        for start in range(0, count, CHUNK):
            value, rank = _ranks(values, start + tl.arange(0, CHUNK), count)
            weight = _weights(value, top, coldness)
            quarter += tl.where(rank >= (low + step).to(tl.int32), weight, 0)
            half += tl.where(rank >= (low + 2 * step).to(tl.int32), weight, 0)
            rest += tl.where(rank >= (low + 3 * step).to(tl.int32), weight, 0)
        a, b, c = tl.sum(quarter), tl.sum(half), tl.sum(rest)
        low += step * ((a >= target).to(tl.int64) + (b >= target).to(tl.int64) + (c >= target).to(tl.int64))
        step = tl.where((a == target) | (b == target) | (c == target), 0, step >> 2)
    return low.to(tl.int32)


@jit
def _largest(values: Tile, count: Tile, CHUNK: tl.constexpr) -> Tile:
    """The highest value, and where it first stands."""
    lane = tl.arange(0, CHUNK)
    tops, places = tl.full((CHUNK,), float("-inf"), tl.float32), tl.full((CHUNK,), 0, tl.int32)
    for start in range(0, count, CHUNK):
        value = tl.load(values + start + lane, start + lane < count, float("-inf"))
        tops, places = tl.where(value > tops, value, tops), tl.where(value > tops, start + lane, places)
    top = tl.max(tops)
    return top, tl.min(tl.where(tops == top, places, count - 1))


@jit(do_not_specialize=["first", "k"], do_not_specialize_on_alignment=["positions"])
def top_k(selected: View, scores: View, positions: Tile, first: Tile, k: Tile, CHUNK: tl.constexpr) -> None:
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, CHUNK)
    out, values = selected.data + row * selected.stride, scores.data + row * scores.stride
    count = tl.load(positions + row) + 1 - first
    if count <= k:
        for start in range(0, k, CHUNK):
            tl.store(out + start + lane, first + start + lane, start + lane < k)
    else:
        cutoff = _cutoff(values, count, k, None, None, CHUNK)
        ties = k - tl.where(cutoff < 0x7FFFFFFF, _mass(values, count, cutoff + 1, None, None, CHUNK), 0)
        found = 0
        for start in range(0, count, CHUNK):
            rank = _ranks(values, start + lane, count)[1]
            tie = (rank == cutoff).to(tl.int32)
            kept = tl.where(tl.cumsum(tie, 0) <= ties, rank >= cutoff, rank > cutoff).to(tl.int32)
            tl.store(out + found + tl.cumsum(kept, 0) - 1, first + start + lane, kept > 0)
            found, ties = found + tl.sum(kept), ties - tl.sum(tie)


@jit
def sample(out: Tile, all_logits: View, filters: View, counters: View, count: Tile, CHUNK: tl.constexpr) -> None:
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, CHUNK)
    logits, settings = all_logits.data + row * all_logits.stride, filters.data + row * filters.stride
    temperature, k, top_p, min_p = (
        tl.load(settings),
        tl.load(settings + 1),
        tl.load(settings + 2),
        tl.load(settings + 3),
    )
    top, best = _largest(logits, count, CHUNK)
    if temperature > 0:
        coldness, cutoff = 1 / temperature.to(tl.float64), tl.full((), _LOWEST + 1, tl.int32)
        if (k > 0) & (k < count):
            cutoff = _cutoff(logits, count, k.to(tl.int32), None, None, CHUNK)
        if top_p < 1:
            single = tl.minimum(coldness, 1e30).to(tl.float32)
            wanted = top_p.to(tl.float64) * _mass(logits, count, cutoff, top, single, CHUNK).to(tl.float64)
            cutoff = tl.maximum(cutoff, _cutoff(logits, count, wanted.to(tl.int64) + 1, top, single, CHUNK))
        floor = tl.where(min_p > 0, tl.log(tl.where(min_p > 0, min_p, 1.0).to(tl.float64)), float("-inf"))
        seed, position = (
            tl.load(counters.data + row * counters.stride),
            tl.load(counters.data + row * counters.stride + 1),
        )
        stream = mix(mix(seed.to(tl.uint64, bitcast=True)) + position.to(tl.uint64, bitcast=True))
        records, places = tl.full((CHUNK,), float("-inf"), tl.float64), tl.full((CHUNK,), 0, tl.int32) + best
        for start in range(0, count, CHUNK):
            value, rank = _ranks(logits, start + lane, count)
            score = (value.to(tl.float64) - top.to(tl.float64)) * coldness
            uniform = ((mix(stream + (start + lane).to(tl.uint64)) >> 32).to(tl.float64) + 0.5) * (1 / 4294967296)
            noisy = score - tl.log(-tl.log(uniform))
            better = (rank >= cutoff) & (score >= floor) & (noisy > records)
            records, places = tl.where(better, noisy, records), tl.where(better, start + lane, places)
        best = tl.min(tl.where(records == tl.max(records), places, count - 1))
    tl.store(out + row, best)


@jit
def log_softmax(out: View, all_logits: View, count: Tile, CHUNK: tl.constexpr) -> None:
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, CHUNK)
    logits = all_logits.data + row * all_logits.stride
    top = _largest(logits, count, CHUNK)[0]
    log_total = tl.log(_mass(logits, count, _LOWEST + 1, top, 1.0, CHUNK).to(tl.float64) / _UNIT).to(tl.float32)
    for start in range(0, count, CHUNK):
        value = tl.load(logits + start + lane, start + lane < count, 0.0)
        tl.store(out.data + row * out.stride + start + lane, value - top - log_total, start + lane < count)
