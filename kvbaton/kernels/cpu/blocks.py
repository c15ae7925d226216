"""Attends some queries to one block of keys: the scores, a running softmax, and the sums of values.

A *query* is one head of one row. For the scores each query has a lane, so a key is used as it lies
in its page, and the softmax needs no sum across lanes.

Keys are copied a *piece* at a time, which is as many columns of the block as stay in the L1 cache.
The type of the piece's buffer is the type that is multiplied.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from kvbaton.kernels.cpu import simd
from kvbaton.kernels.cpu.arguments import Array
from kvbaton.kernels.cpu.gather import transpose
from kvbaton.kernels.cpu.panels import PANEL
from kvbaton.kernels.cpu.simd import (
    LANES,
    Pointer,
    as_floats,
    as_int64,
    choose_above,
    exp,
    helper,
    is_fp8,
    like,
    load,
    maximum,
    prefetch,
    splat,
    store,
)
from kvbaton.kernels.cpu.tiles import TILE_ROWS, TileLoop, emit_tile, plain_panel, tile_rows
from kvbaton.kernels.cpu.words import HAS_AVX512, per_word, store_pairs, zip_pairs
from kvbaton.kernels.operands import FP8_BLOCK
from kvbaton.rounding import cdiv, round_up

KEYS = 64  # in a block. The sums are rescaled between blocks, so the result's bits depend on this
COLUMNS = 64  # in a piece. Divides FP8_BLOCK
_KEY_ROWS = 16 if HAS_AVX512 else 6  # of a tile of scores
_KEY_SLOTS = round_up(KEYS, _KEY_ROWS)
_PIECE = _KEY_SLOTS * COLUMNS
WORKSPACE = _PIECE + (LANES + 3) * LANES  # floats


class KeyBlock(NamedTuple):
    """Locates one field of a block's keys. Key i starts at `data + offsets[i]`."""

    data: Pointer
    offsets: Pointer
    scales: Pointer  # for FP8
    scale_offsets: Pointer
    width: int


class QueryStates(NamedTuple):
    """Holds the running softmaxes of some queries that share their keys."""

    number: int
    limits: Pointer  # how many keys each query may see in all, as floats
    tops: Pointer  # each query's highest score
    totals: Pointer  # the sum of each query's weights
    sums: Pointer  # each query's weighted sum of values
    sums_stride: int


class NextBlock(NamedTuple):
    """Locates the next block's keys.

    Each tile prefetches one key, a little with each word, because a burst would stall its sums.
    """

    latents: KeyBlock
    ropes: KeyBlock
    keys: int
    per_tile: int  # more than one where a block has fewer tiles than keys
    num_prefetched: Pointer  # a counter of the keys that have been prefetched


@register_jitable
def padded(count: int) -> int:
    """Rounds up to an odd number of vectors, so that rows of that length do not share cache sets."""
    return (cdiv(count, LANES) | 1) * LANES


