"""These kernels score integer index keys, and select the best."""

from typing import NamedTuple

import numpy as np

from kvbaton.kernels.cpu.arguments import ArrayArg, at
from kvbaton.kernels.cpu.best import take_best
from kvbaton.kernels.cpu.gather import locate, transpose
from kvbaton.kernels.cpu.index import count_keys, position_of_key
from kvbaton.kernels.cpu.integer_attention.index_tile import PANEL_KEYS, IndexTile, index_tile
from kvbaton.kernels.cpu.integer_attention.quads import QUAD
from kvbaton.kernels.cpu.integer_attention.tiles import STEP_BYTES
from kvbaton.kernels.cpu.simd import LANES, Pointer, as_int32, as_int64, helper, load, prefetch, splat, store
from kvbaton.rounding import cdiv, round_up

ROWS = 32  # in a task of scoring

# The scratch has these parts, at these offsets in floats.
_OFFSETS = 0  # int64s: where each key of a panel has its codes, in words, and then where each has its scales
_SCALES = _OFFSETS + 4 * PANEL_KEYS
_EXCESSES = _SCALES + PANEL_KEYS
_UNROUNDED = _EXCESSES + PANEL_KEYS
_PANEL = _UNROUNDED + PANEL_KEYS


def scratch_floats(width: int) -> int:
    return _PANEL + round_up(width, STEP_BYTES) // 4 * PANEL_KEYS


class ScoreArgs(NamedTuple):
    scores: ArrayArg  # `scores[row, i]` is for position `first + i`, or else for candidate key i. A row is whole panels
    query: ArrayArg  # this and the next two come from `query_codes`
    factors: ArrayArg
    unrounded: ArrayArg
    heads: int
    keys: ArrayArg
    scales: ArrayArg
    positions: Pointer
    sequences: Pointer
    tables: ArrayArg
    first: int
    k: int
    shares: int  # into which the keys are cut
    candidates: ArrayArg  # the blocks of `Candidates`, or absent
    block_size: int


@helper
def _count_keys(arguments: Pointer, row: int) -> int:
    args: ScoreArgs = arguments[0]
    return count_keys(args.positions[row], args.first, args.candidates, args.block_size)


@helper
def _list_panel(offsets: Pointer, arguments: Pointer, row: int, start: int) -> None:
    """Lists the row's keys from number `start` on. Its last key fills the panel, so that no other slot is read."""
    args: ScoreArgs = arguments[0]
    table = at(args.tables, args.sequences[row])
    last = _count_keys(arguments, row) - 1
    for i in range(PANEL_KEYS):
        position = position_of_key(min(start + i, last), args.first, args.candidates, args.block_size, row)
        page, slot = locate(table, position, args.keys.groups)
        offsets[i] = (page * args.keys.stride + slot * args.keys.group_stride) >> 2
        offsets[PANEL_KEYS + i] = page * args.scales.stride + slot * args.scales.group_stride


@helper
def _gather_panel(arguments: Pointer, scratch: Pointer) -> None:
    args: ScoreArgs = arguments[0]
    offsets = as_int64(scratch + _OFFSETS)
    for column in range(args.scales.width):
        for i in range(PANEL_KEYS):
            scratch[_SCALES + column * PANEL_KEYS + i] = args.scales.data[offsets[PANEL_KEYS + i] + column]
    words = round_up(args.keys.width, STEP_BYTES) // 4
    transpose(scratch + _PANEL, PANEL_KEYS, as_int32(args.keys.data), offsets, words)


@helper
def _prefetch_keys(arguments: Pointer, offsets: Pointer, start: int, stop: int) -> None:
    args: ScoreArgs = arguments[0]
    for i in range(start, min(stop, PANEL_KEYS)):
        prefetch(args.keys.data + 4 * offsets[i], args.keys.width)
        prefetch(args.scales.data + offsets[PANEL_KEYS + i], 1)


@helper
def _score_panel(out: Pointer, arguments: Pointer, row: int, scratch: Pointer, prefetches: bool) -> None:
    """A key's scale is not negative, so it can wait until after the ReLU and the sum.

    With `prefetches`, each quad of heads fetches its share of the keys that are listed.
    """
    args: ScoreArgs = arguments[0]
    quads = args.query.groups
    share = cdiv(PANEL_KEYS, quads) if prefetches else 0
    for i in range(0, PANEL_KEYS, LANES):
        store(out + i, LANES, splat(0.0))
    for quad in range(quads):
        if prefetches:
            _prefetch_keys(arguments, as_int64(scratch + _OFFSETS), quad * share, (quad + 1) * share)
        tile = IndexTile(
            totals=out,
            heads=min(QUAD, args.heads - quad * QUAD),
            query=at(args.query, row, quad),
            factors=at(args.factors, row, quad),
            unrounded_query=at(args.unrounded, row, quad),
            panel=scratch + _PANEL,
            steps=args.query.width // (QUAD * STEP_BYTES),
            excesses=scratch + _EXCESSES,
            unrounded_keys=scratch + _UNROUNDED,
            has_unrounded=args.unrounded.rows > 0,
        )
        index_tile(tile)
    for i in range(0, PANEL_KEYS, LANES):
        store(out + i, LANES, load(out + i, LANES, 0.0) * load(scratch + _SCALES + i, LANES, 0.0))


@helper
def _score_span(arguments: Pointer, rows: range, share: int, scratch: Pointer) -> None:
    """Scores one share of the keys for rows of one sequence. A row that sees at most `k` keys needs no scores."""
    args: ScoreArgs = arguments[0]
    last_row = rows.stop - 1
    num_keys = _count_keys(arguments, last_row)
    panels = cdiv(num_keys, PANEL_KEYS) if num_keys > args.k else 0
    first_key = share * panels // args.shares * PANEL_KEYS
    end_key = (share + 1) * panels // args.shares * PANEL_KEYS
    offsets = as_int64(scratch + _OFFSETS)
    if first_key < end_key:
        _list_panel(offsets, arguments, last_row, first_key)
        _prefetch_keys(arguments, offsets, np.int64(0), np.int64(PANEL_KEYS))
    for key in range(first_key, end_key, PANEL_KEYS):
        _gather_panel(arguments, scratch)
        _list_panel(offsets, arguments, last_row, key + PANEL_KEYS)
        for row in range(last_row, rows.start - 1, -1):
            if _count_keys(arguments, row) > max(args.k, key):
                _score_panel(at(args.scores, row) + key, arguments, row, scratch, row == last_row)


def index_scores(arguments: Pointer, task: int, scratch: Pointer) -> None:
    """A task scores one share of the keys for ROWS rows."""
    args: ScoreArgs = arguments[0]
    row_block, share = divmod(task, args.shares)
    start = row_block * ROWS
    end = min(start + ROWS, args.query.rows)
    while start < end:
        stop = start + 1
        while stop < end and args.sequences[stop] == args.sequences[start] and not args.candidates.rows:
            stop += 1
        _score_span(arguments, range(start, stop), share, scratch)
        start = stop


class TopKArgs(NamedTuple):
    selected: ArrayArg
    scores: ArrayArg
    positions: Pointer
    first: int


def top_k(arguments: Pointer, row: int, scratch: Pointer) -> None:
    args: TopKArgs = arguments[0]
    count = args.positions[row] + 1 - args.first
    take_best(at(args.selected, row), args.selected.width, at(args.scores, row), count, args.first)
