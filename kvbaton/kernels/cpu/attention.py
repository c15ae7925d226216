"""This kernel computes absorbed MLA over the paged cache, dense or sparse."""

from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from kvbaton.kernels.cpu import blocks
from kvbaton.kernels.cpu.arguments import Array, ArrayArg, at
from kvbaton.kernels.cpu.blocks import KEYS, WORKSPACE, KeyBlock, NextBlock, QueryStates, packed_floats
from kvbaton.kernels.cpu.gather import locate
from kvbaton.kernels.cpu.simd import LANES, Pointer, as_int64, helper, like
from kvbaton.kernels.operands import FP8_BLOCK
from kvbaton.rounding import cdiv, round_up

# These are the phases. If the queries are too few to keep the threads busy, one launch shares out the
# keys to score, and a second launch shares out the values' columns.
WHOLE, ONLY_SCORES, ONLY_VALUES = range(3)
_OFFSETS = 3 * KEYS  # a block's latents, their scales, and its RoPE keys


class _KeyPlaces(NamedTuple):
    """Says where the rows' keys are."""

    latents: Array
    scales: Array
    ropes: Array
    positions: Pointer
    sequences: Pointer
    tables: Array
    selected: Array
    first: int


@helper
def _num_keys(places: _KeyPlaces, row: int) -> int:
    visible = places.positions[row] + 1 - places.first
    return min(visible, places.selected.width) if places.selected.rows else visible


@helper
def _locate_block(offsets: Pointer, places: _KeyPlaces, row: int, start: int) -> int:
    """Writes the offsets of the row's next block of keys, from `start` on. Returns their number."""
    latents = places.latents
    scales = places.scales
    ropes = places.ropes
    count = min(KEYS, _num_keys(places, row) - start)
    table = at(places.tables, places.sequences[row])
    for i in range(count):
        position = at(places.selected, row)[start + i] if places.selected.rows else places.first + start + i
        page, slot = locate(table, position, latents.groups)
        offsets[i] = page * latents.stride + slot * latents.group_stride
        offsets[KEYS + i] = page * scales.stride + slot * scales.group_stride
        offsets[2 * KEYS + i] = page * ropes.stride + slot * ropes.group_stride
    return count


@helper
def _keys_at(
    offsets: Pointer, places: _KeyPlaces, columns: tuple[int, int], rope_width: int
) -> tuple[KeyBlock, KeyBlock]:
    """Returns a block's latents and its RoPE keys.

    `columns` is the range of the latents' columns that is wanted, and begins at an FP8 block.
    """
    first, end = columns
    scale_offsets = offsets + KEYS
    scales = places.scales.data + first // FP8_BLOCK
    latents = KeyBlock(places.latents.data + first, offsets, scales, scale_offsets, end - first)
    return latents, KeyBlock(places.ropes.data, offsets + 2 * KEYS, scales, scale_offsets, rope_width)


@helper
def _find_runs(starts: Pointer, places: _KeyPlaces, first_row: int, end_row: int) -> int:
    """Writes each run's first row, and returns the number of runs.

    A *run* is rows that share their keys: those of one sequence, unless each has selected its own.
    """
    runs = 0
    for row in range(first_row, end_row):
        if row == first_row or places.selected.rows or places.sequences[row] != places.sequences[row - 1]:
            starts[runs] = row
            runs += 1
    starts[runs] = end_row
    return runs


@register_jitable
def _row_floats(heads: int, rope: int, latent: int) -> int:
    return blocks.queries_floats(heads, latent) + packed_floats(heads, rope) + packed_floats(heads, latent)


@register_jitable
def _integer_floats(rows: int) -> int:
    """Counts the floats that a counter, two blocks' offsets and the runs' starts take."""
    return round_up(2 * (1 + 2 * _OFFSETS + rows + 1), LANES)


def scratch_floats(rows: int, heads: int, rope: int, latent: int) -> int:
    states = rows * _row_floats(heads, rope, latent)
    return WORKSPACE + _integer_floats(rows) + blocks.scores_floats(rows * heads) + states


class _Runs(NamedTuple):
    starts: Pointer  # each run's first row, and then the end of the last run
    states: Pointer
    row_floats: int
    heads: int
    rope_width: int
    width: int  # of the values that this task sums


@helper
def _run_at(runs: _Runs, run: int) -> tuple[QueryStates, Pointer, Pointer]:
    """Returns a run's query states, its packed RoPE queries, and its packed latent queries."""
    memory = runs.states + (runs.starts[run] - runs.starts[0]) * runs.row_floats
    number = (runs.starts[run + 1] - runs.starts[run]) * runs.heads
    packed = memory + blocks.queries_floats(number, runs.width)
    return blocks.queries_at(memory, number, runs.width), packed, packed + packed_floats(number, runs.rope_width)


@helper
def _share(count: int, part: int, parts: int) -> tuple[int, int]:
    return part * count // parts, (part + 1) * count // parts


class AttendArgs(NamedTuple):
    out: ArrayArg
    q_latent: ArrayArg
    q_rope: ArrayArg
    scores: ArrayArg  # carries the scores from ONLY_SCORES to ONLY_VALUES
    operand: Pointer  # is never read: its type is the one to multiply in
    latents: ArrayArg
    scales: ArrayArg
    ropes: ArrayArg
    positions: Pointer
    sequences: Pointer
    tables: ArrayArg
    selected: ArrayArg
    first: int
    rows_per_task: int
    heads_per_task: int
    phase: int
    parts: int  # how many tasks share the phase's work on the same queries
    scale: float


