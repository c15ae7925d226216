"""Absorbed MLA over the paged cache, dense or sparse."""

from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from kvbaton.kernels.cpu import blocks
from kvbaton.kernels.cpu.blocks import KEYS, WORKSPACE, Coming, Keys, Queries, packed_floats
from kvbaton.kernels.cpu.compiler import Array, at
from kvbaton.kernels.cpu.gather import locate
from kvbaton.kernels.cpu.simd import LANES, Pointer, as_int64, helper, like
from kvbaton.kernels.ops import FP8_BLOCK
from kvbaton.rounding import cdiv, round_up

# With fewer queries than would keep the threads busy, one launch shares out the keys and a second the values' columns.
WHOLE, ONLY_SCORES, ONLY_VALUES = range(3)
_OFFSETS = 3 * KEYS  # a block's latents, their scales, and its RoPE keys


class _Places(NamedTuple):
    """Where the rows' keys are."""

    latents: Array
    scales: Array
    ropes: Array
    positions: Pointer
    sequences: Pointer
    tables: Array
    selected: Array
    first: int


@helper
def _num_keys(places: _Places, row: int) -> int:
    visible = places.positions[row] + 1 - places.first
    return min(visible, places.selected.width) if places.selected.rows else visible


@helper
def _locate_block(offsets: Pointer, places: _Places, row: int, start: int) -> int:
    """Returns how many keys the row has from `start` on, up to a block."""
    latents, scales, ropes = places.latents, places.scales, places.ropes
    count, table = min(KEYS, _num_keys(places, row) - start), at(places.tables, places.sequences[row])
    for i in range(count):
        position = at(places.selected, row)[start + i] if places.selected.rows else places.first + start + i
        page, slot = locate(table, position, latents.groups)
        offsets[i] = page * latents.stride + slot * latents.group_stride
        offsets[KEYS + i] = page * scales.stride + slot * scales.group_stride
        offsets[2 * KEYS + i] = page * ropes.stride + slot * ropes.group_stride
    return count


@helper
def _keys_at(offsets: Pointer, places: _Places, columns: tuple[int, int], rope_width: int) -> tuple[Keys, Keys]:
    """`columns` are those of the latents that are wanted: the first, which starts an FP8 block, and the end."""
    (first, end), scale_offsets = columns, offsets + KEYS
    scales = places.scales.data + first // FP8_BLOCK
    latents = Keys(places.latents.data + first, offsets, scales, scale_offsets, end - first)
    return latents, Keys(places.ropes.data, offsets + 2 * KEYS, scales, scale_offsets, rope_width)


@helper
def _find_runs(starts: Pointer, places: _Places, top: int, end: int) -> int:
    """A run is rows that share their keys: those of one sequence, unless each has selected its own."""
    runs = 0
    for row in range(top, end):
        if row == top or places.selected.rows or places.sequences[row] != places.sequences[row - 1]:
            starts[runs] = row
            runs += 1
    starts[runs] = end
    return runs


@register_jitable
def _row_floats(heads: int, rope: int, latent: int) -> int:
    return blocks.queries_floats(heads, latent) + packed_floats(heads, rope) + packed_floats(heads, latent)


@register_jitable
def _integer_floats(rows: int) -> int:
    """Room for a counter, two blocks' offsets, and the starts of the runs."""
    return round_up(2 * (1 + 2 * _OFFSETS + rows + 1), LANES)


def scratch_floats(rows: int, heads: int, rope: int, latent: int) -> int:
    states = rows * _row_floats(heads, rope, latent)
    return WORKSPACE + _integer_floats(rows) + blocks.scores_floats(rows * heads) + states


class _Runs(NamedTuple):
    starts: Pointer  # each one's first row, and then the end of the last
    states: Pointer
    row_floats: int
    heads: int
    rope_width: int
    width: int  # of the values that this task sums


@helper
def _run_at(runs: _Runs, run: int) -> tuple[Queries, Pointer, Pointer]:
    """Its queries, and their packed RoPE and latent parts."""
    memory = runs.states + (runs.starts[run] - runs.starts[0]) * runs.row_floats
    number = (runs.starts[run + 1] - runs.starts[run]) * runs.heads
    packed = memory + blocks.queries_floats(number, runs.width)
    return blocks.queries_at(memory, number, runs.width), packed, packed + packed_floats(number, runs.rope_width)


@helper
def _share(count: int, part: int, parts: int) -> tuple[int, int]:
    return part * count // parts, (part + 1) * count // parts


