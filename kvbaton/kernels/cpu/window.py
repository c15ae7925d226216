"""This kernel attends to a sliding window and to compressed entries.

A block's keys may come from the ring, from this step or from the entries. Only their addresses
differ, so the arithmetic cannot depend on where they were.
"""

from typing import Any, NamedTuple

import numpy as np

from kvbaton.kernels.cpu import blocks
from kvbaton.kernels.cpu.arguments import Array, ArrayArg, at
from kvbaton.kernels.cpu.blocks import KEYS, WORKSPACE, KeyBlock, NextBlock, packed_floats
from kvbaton.kernels.cpu.gather import locate
from kvbaton.kernels.cpu.panels import PANEL
from kvbaton.kernels.cpu.simd import LANES, Pointer, as_int64, distance, helper, like
from kvbaton.rounding import cdiv, round_up

_INTEGERS = 2 * 3 * KEYS + LANES  # the floats that a block's offsets and a counter take


class WindowArgs(NamedTuple):
    out: ArrayArg
    query: ArrayArg
    sinks: Pointer
    ring_latents: ArrayArg
    ring_scales: ArrayArg
    ring_ropes: ArrayArg
    fresh_latents: ArrayArg
    fresh_scales: ArrayArg
    fresh_ropes: ArrayArg
    entry_latents: ArrayArg
    entry_scales: ArrayArg
    entry_ropes: ArrayArg
    positions: Pointer
    sequences: Pointer
    tables: ArrayArg
    starts: Pointer
    last_entries: ArrayArg  # one row, or absent if there are no entries
    selected: ArrayArg  # absent if every entry is seen
    operand: Pointer  # is never read: its type is the one to multiply in
    window_size: int
    first: int
    page_size: int
    heads_per_task: int
    scale: float


class _KeyFields(NamedTuple):
    latents: Array
    scales: Array  # for FP8
    ropes: Array


def scratch_floats(heads: int, width: int) -> int:
    """The widths leave room for each of a key's two parts to be rounded up."""
    state = blocks.queries_floats(heads, width + PANEL) + packed_floats(heads, width + 2)
    return WORKSPACE + _INTEGERS + blocks.scores_floats(heads) + state


@helper
def _point_at(offsets: Pointer, origin: _KeyFields, fields: _KeyFields, page: int, slot: int) -> None:
    """Writes how far a key of `fields` is from the start of `origin`, for each of the three fields."""
    offsets[0] = distance(origin.latents.data, at(fields.latents, page, slot))
    offsets[KEYS] = distance(origin.scales.data, at(fields.scales, page, slot))
    offsets[2 * KEYS] = distance(origin.ropes.data, at(fields.ropes, page, slot))


@helper
def _columns(query: Array, start: int, width: int) -> Array:
    return Array(query.data + start, query.rows, query.groups, width, query.stride, query.group_stride)


def attend_window(arguments: Pointer, task: int, scratch: Pointer) -> None:
    """A task is some heads of one row."""
    args: WindowArgs = arguments[0]
    ring = _KeyFields(args.ring_latents, args.ring_scales, args.ring_ropes)
    fresh = _KeyFields(args.fresh_latents, args.fresh_scales, args.fresh_ropes)
    entries = _KeyFields(args.entry_latents, args.entry_scales, args.entry_ropes)
    row, head_block = divmod(task, cdiv(args.out.groups, args.heads_per_task))
    head = head_block * args.heads_per_task
    heads = min(args.heads_per_task, args.out.groups - head)
    table = at(args.tables, args.sequences[row])
    position = args.positions[row]
    # A literal would make Numba compile each helper once more.
    zero: Any = np.int64(0)
    one = zero + 1

    # Divide the scratch, and pack the queries.
    piece = like(args.operand, scratch)
    offsets = as_int64(scratch + WORKSPACE)
    weights = scratch + WORKSPACE + _INTEGERS
    latents = KeyBlock(ring.latents.data, offsets, ring.scales.data, offsets + KEYS, ring.latents.width)
    ropes = KeyBlock(ring.ropes.data, offsets + 2 * KEYS, ring.scales.data, offsets + KEYS, ring.ropes.width)
    no_prefetch = NextBlock(latents, ropes, keys=zero, per_tile=zero, num_prefetched=offsets + 3 * KEYS)
    no_prefetch.num_prefetched[0] = 0
    state = weights + blocks.scores_floats(heads)
    rope_place = round_up(latents.width, PANEL)
    queries = blocks.queries_at(state, heads, rope_place + ropes.width)
    packed_latent = state + blocks.queries_floats(heads, rope_place + ropes.width)
    packed_rope = packed_latent + packed_floats(heads, latents.width)
    q_latent = _columns(args.query, zero, latents.width)
    q_rope = _columns(args.query, latents.width, ropes.width)
    blocks.pack_queries(packed_latent, q_latent, row, one, head, heads, piece)
    blocks.pack_queries(packed_rope, q_rope, row, one, head, heads, piece)

    oldest = max(args.first, position + 1 - args.window_size)
    in_window = position + 1 - oldest
    num_entries = args.last_entries.data[row] + 1 if args.last_entries.rows else 0
    if args.selected.rows:
        num_entries = min(num_entries, args.selected.width)
    num_keys = in_window + num_entries
    blocks.begin(queries)
    for i in range(round_up(heads, LANES)):  # as if the sink were a first key, with a value of zero
        queries.limits[i] = num_keys
        queries.tops[i] = args.sinks[head + min(i, heads - 1)] / args.scale
        queries.totals[i] = 1

    for block in range(0, num_keys, KEYS):
        count = min(KEYS, num_keys - block)
        for i in range(count):
            index = block + i
            if index >= in_window:
                entry = index - in_window
                if args.selected.rows:
                    entry = at(args.selected, row)[entry]
                page, slot = locate(table, entry, entries.latents.groups)
                _point_at(offsets + i, ring, entries, page, slot)
            elif oldest + index >= args.starts[row]:
                _point_at(offsets + i, ring, fresh, row + 1 - in_window + index, zero)
            else:
                page, slot = locate(table, oldest + index, args.page_size)
                _point_at(offsets + i, ring, ring, page, slot % ring.latents.groups)
        blocks.add_scores(weights, packed_latent, heads, latents, count, False, piece, no_prefetch)
        blocks.add_scores(weights, packed_rope, heads, ropes, count, True, piece, no_prefetch)
        blocks.update_softmax(weights, weights, queries, block, count, args.scale, piece)
        blocks.add_values(queries, weights, latents, block, zero, piece, no_prefetch)
        blocks.add_values(queries, weights, ropes, block, rope_place, piece, no_prefetch)

    for i in range(heads):
        out = at(args.out, row, head + i)
        blocks.finish(out, latents.width, queries, i, zero)
        blocks.finish(out + latents.width, ropes.width, queries, i, rope_place)