@register_jitable
def scores_floats(queries: int) -> int:
    """Counts the floats for a block's scores, as `[key, query]`, and then for its weights as pairs."""
    return (_KEY_SLOTS + KEYS // 2) * padded(queries)


@register_jitable
def queries_floats(number: int, width: int) -> int:
    return 3 * round_up(number, LANES) + number * padded(round_up(width, PANEL))


@helper
def queries_at(memory: Pointer, number: int, width: int) -> QueryStates:
    lanes = round_up(number, LANES)
    stride = padded(round_up(width, PANEL))
    return QueryStates(number, memory, memory + lanes, memory + 2 * lanes, memory + 3 * lanes, stride)


@helper
def count_tiles(queries: int, scored_width: int, value_width: int) -> int:
    """Estimates how many tiles a whole block takes."""
    scoring = cdiv(scored_width, COLUMNS) * cdiv(queries, LANES) * cdiv(KEYS, _KEY_ROWS)
    return scoring + cdiv(value_width, PANEL) * cdiv(queries, TILE_ROWS)


@helper
def prefetch_keys(keys: KeyBlock, first: int, end: int) -> None:
    for key in range(first, end):
        prefetch(keys.data + keys.offsets[key], keys.width)


@helper
def _next_key(next_block: NextBlock) -> Pointer:
    """Returns the latent that the next tile prefetches, and prefetches the rest of that tile's
    share.
    """
    key = next_block.num_prefetched[0]
    if key >= next_block.keys:
        return next_block.latents.data
    next_block.num_prefetched[0] = min(key + next_block.per_tile, next_block.keys)
    prefetch_keys(next_block.ropes, key, next_block.num_prefetched[0])
    prefetch_keys(next_block.latents, key + 1, next_block.num_prefetched[0])
    return next_block.latents.data + next_block.latents.offsets[key]


class _Strides(NamedTuple):
    """A stride may be a constant, which needs no register."""

    a_row: Any
    a_word: Any
    b_row: Any


class _TileArgs(NamedTuple):
    """The first eight are as in `tiles.multiply`."""

    c: Pointer
    c_stride: Any
    a: Pointer
    a_stride: Any
    b: Pointer
    depth: Any
    rows: Any
    add: Any
    next_key: Pointer  # is prefetched meanwhile
    key_step: Any  # how much of `next_key` goes with each word


def _tile_of(heights: range, width: int, strides_of: Callable[[ir.Value, int], _Strides]) -> Any:
    """Makes an intrinsic that takes `_TileArgs`. `strides_of` gets `a_stride` and the elements in a word."""

    def typer(typing: Any, arguments: Any) -> Any:
        def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
            args = _TileArgs(*cgutils.unpack_tuple(builder, values[0]))
            dtype = _TileArgs(*arguments).a.dtype
            given = strides_of(args.a_stride, 32 // dtype.bitwidth)
            strides = _Strides(*(args.depth.type(x) if isinstance(x, int) else x for x in given))

            def prefetch_key(word: ir.Value) -> None:
                offset = builder.mul(word, args.key_step)
                simd.emit_prefetch(builder, builder.gep(args.next_key, [offset]), 0, 2)

            tile = TileLoop(
                c=args.c,
                c_stride=args.c_stride,
                a=args.a,
                dtype=dtype,
                row_stride=strides.a_row,
                word_stride=strides.a_word,
                b=plain_panel(args.b, strides.b_row, width),
                depth=args.depth,
                add=args.add,
                each_word=prefetch_key,
            )
            emit_tile(builder, tile, args.rows, heights)

        return types.void(arguments), emit

    return intrinsic(typer)


_score_tile = _tile_of(
    range(_KEY_ROWS, _KEY_ROWS + 1), LANES, lambda _, pair: _Strides(a_row=COLUMNS, a_word=pair, b_row=LANES)
)
_value_tile = _tile_of(
    range(1, TILE_ROWS + 1), PANEL, lambda stride, pair: _Strides(a_row=pair, a_word=stride, b_row=COLUMNS)
)


@intrinsic
def _copy_key(typing: Any, out: Any, source: Any) -> Any:
    """Copies a key's COLUMNS columns into a piece, with no rounding where the types are the same."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        element = context.get_data_type(source.dtype)
        same = out.dtype == source.dtype
        count = COLUMNS if same else LANES
        for start in range(0, COLUMNS, count):
            to, origin = (builder.gep(pointer, [simd.I32(start)]) for pointer in args)
            value = builder.load(simd.lanes_at(builder, origin, element, count), align=1)
            if not same:
                value = simd.narrow(builder, simd.widen(builder, value, source.dtype), out.dtype)
            builder.store(value, simd.lanes_at(builder, to, value.type.element, count), align=1)

    return types.void(out, source), emit


@helper
def _copy_piece(piece: Pointer, keys: KeyBlock, count: int, start: int) -> int:
    """Fills `piece[key, column]` from column `start` on, and returns how many columns it got.

    Zeros follow those columns.
    """
    columns = min(COLUMNS, keys.width - start)
    if columns == COLUMNS and not is_fp8(keys.data):
        for key in range(count):
            _copy_key(piece + key * COLUMNS, keys.data + keys.offsets[key] + start)
        return columns
    for key in range(count):
        for i in range(0, round_up(columns, PANEL), LANES):
            value = load(keys.data + keys.offsets[key] + start + i, columns - i, 0.0)
            if is_fp8(keys.data):
                value = value * keys.scales[keys.scale_offsets[key] + start // FP8_BLOCK]
            store(piece + key * COLUMNS + i, LANES, value)
    return columns


@register_jitable
def packed_floats(queries: int, width: int) -> int:
    return round_up(queries, LANES) * round_up(width, 2)


@helper
def pack_queries(out: Pointer, query: Array, row: int, rows: int, head: int, heads: int, piece: Pointer) -> None:
    """Packs `heads` heads from `head` on, of `rows` rows from `row` on, as
    `[16 queries, word, lane]`.
    """
    transposed = as_floats(piece)
    offsets = as_int64(as_floats(piece) + _PIECE)
    words = cdiv(query.width, per_word(piece))
    for first in range(0, rows * heads, LANES):
        for lane in range(LANES):
            own_row, own_head = divmod(min(first + lane, rows * heads - 1), heads)
            offsets[lane] = (row + own_row) * query.stride + (head + own_head) * query.group_stride
        if per_word(piece) == 1:
            transpose(out + first * words, LANES, query.data, offsets, query.width)
            continue
        for start in range(0, query.width, COLUMNS):
            columns = min(COLUMNS, query.width - start)
            transpose(transposed, LANES, query.data + start, offsets, columns)
            _pair_rows(like(piece, out + first * words + start // 2 * LANES), transposed, columns, LANES)


@helper
def _pair_rows(out: Pointer, rows: Pointer, count: int, stride: int) -> None:
    """Joins a vector of each two rows into a vector of words, with the same stride.

    An odd last row is paired with zeros.
    """
    for row in range(0, count, 2):
        second = load(rows + (row + 1) * stride, LANES, 0.0) if row + 1 < count else splat(0.0)
        store_pairs(out + row * stride, load(rows + row * stride, LANES, 0.0), second)


@helper
def add_scores(
    scores: Pointer,
    packed: Pointer,
    queries: int,
    keys: KeyBlock,
    count: int,
    add: bool,
    piece: Pointer,
    next_block: NextBlock,
) -> None:
    """Computes `scores[key, query]`. With `add`, the sums go on from another field's scores."""
    pair = per_word(piece)
    stride = padded(queries)
    words = cdiv(keys.width, pair)
    step = cdiv(next_block.latents.width * pair, COLUMNS)
    for start in range(0, keys.width, COLUMNS):
        columns = _copy_piece(piece, keys, count, start)
        depth = cdiv(columns, pair)
        goes_on = add or start > 0
        for first in range(0, queries, LANES):
            query_words = packed + first * words + start // pair * LANES
            for key in range(0, count, _KEY_ROWS):
                tile = _TileArgs(
                    c=scores + key * stride + first,
                    c_stride=stride,
                    a=piece + key * COLUMNS,
                    a_stride=0,
                    b=query_words,
                    depth=depth,
                    rows=_KEY_ROWS,
                    add=goes_on,
                    next_key=_next_key(next_block),
                    key_step=step,
                )
                _score_tile(tile)


@helper
def _add_up(weights: Pointer, stride: int, partial: Pointer) -> Any:
    """Adds up each query's weights in the order of `simd.exponentials`.

    That order is 16 sums of every 16th key, which are then folded in halves.
    """
    for lane in range(LANES):
        total = splat(0.0)
        for key in range(lane, KEYS, LANES):
            total = total + load(weights + key * stride, LANES, 0.0)
        store(partial + lane * LANES, LANES, total)
    for half in (8, 4, 2, 1):
        for i in range(0, half * LANES, LANES):
            low = load(partial + i, LANES, 0.0)
            high = load(partial + half * LANES + i, LANES, 0.0)
            store(partial + i, LANES, low + high)
    return load(partial, LANES, 0.0)


@helper
def update_softmax(
    weights: Pointer, scores: Pointer, queries: QueryStates, start: int, count: int, scale: float, piece: Pointer
) -> None:
    """Turns the scores of `count` keys, from key number `start` on, into weights.

    If a query gets a new highest score, its earlier sums shrink to match.
    """
    stride = padded(queries.number)
    partial = as_floats(piece) + _PIECE
    for first in range(0, queries.number, LANES):
        own = weights + first
        old_top = load(queries.tops + first, LANES, 0.0)
        visible = load(queries.limits + first, LANES, 0.0) - start
        top = old_top
        for key in range(count):
            score = choose_above(visible, key, load(scores + first + key * stride, LANES, 0.0), -np.inf)
            store(own + key * stride, LANES, score)
            top = maximum(score, top)
        for key in range(count):
            store(own + key * stride, LANES, exp((load(own + key * stride, LANES, 0.0) - top) * scale))
        for key in range(count, KEYS):
            store(own + key * stride, LANES, splat(0.0))
        decay = choose_above(top, old_top, exp((old_top - top) * scale), 1.0)
        shrink = choose_above(old_top, -np.inf, decay, 1.0)
        total = load(queries.totals + first, LANES, 0.0) * shrink + _add_up(own, stride, partial)
        store(queries.tops + first, LANES, top)
        store(queries.totals + first, LANES, total)
        store(partial, LANES, shrink)
        for lane in range(min(LANES, queries.number - first)):
            sums = queries.sums + (first + lane) * queries.sums_stride
            if partial[lane] != 1:
                for i in range(0, queries.sums_stride, LANES):
                    store(sums + i, LANES, load(sums + i, LANES, 0.0) * partial[lane])
        if per_word(piece) == 2:
            _pair_rows(like(piece, own + _KEY_SLOTS * stride), own, count, stride)


@helper
def _value_words(piece: Pointer, keys: KeyBlock, count: int, start: int) -> tuple[Pointer, int]:
    """Returns a row of words for each key, or for each two keys, and the rows' number of columns."""
    columns = _copy_piece(piece, keys, count, start)
    if per_word(piece) == 1:
        return as_floats(piece), columns
    if count % 2:  # the last key is paired with zeros
        for i in range(0, COLUMNS, LANES):
            store(piece + count * COLUMNS + i, LANES, splat(0.0))
    for key in range(0, count * COLUMNS, 2 * COLUMNS):
        for i in range(0, COLUMNS, 2 * LANES):
            zip_pairs(piece + _PIECE + key + 2 * i, piece + key + i, piece + key + COLUMNS + i)
    return as_floats(piece + _PIECE), columns


@helper
def add_values(
    queries: QueryStates,
    weights: Pointer,
    keys: KeyBlock,
    first_key: int,
    place: int,
    piece: Pointer,
    next_block: NextBlock,
) -> None:
    """Adds the weighted values of the block that starts at key number `first_key` to the sums.

    The block's first column goes to column `place` of the sums. A query that does not see a key
    does not touch it either, since a NaN would spread even with a weight of zero.
    """
    pair = per_word(piece)
    stride = padded(queries.number)
    words = like(piece, weights + (_KEY_SLOTS * stride if pair == 2 else 0))
    step = cdiv(next_block.latents.width * pair, KEYS)
    end = 0
    while end < queries.number:
        first = end
        count = min(KEYS, int(queries.limits[end]) - first_key)
        while end < queries.number and min(KEYS, int(queries.limits[end]) - first_key) == count:
            end += 1
        if count <= 0:
            continue
        for start in range(0, keys.width, COLUMNS):
            values, columns = _value_words(piece, keys, count, start)
            query = first
            depth = cdiv(count, pair)
            while query < end:
                rows = tile_rows(end - query, TILE_ROWS)
                a = words + query * pair
                sums = queries.sums + query * queries.sums_stride + place + start
                for i in range(0, columns, PANEL):
                    tile = _TileArgs(
                        c=sums + i,
                        c_stride=queries.sums_stride,
                        a=a,
                        a_stride=stride * pair,
                        b=values + i,
                        depth=depth,
                        rows=rows,
                        add=True,
                        next_key=_next_key(next_block),
                        key_step=step,
                    )
                    _value_tile(tile)
                query += rows


@helper
def begin(queries: QueryStates) -> None:
    for i in range(0, queries.number, LANES):
        store(queries.tops + i, LANES, splat(-np.inf))
        store(queries.totals + i, LANES, splat(0.0))
    for i in range(0, queries.number * queries.sums_stride, LANES):
        store(queries.sums + i, LANES, splat(0.0))


@helper
def finish(out: Pointer, width: int, queries: QueryStates, query: int, place: int) -> None:
    sums = queries.sums + query * queries.sums_stride + place
    for i in range(0, width, LANES):
        store(out + i, width - i, load(sums + i, LANES, 0.0) / queries.totals[query])