def attend(args: Pointer, task: int, scratch: Pointer) -> None:
    """A task is `group` rows, `span` of their heads, and one of `parts` of the phase's work.

    The runs take a block each in turn, so they cross the context together and find its keys still in the cache.
    Each block is fetched while the one before is in use.
    """
    out, q_latent, q_rope, all_scores, operand = args[0][:5]
    places = _Places(*args[0][5:13])
    group, span, phase, parts, scale = args[0][13:]
    unit, part = divmod(task, parts)
    row_block, head_block = divmod(unit, cdiv(out.groups, span))
    top, head = row_block * group, head_block * span
    end, heads = min(top + group, out.rows), min(span, out.groups - head)

    piece, asked = like(operand, scratch), as_int64(scratch + WORKSPACE)
    offsets, later, starts = asked + 1, asked + 1 + _OFFSETS, asked + 1 + 2 * _OFFSETS
    weights = scratch + WORKSPACE + _integer_floats(group)
    num_runs, num_blocks, num_strips = _find_runs(starts, places, top, end), 0, cdiv(out.width, FP8_BLOCK)
    for row in range(top, end):
        num_blocks = max(num_blocks, cdiv(_num_keys(places, row), KEYS))
    first_block, end_block = _share(num_blocks, part, parts) if phase == ONLY_SCORES else (0, num_blocks)
    first_strip, end_strip = _share(num_strips, part, parts) if phase == ONLY_VALUES else (0, num_strips)
    first_column, end_column = first_strip * FP8_BLOCK, min(end_strip * FP8_BLOCK, out.width)
    states, row_floats = weights + blocks.scores_floats(group * heads), _row_floats(heads, q_rope.width, out.width)
    runs = _Runs(starts, states, row_floats, heads, q_rope.width, end_column - first_column)

    columns = (first_column, end_column)
    rope_width, scored_width = (0, 0) if phase == ONLY_VALUES else (q_rope.width, q_rope.width + q_latent.width)
    per_tile = cdiv(KEYS, blocks.count_tiles(heads, scored_width, 0 if phase == ONLY_SCORES else runs.width))
    ahead = _locate_block(later, places, starts[1] - 1, first_block * KEYS)  # a run's last row has the most keys
    next_latents, next_ropes = _keys_at(later, places, columns, rope_width)
    blocks.ask_for(next_ropes, 0, ahead)
    blocks.ask_for(next_latents, 0, ahead)
    for run in range(num_runs):
        queries, packed_rope, packed_latent = _run_at(runs, run)
        row, rows = starts[run], starts[run + 1] - starts[run]
        for query in range(round_up(queries.number, LANES)):
            queries.limits[query] = _num_keys(places, row + min(query // heads, rows - 1))
        blocks.begin(queries)
        if phase != ONLY_VALUES:
            blocks.pack_queries(packed_rope, q_rope, (row, head, rows, heads), piece)
            blocks.pack_queries(packed_latent, q_latent, (row, head, rows, heads), piece)

    for turn in range(num_runs * first_block, num_runs * end_block):
        offsets, later, count, (block, run) = later, offsets, ahead, divmod(turn, num_runs)
        next_block, next_run = divmod(turn + 1, num_runs)
        ahead = _locate_block(later, places, starts[next_run + 1] - 1, next_block * KEYS)
        if count <= 0:
            continue
        queries, packed_rope, packed_latent = _run_at(runs, run)
        next_latents, next_ropes = _keys_at(later, places, columns, rope_width)
        asked[0], coming = 0, Coming(next_latents, next_ropes, ahead, per_tile, asked)
        scores = weights if phase == WHOLE else at(all_scores, unit, block)
        if phase != ONLY_VALUES:
            latents, ropes = _keys_at(offsets, places, (first_column, q_latent.width), rope_width)
            blocks.add_scores(scores, packed_rope, queries.number, ropes, count, False, piece, coming)
            blocks.add_scores(scores, packed_latent, queries.number, latents, count, True, piece, coming)
        if phase != ONLY_SCORES:
            blocks.soften(weights, scores, queries, block * KEYS, count, scale, piece)
            values = _keys_at(offsets, places, columns, rope_width)[0]
            blocks.add_values(queries, weights, values, block * KEYS, np.int64(0), piece, coming)

    for run in range(num_runs if phase != ONLY_SCORES else 0):
        queries = _run_at(runs, run)[0]
        for query in range(queries.number):
            own = at(out, starts[run] + query // heads, head + query % heads)
            blocks.finish(own + first_column, runs.width, queries, query, np.int64(0))
