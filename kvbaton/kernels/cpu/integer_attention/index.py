"""These kernels score integer index keys, and select the best."""

from typing import NamedTuple

import numpy as np

from kvbaton.kernels.cpu.arguments import ArrayArg, at
from kvbaton.kernels.cpu.choose import cutoff_for
from kvbaton.kernels.cpu.gather import locate
from kvbaton.kernels.cpu.index import count_ties, take_from
from kvbaton.kernels.cpu.integer_attention.keys import (
    AHEAD,
    DOTS,
    LIST_SIZE,
    SCORES,
    HeadQuads,
    dot_products,
    fill_list,
    list_key,
    read_scales,
)
from kvbaton.kernels.cpu.integer_attention.quads import QUAD, load_quad, store_quad, sum_over_heads
from kvbaton.kernels.cpu.integer_attention.tiles import SCORE_QUADS
from kvbaton.kernels.cpu.simd import LANES, Pointer, as_int32, as_int64, fma, helper, load, maximum, splat, store
from kvbaton.kernels.cpu.tiles import tile_rows
from kvbaton.kernels.integer_cache import BLOCK_KEYS
from kvbaton.rounding import cdiv

ROWS = 32  # in a task of scoring

# The scratch has these parts, at these offsets in floats.
_LIST = 0
_SCALES = _LIST + 2 * LIST_SIZE
_EXCESSES = _SCALES + BLOCK_KEYS
_UNROUNDED = _EXCESSES + BLOCK_KEYS
_DOTS = _UNROUNDED + BLOCK_KEYS
_TOTALS = _DOTS + DOTS
SCRATCH = _TOTALS + SCORES


class ScoreArgs(NamedTuple):
    scores: ArrayArg  # `scores[row, i]` is for position `first + i`. A row is whole blocks
    query: ArrayArg  # this and the next two come from `query_codes`
    factors: ArrayArg
    unrounded: ArrayArg
    keys: ArrayArg
    scales: ArrayArg
    positions: Pointer
    sequences: Pointer
    tables: ArrayArg
    first: int
    k: int


@helper
def _list_block(keys: Pointer, arguments: Pointer, row: int, start: int) -> int:
    """Lists the row's block of keys from number `start` on, and returns how many it has."""
    args: ScoreArgs = arguments[0]
    table = at(args.tables, args.sequences[row])
    remaining = args.positions[row] + 1 - args.first - start
    count = min(remaining, BLOCK_KEYS)
    listed = min(remaining, BLOCK_KEYS + AHEAD)
    for i in range(listed):
        page, slot = locate(table, args.first + start + i, args.keys.groups)
        list_key(keys, i, args.keys, args.scales, page, slot)
    fill_list(keys, listed, count)
    return count


@helper
def _score_block(out: Pointer, arguments: Pointer, row: int, key_quads: int, scratch: Pointer) -> None:
    """A key's scale is not negative, so it can wait until after the ReLU and the sum."""
    args: ScoreArgs = arguments[0]
    keys = as_int64(scratch + _LIST)
    dots = as_int32(scratch + _DOTS)
    done = 0
    while done < args.query.groups:
        quads = tile_rows(args.query.groups - done, SCORE_QUADS)
        is_last = done + quads == args.query.groups
        dot_products(dots, args.query, HeadQuads(row, done, quads), keys, key_quads, keys, np.int64(0))
        for key_quad in range(key_quads):
            totals = scratch + _TOTALS + key_quad * LANES
            total = load(totals, LANES, 0.0) if done else splat(0.0)
            excess = load_quad(scratch + _EXCESSES + key_quad * QUAD)
            for quad in range(quads):
                dot = load(dots + quad * SCORES + key_quad * LANES, LANES, 0.0) - excess
                if args.unrounded.rows:
                    of_heads = load(at(args.unrounded, row, done + quad), LANES, 0.0)
                    dot = fma(of_heads, load_quad(scratch + _UNROUNDED + key_quad * QUAD), dot)
                total = fma(maximum(dot, 0.0), load(at(args.factors, row, done + quad), LANES, 0.0), total)
            if is_last:
                scales = load_quad(scratch + _SCALES + key_quad * QUAD)
                store_quad(out + key_quad * QUAD, sum_over_heads(total) * scales)
            else:
                store(totals, LANES, total)
        done += quads


def index_scores(arguments: Pointer, task: int, scratch: Pointer) -> None:
    """A task scores one block of keys for ROWS rows. A row that sees at most `k` keys needs no scores."""
    args: ScoreArgs = arguments[0]
    keys = as_int64(scratch + _LIST)
    row_block, key_block = divmod(task, args.scores.width // BLOCK_KEYS)
    first_key = key_block * BLOCK_KEYS
    start = row_block * ROWS
    end = min(start + ROWS, args.query.rows)
    while start < end:
        stop = start + 1  # rows start..stop belong to one sequence, and share the list of its last row
        while stop < end and args.sequences[stop] == args.sequences[start]:
            stop += 1
        if args.positions[stop - 1] + 1 - args.first > max(args.k, first_key):
            count = _list_block(keys, arguments, stop - 1, first_key)
            read_scales(scratch + _SCALES, keys, cdiv(count, QUAD), args.scales.width)
            for row in range(start, stop):
                visible = args.positions[row] + 1 - args.first
                if visible > max(args.k, first_key):
                    key_quads = cdiv(min(count, visible - first_key), QUAD)
                    _score_block(at(args.scores, row) + first_key, arguments, row, key_quads, scratch)
        start = stop


class TopKArgs(NamedTuple):
    selected: ArrayArg
    scores: ArrayArg
    positions: Pointer
    first: int


def top_k(arguments: Pointer, row: int, scratch: Pointer) -> None:
    args: TopKArgs = arguments[0]
    out = at(args.selected, row)
    scores = at(args.scores, row)
    k = args.selected.width
    count = args.positions[row] + 1 - args.first
    for i in range(k):  # the answer for a short row, and a safe one should the scores be NaN
        out[i] = args.first + i
    if count > k:
        cutoff = cutoff_for(scores, scores, False, count, float(k))
        take_from(out, k, scores, count, cutoff, count_ties(scores, count, k, cutoff), args.first)
