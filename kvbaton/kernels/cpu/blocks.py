"""Attention of some queries over one block of keys: scores, a running softmax, and sums of values.

A *query* is one head of one row. For the scores each query has a lane, so a key is used as it lies in its page, and
the softmax needs no sum across lanes. Keys are copied a *piece* at a time: as many columns of the block as stay in
the first-level cache. The type of that buffer is the type that is multiplied.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from kvbaton.kernels.cpu import simd
from kvbaton.kernels.cpu.compiler import Array
from kvbaton.kernels.cpu.gather import transpose
from kvbaton.kernels.cpu.panels import PANEL, Panel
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
from kvbaton.kernels.cpu.tiles import TILE_ROWS, Tile, emit_tile, tile_rows
from kvbaton.kernels.cpu.words import HAS_AVX512, per_word, store_pairs, zip_pairs
from kvbaton.kernels.ops import FP8_BLOCK
from kvbaton.rounding import cdiv, round_up

KEYS = 64  # in a block. The sums are rescaled between blocks, so this is part of the bits
COLUMNS = 64  # in a piece. Divides FP8_BLOCK
_KEY_ROWS = 16 if HAS_AVX512 else 6  # of a tile of scores
_KEY_SLOTS = round_up(KEYS, _KEY_ROWS)
_PIECE = _KEY_SLOTS * COLUMNS
WORKSPACE = _PIECE + (LANES + 3) * LANES  # floats


class Keys(NamedTuple):
    """One field of a block's keys. Key i starts at `data + offsets[i]`."""

    data: Pointer
    offsets: Pointer
    scales: Pointer  # for FP8
    scale_offsets: Pointer
    width: int


class Queries(NamedTuple):
    """Those that share their keys, and what they have gathered so far."""

    number: int
    limits: Pointer  # how many keys each may see in all, as floats
    tops: Pointer  # its highest score
    totals: Pointer  # of its weights
    sums: Pointer
    sums_stride: int


class Coming(NamedTuple):
    """The next block's keys. Each tile asks for one, a little with each word: a burst would stall its sums."""

    latents: Keys
    ropes: Keys
    keys: int
    per_tile: int  # more than one where a block has fewer tiles than keys
    asked: Pointer  # one counter


@register_jitable
def padded(count: int) -> int:
    """An odd number of vectors, so that rows of this length do not share cache sets."""
    return (cdiv(count, LANES) | 1) * LANES