@helper
def _places_of(args: AttendArgs) -> _KeyPlaces:
    return _KeyPlaces(
        latents=args.latents,
        scales=args.scales,
        ropes=args.ropes,
        positions=args.positions,
        sequences=args.sequences,
        tables=args.tables,
        selected=args.selected,
        first=args.first,
    )


def attend(arguments: Pointer, task: int, scratch: Pointer) -> None:
    """A task is some rows, some of their heads, and one part of the phase's work.

    The runs take a block each in turn, so they cross the context together and find its keys still in
    the cache. Each block is prefetched while the one before is in use.
    """
    args: AttendArgs = arguments[0]
    out = args.out
    phase = args.phase
    places = _places_of(args)

    # Find this task's queries.
    unit, part = divmod(task, args.parts)
    row_block, head_block = divmod(unit, cdiv(out.groups, args.heads_per_task))
    first_row = row_block * args.rows_per_task
    end_row = min(first_row + args.rows_per_task, out.rows)
    head = head_block * args.heads_per_task
    heads = min(args.heads_per_task, out.groups - head)

    # Divide the scratch.
    piece = like(args.operand, scratch)
    num_prefetched = as_int64(scratch + WORKSPACE)
    offsets = num_prefetched + 1
    next_offsets = offsets + _OFFSETS
    starts = next_offsets + _OFFSETS
    weights = scratch + WORKSPACE + _integer_floats(args.rows_per_task)
    states = weights + blocks.scores_floats(args.rows_per_task * heads)

    # Find its share of the blocks of keys, and of the values' columns.
    num_runs = _find_runs(starts, places, first_row, end_row)
    num_blocks = 0
    for row in range(first_row, end_row):
        num_blocks = max(num_blocks, cdiv(_num_keys(places, row), KEYS))
    num_strips = cdiv(out.width, FP8_BLOCK)
    first_block, end_block = _share(num_blocks, part, args.parts) if phase == ONLY_SCORES else (0, num_blocks)
    first_strip, end_strip = _share(num_strips, part, args.parts) if phase == ONLY_VALUES else (0, num_strips)
    first_column = first_strip * FP8_BLOCK
    end_column = min(end_strip * FP8_BLOCK, out.width)
    columns = (first_column, end_column)
    runs = _Runs(
        starts=starts,
        states=states,
        row_floats=_row_floats(heads, args.q_rope.width, out.width),
        heads=heads,
        rope_width=args.q_rope.width,
        width=end_column - first_column,
    )

    # Prefetch the first block, and meanwhile set up the queries. A run's last row has the most keys.
    rope_width = 0 if phase == ONLY_VALUES else args.q_rope.width
    scored_width = 0 if phase == ONLY_VALUES else args.q_rope.width + args.q_latent.width
    value_width = 0 if phase == ONLY_SCORES else runs.width
    per_tile = cdiv(KEYS, blocks.count_tiles(heads, scored_width, value_width))
    next_count = _locate_block(next_offsets, places, starts[1] - 1, first_block * KEYS)
    next_latents, next_ropes = _keys_at(next_offsets, places, columns, rope_width)
    blocks.prefetch_keys(next_ropes, 0, next_count)
    blocks.prefetch_keys(next_latents, 0, next_count)
    for run in range(num_runs):
        queries, packed_rope, packed_latent = _run_at(runs, run)
        row = starts[run]
        rows = starts[run + 1] - starts[run]
        for query in range(round_up(queries.number, LANES)):
            queries.limits[query] = _num_keys(places, row + min(query // heads, rows - 1))
        blocks.begin(queries)
        if phase != ONLY_VALUES:
            blocks.pack_queries(packed_rope, args.q_rope, row, rows, head, heads, piece)
            blocks.pack_queries(packed_latent, args.q_latent, row, rows, head, heads, piece)

    for turn in range(num_runs * first_block, num_runs * end_block):
        offsets, next_offsets = next_offsets, offsets
        count = next_count
        block, run = divmod(turn, num_runs)
        next_block, next_run = divmod(turn + 1, num_runs)
        next_count = _locate_block(next_offsets, places, starts[next_run + 1] - 1, next_block * KEYS)
        if count <= 0:
            continue
        queries, packed_rope, packed_latent = _run_at(runs, run)
        next_latents, next_ropes = _keys_at(next_offsets, places, columns, rope_width)
        num_prefetched[0] = 0
        ahead = NextBlock(next_latents, next_ropes, next_count, per_tile, num_prefetched)
        scores = weights if phase == WHOLE else at(args.scores, unit, block)
        if phase != ONLY_VALUES:
            latents, ropes = _keys_at(offsets, places, (first_column, args.q_latent.width), rope_width)
            blocks.add_scores(scores, packed_rope, queries.number, ropes, count, False, piece, ahead)
            blocks.add_scores(scores, packed_latent, queries.number, latents, count, rope_width > 0, piece, ahead)
        if phase != ONLY_SCORES:
            blocks.update_softmax(weights, scores, queries, block * KEYS, count, args.scale, piece)
            values = _keys_at(offsets, places, columns, rope_width)[0]
            blocks.add_values(queries, weights, values, block * KEYS, np.int64(0), piece, ahead)

    if phase == ONLY_SCORES:
        return
    for run in range(num_runs):
        queries = _run_at(runs, run)[0]
        for query in range(queries.number):
            own = at(out, starts[run] + query // heads, head + query % heads)
            blocks.finish(own + first_column, runs.width, queries, query, np.int64(0))
