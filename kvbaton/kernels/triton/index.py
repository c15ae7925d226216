"""These kernels score every index key of a row, and select the best.

No sum crosses keys, so the grid changes no bit.
"""

# Triton has tuples but no lists, and mypy does not let a tuple grow.
# mypy: disable-error-code="assignment"

from typing import NamedTuple

from kvbaton.kernels.triton.common import (
    BLOCK,
    INTERPRETED,
    Rope,
    ScaledView,
    Tile,
    View,
    fp8_scale,
    is_last,
    jit,
    load_others,
    operand,
    rounded,
    tl,
)
from kvbaton.kernels.triton.keys import KeyColumns, address, load_keys, load_queries
from kvbaton.kernels.triton.radix import keep_highest, ranks_of, value_of


class IndexPlan(NamedTuple):
    DOT: tl.constexpr
    HEADS: tl.constexpr
    HEAD_TILE: tl.constexpr
    ROWS: tl.constexpr  # so many rows may share a tile of keys
    KEYS: tl.constexpr
    STAGES: tl.constexpr


@jit
def load_index_query(
    query: View, weights: View, rope: Rope, positions: Tile, row: Tile, columns: KeyColumns, plan: IndexPlan
) -> Tile:
    """Returns a row's query as `[BLOCK, heads]` blocks, and its heads' weights.

    In FP8, a head's scale moves into its weight.
    """
    head = tl.arange(0, plan.HEAD_TILE)
    blocks = load_queries(query, row, head, head < plan.HEADS, columns, rope, tl.load(positions + row))
    weight = tl.load(weights.data + row * weights.stride + head, head < plan.HEADS, 0.0)
    inverse = 1.0
    if plan.DOT == tl.float8e4nv:
        largest = tl.full((plan.HEAD_TILE,), 0.0, tl.float32)
        for block in tl.static_range(len(blocks)):
            largest = tl.maximum(largest, tl.max(tl.abs(blocks[block]), 1))
        scale, inverse = fp8_scale(largest)
        weight = weight * scale
        inverse = inverse[:, None]
    result = ()
    for block in tl.static_range(len(blocks)):
        result += (tl.trans(rounded(blocks[block] * inverse, plan.DOT)),)
    return result, weight[None, :]


@jit
def load_index_keys(cache: ScaledView, page: Tile, slot: Tile, columns: KeyColumns) -> Tile:
    """Returns the keys' blocks, and each block's scales. Keys that are not in FP8 have no scales."""
    keys = load_keys(address(cache.elements, page, slot), columns)
    scales = ()
    if cache.scales is not None:
        for block in tl.static_range(len(keys)):
            scales += (tl.load(address(cache.scales, page, slot) + block * columns.BLOCK // BLOCK),)
    return keys, scales


@jit
def _pairs(x: Tile) -> Tile:
    """Splits the even columns from the odd ones.

    A thread has both columns of a pair, so one instruction can weigh and add them.
    """
    return tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))


@jit
def score_keys(keys: Tile, scales: Tile, query: Tile, weight: Tile, plan: IndexPlan) -> Tile:
    """A scale is a positive power of two, so the first block's can wait until the heads are summed."""
    dots = tl.dot(operand(keys[0], plan.DOT), query[0], input_precision="ieee")
    for block in tl.static_range(1, len(keys)):
        if len(scales) == 0:
            dots = tl.dot(operand(keys[block], plan.DOT), query[block], dots, input_precision="ieee")
        else:
            more = tl.dot(operand(keys[block], plan.DOT), query[block], input_precision="ieee")
            dots = tl.fma(more, tl.div_rn(scales[block], scales[0])[:, None], dots)
    even, odd = _pairs(tl.maximum(dots, 0.0))
    even_weight, odd_weight = _pairs(weight)
    total = tl.sum(tl.fma(even, even_weight, odd * odd_weight), 1)
    return total if len(scales) == 0 else total * scales[0]