@register_jitable
def scores_floats(queries: int) -> int:
    """A block's scores, `[key, query]`, and then its weights as pairs."""
    return (_KEY_SLOTS + KEYS // 2) * padded(queries)


@register_jitable
def queries_floats(number: int, width: int) -> int:
    return 3 * round_up(number, LANES) + number * padded(round_up(width, PANEL))


@helper
def queries_at(memory: Pointer, number: int, width: int) -> Queries:
    lanes, stride = round_up(number, LANES), padded(round_up(width, PANEL))
    return Queries(number, memory, memory + lanes, memory + 2 * lanes, memory + 3 * lanes, stride)


@helper
def count_tiles(queries: int, scored_width: int, value_width: int) -> int:
    """In a whole block. It need not be exact."""
    scoring = cdiv(scored_width, COLUMNS) * cdiv(queries, LANES) * cdiv(KEYS, _KEY_ROWS)
    return scoring + cdiv(value_width, PANEL) * cdiv(queries, TILE_ROWS)


@helper
def ask_for(keys: Keys, first: int, end: int) -> None:
    for key in range(first, end):
        prefetch(keys.data + keys.offsets[key], keys.width)


@helper
def _next_key(coming: Coming) -> Pointer:
    """Returns the latent that the next tile asks for. The rest of that tile's share is asked for here."""
    key = coming.asked[0]
    if key >= coming.keys:
        return coming.latents.data
    coming.asked[0] = min(key + coming.per_tile, coming.keys)
    ask_for(coming.ropes, key, coming.asked[0])
    ask_for(coming.latents, key + 1, coming.asked[0])
    return coming.latents.data + coming.latents.offsets[key]


def _tile_of(heights: range, width: int, shape: Callable[[ir.Value, int], tuple[Any, Any, int]]) -> Any:
    """`shape` gives the strides of `a`'s rows, of its words and of `b`'s lines. A constant one needs no register."""

    def typer(typing: Any, arguments: Any) -> Any:
        def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
            c, c_stride, a, a_stride, b, depth, rows, add, key, key_step = cgutils.unpack_tuple(builder, values[0])
            index, dtype = depth.type, arguments[2].dtype
            strides = (index(x) if isinstance(x, int) else x for x in shape(a_stride, 32 // dtype.bitwidth))
            row_stride, word_stride, line_stride = strides

            def ask(word: ir.Value) -> None:
                simd.emit_prefetch(builder, builder.gep(key, [builder.mul(word, key_step)]), 0, 2)

            panel = Panel(b, types.float32, line_stride, planar=False, scales=None, width=width)
            tile = Tile(c, c_stride, a, dtype, row_stride, word_stride, panel, depth, add, ask)
            emit_tile(builder, tile, rows, heights)

        return types.void(arguments), emit

    return intrinsic(typer)


_score_tile = _tile_of(range(_KEY_ROWS, _KEY_ROWS + 1), LANES, lambda _, pair: (COLUMNS, pair, LANES))
_value_tile = _tile_of(range(1, TILE_ROWS + 1), PANEL, lambda stride, pair: (pair, stride, COLUMNS))


@intrinsic
def _copy_line(typing: Any, out: Any, source: Any) -> Any:
    """A whole line of a piece, with no rounding where the types are the same."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        element, same = context.get_data_type(source.dtype), out.dtype == source.dtype
        count = COLUMNS if same else LANES
        for start in range(0, COLUMNS, count):
            to, origin = (builder.gep(pointer, [simd.I32(start)]) for pointer in args)
            value = builder.load(simd.lanes_at(builder, origin, element, count), align=1)
            value = value if same else simd.narrow(builder, simd.widen(builder, value, source.dtype), out.dtype)
            builder.store(value, simd.lanes_at(builder, to, value.type.element, count), align=1)

    return types.void(out, source), emit


@helper
def _copy_piece(piece: Pointer, keys: Keys, count: int, start: int) -> int:
    """`piece[key, column]`, from column `start` on. Returns how many columns it has; zeros follow them."""
    columns = min(COLUMNS, keys.width - start)
    if columns == COLUMNS and not is_fp8(keys.data):
        for key in range(count):
            _copy_line(piece + key * COLUMNS, keys.data + keys.offsets[key] + start)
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
def pack_queries(out: Pointer, query: Array, which: tuple[int, int, int, int], piece: Pointer) -> None:
    """As words, `[16 queries, word, lane]`. `which` is the first row and head, and how many rows and heads."""
    row, head, rows, heads = which
    lines, offsets, words = as_floats(piece), as_int64(as_floats(piece) + _PIECE), cdiv(query.width, per_word(piece))
    for first in range(0, rows * heads, LANES):
        for lane in range(LANES):
            own_row, own_head = divmod(min(first + lane, rows * heads - 1), heads)
            offsets[lane] = (row + own_row) * query.stride + (head + own_head) * query.group_stride
        if per_word(piece) == 1:
            transpose(out + first * words, LANES, query.data, offsets, query.width)
            continue
        for start in range(0, query.width, COLUMNS):
            columns = min(COLUMNS, query.width - start)
            transpose(lines, LANES, query.data + start, offsets, columns)
            _pair_lines(like(piece, out + first * words + start // 2 * LANES), lines, columns, LANES)


@helper
def _pair_lines(out: Pointer, lines: Pointer, count: int, stride: int) -> None:
    """A vector of each two lines becomes one of words, with the same stride. An odd last line is paired with zeros."""
    for line in range(0, count, 2):
        second = load(lines + (line + 1) * stride, LANES, 0.0) if line + 1 < count else splat(0.0)
        store_pairs(out + line * stride, load(lines + line * stride, LANES, 0.0), second)


@helper
def add_scores(
    scores: Pointer, packed: Pointer, queries: int, keys: Keys, count: int, add: bool, piece: Pointer, coming: Coming
) -> None:
    """`scores[key, query]`. With `add`, they go on from another field's."""
    pair, stride = per_word(piece), padded(queries)
    words, step = cdiv(keys.width, pair), cdiv(coming.latents.width * pair, COLUMNS)
    for start in range(0, keys.width, COLUMNS):
        depth, goes_on = cdiv(_copy_piece(piece, keys, count, start), pair), add or start > 0
        for first in range(0, queries, LANES):
            lines = packed + first * words + start // pair * LANES
            for key in range(0, count, _KEY_ROWS):
                c, a = scores + key * stride + first, piece + key * COLUMNS
                _score_tile((c, stride, a, 0, lines, depth, _KEY_ROWS, goes_on, _next_key(coming), step))


@helper
def _add_up(weights: Pointer, stride: int, partial: Pointer) -> Any:
    """In the order of `simd.exponentials`: 16 sums of every 16th key, which are then folded in halves."""
    for lane in range(LANES):
        total = splat(0.0)
        for key in range(lane, KEYS, LANES):
            total = total + load(weights + key * stride, LANES, 0.0)
        store(partial + lane * LANES, LANES, total)
    for half in (8, 4, 2, 1):
        for i in range(0, half * LANES, LANES):
            store(partial + i, LANES, load(partial + i, LANES, 0.0) + load(partial + half * LANES + i, LANES, 0.0))
    return load(partial, LANES, 0.0)


@helper
def soften(
    weights: Pointer, scores: Pointer, queries: Queries, start: int, count: int, scale: float, piece: Pointer
) -> None:
    """The scores of `count` keys from number `start` on become weights. Earlier sums shrink to a new highest score."""
    stride, partial = padded(queries.number), as_floats(piece) + _PIECE
    for first in range(0, queries.number, LANES):
        own, old_top = weights + first, load(queries.tops + first, LANES, 0.0)
        visible, top = load(queries.limits + first, LANES, 0.0) - start, old_top
        for key in range(count):
            score = choose_above(visible, key, load(scores + first + key * stride, LANES, 0.0), -np.inf)
            store(own + key * stride, LANES, score)
            top = maximum(score, top)
        for key in range(count):
            store(own + key * stride, LANES, exp((load(own + key * stride, LANES, 0.0) - top) * scale))
        for key in range(count, KEYS):
            store(own + key * stride, LANES, splat(0.0))
        shrink = choose_above(old_top, -np.inf, choose_above(top, old_top, exp((old_top - top) * scale), 1.0), 1.0)
        total = load(queries.totals + first, LANES, 0.0) * shrink + _add_up(own, stride, partial)
        store(queries.tops + first, LANES, top)
        store(queries.totals + first, LANES, total)
        store(partial, LANES, shrink)
        for lane in range(min(LANES, queries.number - first)):
            sums = queries.sums + (first + lane) * queries.sums_stride
            for i in range(0, queries.sums_stride if partial[lane] != 1 else 0, LANES):
                store(sums + i, LANES, load(sums + i, LANES, 0.0) * partial[lane])
        if per_word(piece) == 2:
            _pair_lines(like(piece, own + _KEY_SLOTS * stride), own, count, stride)


@helper
def _value_lines(piece: Pointer, keys: Keys, count: int, start: int) -> tuple[Pointer, int]:
    """A line of words for each key, or for each two, and how many columns they have."""
    columns = _copy_piece(piece, keys, count, start)
    if per_word(piece) == 1:
        return as_floats(piece), columns
    for i in range(0, COLUMNS if count % 2 else 0, LANES):
        store(piece + count * COLUMNS + i, LANES, splat(0.0))
    for key in range(0, count * COLUMNS, 2 * COLUMNS):
        for i in range(0, COLUMNS, 2 * LANES):
            zip_pairs(piece + _PIECE + key + 2 * i, piece + key + i, piece + key + COLUMNS + i)
    return as_floats(piece + _PIECE), columns


@helper
def add_values(
    queries: Queries, weights: Pointer, keys: Keys, first_key: int, place: int, piece: Pointer, coming: Coming
) -> None:
    """The block starts at key number `first_key`, and its first column goes to column `place` of the sums.

    A query that does not see a key does not touch it either: with a weight of zero, a NaN would still spread.
    """
    pair, stride = per_word(piece), padded(queries.number)
    words = like(piece, weights + (_KEY_SLOTS * stride if pair == 2 else 0))
    step, end = cdiv(coming.latents.width * pair, KEYS), 0
    while end < queries.number:
        first, count = end, min(KEYS, int(queries.limits[end]) - first_key)
        while end < queries.number and min(KEYS, int(queries.limits[end]) - first_key) == count:
            end += 1
        for start in range(0, keys.width if count > 0 else 0, COLUMNS):
            lines, columns = _value_lines(piece, keys, count, start)
            query, depth = first, cdiv(count, pair)
            while query < end:
                rows, a = tile_rows(end - query, TILE_ROWS), words + query * pair
                sums = queries.sums + query * queries.sums_stride + place + start
                for i in range(0, columns, PANEL):
                    c, b, key = sums + i, lines + i, _next_key(coming)
                    _value_tile((c, queries.sums_stride, a, stride * pair, b, depth, rows, True, key, step))
                query += rows


@helper
def begin(queries: Queries) -> None:
    for i in range(0, queries.number, LANES):
        store(queries.tops + i, LANES, splat(-np.inf))
        store(queries.totals + i, LANES, splat(0.0))
    for i in range(0, queries.number * queries.sums_stride, LANES):
        store(queries.sums + i, LANES, splat(0.0))


@helper
def finish(out: Pointer, width: int, queries: Queries, query: int, place: int) -> None:
    sums = queries.sums + query * queries.sums_stride + place
    for i in range(0, width, LANES):
        store(out + i, width - i, load(sums + i, LANES, 0.0) / queries.totals[query])
