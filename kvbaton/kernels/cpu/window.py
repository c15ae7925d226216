"""Attention over a sliding window and compressed entries.

A block's keys may come from the ring, from this step or from the entries. Only their addresses differ, so the
arithmetic cannot depend on where they were.
"""

from typing import Any

import numpy as np

from kvbaton.kernels.cpu import blocks
from kvbaton.kernels.cpu.blocks import KEYS, WORKSPACE, Coming, Keys, packed_floats
from kvbaton.kernels.cpu.compiler import Array, at
from kvbaton.kernels.cpu.gather import locate
from kvbaton.kernels.cpu.panels import PANEL
from kvbaton.kernels.cpu.simd import LANES, Pointer, as_int64, distance, helper, like
from kvbaton.rounding import cdiv, round_up

KeyFields = tuple[Array, Array, Array]  # latents, their FP8 scales, RoPE parts
_INTEGERS = 2 * 3 * KEYS + LANES  # floats that hold a block's offsets, and a counter


def scratch_floats(heads: int, width: int) -> int:
    """A key's two parts are each rounded up."""
    state = blocks.queries_floats(heads, width + PANEL) + packed_floats(heads, width + 2)
    return WORKSPACE + _INTEGERS + blocks.scores_floats(heads) + state


@helper
def _point_at(offsets: Pointer, origin: KeyFields, fields: KeyFields, page: int, slot: int) -> None:
    offsets[0] = distance(origin[0].data, at(fields[0], page, slot))
    offsets[KEYS] = distance(origin[1].data, at(fields[1], page, slot))
    offsets[2 * KEYS] = distance(origin[2].data, at(fields[2], page, slot))


@helper
def _columns(query: Array, start: int, width: int) -> Array:
    return Array(query.data + start, query.rows, query.groups, width, query.stride, query.group_stride)


def attend_window(args: Pointer, task: int, scratch: Pointer) -> None:
    """A task is `span` heads of one row. `last` has no rows if there are no entries, and `selected` if all count."""
    ring, fresh, entries = args[0][:3], args[0][3:6], args[0][6:9]
    out, query, sinks, positions, sequences, tables, starts, last, selected, operand = args[0][9:19]
    size, first, page_size, span, scale = args[0][19:]
    row, part = divmod(task, cdiv(out.groups, span))
    head, table, position = part * span, at(tables, sequences[row]), positions[row]
    heads = min(span, out.groups - head)
    zero: Any = np.int64(0)  # a literal would make Numba compile each helper once more

    piece, offsets, weights = like(operand, scratch), as_int64(scratch + WORKSPACE), scratch + WORKSPACE + _INTEGERS
    latents = Keys(ring[0].data, offsets, ring[1].data, offsets + KEYS, ring[0].width)
    ropes = Keys(ring[2].data, offsets + 2 * KEYS, ring[1].data, offsets + KEYS, ring[2].width)
    nothing = Coming(latents, ropes, zero, zero, offsets + 3 * KEYS)
    nothing.asked[0] = 0
    state, rope_place = weights + blocks.scores_floats(heads), round_up(latents.width, PANEL)
    queries = blocks.queries_at(state, heads, rope_place + ropes.width)
    packed_latent = state + blocks.queries_floats(heads, rope_place + ropes.width)
    packed_rope = packed_latent + packed_floats(heads, latents.width)
    blocks.pack_queries(packed_latent, _columns(query, zero, latents.width), (row, head, zero + 1, heads), piece)
    blocks.pack_queries(packed_rope, _columns(query, latents.width, ropes.width), (row, head, zero + 1, heads), piece)

    oldest = max(first, position + 1 - size)
    in_window = position + 1 - oldest
    num_entries = last.data[row] + 1 if last.rows else 0
    num_keys = in_window + (min(num_entries, selected.width) if selected.rows else num_entries)
    blocks.begin(queries)
    for i in range(round_up(heads, LANES)):  # as if the sink were a first key, with a value of zero
        queries.limits[i], queries.tops[i], queries.totals[i] = num_keys, sinks[head + min(i, heads - 1)] / scale, 1
    for block in range(0, num_keys, KEYS):
        count = min(KEYS, num_keys - block)
        for i in range(count):
            index = block + i
            if index >= in_window:
                entry = at(selected, row)[index - in_window] if selected.rows else index - in_window
                _point_at(offsets + i, ring, entries, *locate(table, entry, entries[0].groups))
            elif oldest + index >= starts[row]:
                _point_at(offsets + i, ring, fresh, row + 1 - in_window + index, zero)
            else:
                page, slot = locate(table, oldest + index, page_size)
                _point_at(offsets + i, ring, ring, page, slot % ring[0].groups)
        blocks.add_scores(weights, packed_latent, heads, latents, count, False, piece, nothing)
        blocks.add_scores(weights, packed_rope, heads, ropes, count, True, piece, nothing)
        blocks.soften(weights, weights, queries, block, count, scale, piece)
        blocks.add_values(queries, weights, latents, block, zero, piece, nothing)
        blocks.add_values(queries, weights, ropes, block, rope_place, piece, nothing)

    for i in range(heads):
        blocks.finish(at(out, row, head + i), latents.width, queries, i, zero)
        blocks.finish(at(out, row, head + i) + latents.width, ropes.width, queries, i, rope_place)