@jit(do_not_specialize=["rows", "first", "k"], do_not_specialize_on_alignment=["positions", "sequences"])
def index_scores(
    scores: View,
    query: View,
    weights: View,
    rope: Rope,
    cache: ScaledView,
    positions: Tile,
    sequences: Tile,
    tables: View,
    rows: Tile,
    first: Tile,
    k: Tile,
    PAGE: tl.constexpr,
    columns: KeyColumns,
    plan: IndexPlan,
) -> None:
    """Writes the score of position `first + i` to `scores[row, i]`.

    A row that sees at most `k` keys needs no scores. Among each ROWS adjacent rows, a sequence's
    first row also does that sequence's other rows. A row's programs take the tiles of keys in turn,
    so the grid need not follow the context.
    """
    row = tl.program_id(0).to(tl.int64)
    begin = tl.program_id(1) * plan.KEYS
    sequence = tl.load(sequences + row)
    member = row // plan.ROWS * plan.ROWS + tl.arange(0, plan.ROWS)
    is_shared = tl.load(sequences + member, member < rows, -1) == sequence
    num_rows = tl.sum(is_shared.to(tl.int32))
    count = tl.max(tl.load(positions + member, is_shared, 0)) + 1 - first
    if (tl.min(tl.where(is_shared, member, row)) == row) & (count > tl.maximum(k, begin)):
        table = tables.data + sequence.to(tl.int64) * tables.stride
        queries = ()
        for offset in tl.static_range(plan.ROWS):
            own_row = row + tl.minimum(offset, num_rows - 1)
            queries += (load_index_query(query, weights, rope, positions, own_row, columns, plan),)
        for start in tl.range(begin, count, tl.num_programs(1) * plan.KEYS, num_stages=plan.STAGES, disable_licm=True):
            key = start + tl.arange(0, plan.KEYS)
            position = first + tl.minimum(key, count - 1)  # the last key fills the tile: no other slot is read
            keys, scales = load_index_keys(cache, tl.load(table + position // PAGE), position % PAGE, columns)
            for offset in tl.static_range(plan.ROWS):
                if offset == 0 or offset < num_rows:
                    own = score_keys(keys, scales, queries[offset][0], queries[offset][1], plan)
                    tl.store(scores.data + (row + offset) * scores.stride + key, own, key < count)


@jit(
    do_not_specialize=["first", "num_counters", "page_size"], do_not_specialize_on_alignment=["positions", "sequences"]
)
def top_k(
    selected: Tile,
    scores: View,
    indices: View,
    counters: Tile,
    positions: Tile,
    sequences: Tile,
    tables: View,
    first: Tile,
    num_counters: Tile,
    page_size: Tile,
    K: tl.constexpr,
    FAN_IN: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Finds the cache slots of each row's best K keys, by a tournament.

    A program takes `FAN_IN * K` scores, and passes on K. Each round's winners follow the round
    before in `scores`, with their keys' numbers in `indices`. Of FAN_IN adjacent programs, the last
    to finish plays the next round.
    """
    row = tl.program_id(0).to(tl.int64)
    node = tl.program_id(1)
    lane = tl.arange(0, TILE)
    values = scores.data + row * scores.stride
    numbers = indices.data + row * indices.stride
    count = tl.load(positions + row) + 1 - first
    SPAN = FAN_IN * K
    is_scored = count > K
    begin = 0
    counter = counters + row * num_counters
    plays = (node == 0) | (node * SPAN < count)
    while plays if INTERPRETED else tl.condition(plays, disable_licm=True):  # hoisted values would spill
        num_nodes = (count + SPAN - 1) // SPAN
        size = tl.minimum(count - node * SPAN, SPAN)
        start = begin // 16 * 16 + node * SPAN  # `begin` is a multiple of 16, which the compiler must see
        value = load_others(values + start + lane, is_scored & (lane < (size + 15) // 16 * 16), 0.0)
        rank = ranks_of(value, lane < size)
        kept, place = keep_highest(rank, tl.minimum(size, K))
        number = tl.where(begin > 0, load_others(numbers + start + lane, (begin > 0) & kept, 0), start + lane)
        if num_nodes <= 1:
            table = tables.data + tl.load(sequences + row).to(tl.int64) * tables.stride
            page = tl.load(table + (first + number) // page_size, kept, 0)
            tl.store(selected + row * K + place, page * page_size + (first + number) % page_size, kept)
            plays = False
        else:
            begin += (count + 15) // 16 * 16
            tl.store(values + begin + node * K + place, value_of(rank), kept)
            tl.store(numbers + begin + node * K + place, number, kept)
            count = (num_nodes - 1) * K + tl.minimum(count - (num_nodes - 1) * SPAN, K)
            node //= FAN_IN
            plays = is_last(counter + node, tl.minimum(num_nodes - node * FAN_IN, FAN_IN))
            counter += (num_nodes + FAN_IN - 1) // FAN_IN
