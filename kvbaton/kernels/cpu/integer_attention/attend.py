"""This kernel computes every kind of attention: dense, sparse, and with a window and sinks.

A row's keys are those of its window, if it has one, and then those in the pages. They are cut into
blocks, and the blocks into *segments*. Each segment has a softmax of its own, and those are merged
in order. So one task can do all of a row's segments, or several threads can share them.
"""

from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from kvbaton.kernels.cpu.arguments import ArrayArg, at
from kvbaton.kernels.cpu.gather import locate
from kvbaton.kernels.cpu.integer_attention import softmax
from kvbaton.kernels.cpu.integer_attention.keys import (
    AHEAD,
    DOTS,
    LIST_SIZE,
    LISTED,
    SCORES,
    HeadQuads,
    dot_products,
    fill_list,
    list_field,
    list_key,
    prefetch_first,
    read_scales,
)
from kvbaton.kernels.cpu.integer_attention.quads import QUAD, load_quad
from kvbaton.kernels.cpu.integer_attention.softmax import WEIGHTS_FLOATS, state_floats
from kvbaton.kernels.cpu.integer_attention.tiles import (
    FOUR_COLUMNS,
    FROM_KEYS,
    FROM_STRIPS,
    ONE_HEAD,
    SCORE_QUADS,
    ValueTile,
    value_tile,
)
from kvbaton.kernels.cpu.simd import (
    LANES,
    Pointer,
    as_int32,
    as_int64,
    fma,
    helper,
    lane_sum,
    load,
    maximum,
    splat,
    store,
)
from kvbaton.kernels.cpu.tiles import tile_rows
from kvbaton.kernels.integer_cache import BLOCK_KEYS, FIRST_KEYS
from kvbaton.kernels.operands import INTEGER_STRIP
from kvbaton.rounding import cdiv

# These are the phases: all of a row's work, or else its segments and then their merging.
WHOLE, SEGMENTS, MERGE = range(3)
_SEGMENT_BLOCKS = 4  # the result's bits depend on this

# The scratch has these parts, at these offsets in floats.
_LISTS = 0  # a block's key lists for its latents and its RoPE keys
_PAGES = _LISTS + 2 * 2 * LIST_SIZE
_SLOTS = _PAGES + LISTED
_LATENT_SCALES = _SLOTS + LISTED
_ROPE_SCALES = _LATENT_SCALES + 2 * BLOCK_KEYS
_MASK = _ROPE_SCALES + BLOCK_KEYS  # is added to the scores, to hide the keys that fill the last quad
_LATENT_DOTS = _MASK + BLOCK_KEYS
_ROPE_DOTS = _LATENT_DOTS + DOTS
_SCORES = _ROPE_DOTS + DOTS
_VALUES = _SCORES + SCORES
_WEIGHTS = _VALUES + BLOCK_KEYS // QUAD * INTEGER_STRIP  # for each quad of heads. Two states for each follow


class AttendArgs(NamedTuple):
    out: ArrayArg
    states: ArrayArg  # `[rows * segments, head quads, state]`, from SEGMENTS to MERGE
    # These come from `query_codes`. A part of the query whose width is 0 is absent.
    q_latent: ArrayArg
    q_latent_factors: ArrayArg
    q_rope: ArrayArg
    q_rope_factors: ArrayArg
    sinks: ArrayArg  # one row, or absent
    # A row sees the keys from `first` to its `last` in these, or those of them that it has selected.
    latents: ArrayArg
    latent_scales: ArrayArg
    ropes: ArrayArg
    rope_scales: ArrayArg
    first: int
    last: ArrayArg  # one row, or absent if there is only a window
    selected: ArrayArg
    # These are as in `Window`. Without one, its size is 0.
    ring: ArrayArg
    ring_scales: ArrayArg
    fresh: ArrayArg
    fresh_scales: ArrayArg
    starts: Pointer
    window_size: int
    window_first: int
    page_size: int
    positions: Pointer
    sequences: Pointer
    tables: ArrayArg
    quads_per_task: int
    phase: int
    segments: int  # that `states` has for each row
    shares: int  # into which a row's segments are cut, for a task each


def scratch_floats(quads: int, width: int) -> int:
    return _WEIGHTS + quads * (WEIGHTS_FLOATS + 2 * state_floats(width))


@register_jitable
def count_segments(keys: int) -> int:
    """The short first block is part of the first segment, which even a row without keys has."""
    return max(1, cdiv(keys - FIRST_KEYS, _SEGMENT_BLOCKS * BLOCK_KEYS))


@helper
def _first_key(block: int) -> int:
    return max(0, FIRST_KEYS + (block - 1) * BLOCK_KEYS)


@helper
def _count_keys(arguments: Pointer, row: int) -> tuple[int, int]:
    """Returns the number of keys in the row's window, and the number of all its keys."""
    args: AttendArgs = arguments[0]
    in_window = max(0, min(args.window_size, args.positions[row] + 1 - args.window_first))
    in_pages = max(0, args.last.data[row] + 1 - args.first) if args.last.rows else 0
    if args.selected.rows:
        in_pages = min(in_pages, args.selected.width)
    return in_window, in_window + in_pages


@helper
def _list_paged(lists: Pointer, arguments: Pointer, row: int, first_number: int, count: int, scratch: Pointer) -> None:
    args: AttendArgs = arguments[0]
    table = at(args.tables, args.sequences[row])
    selected = at(args.selected, row) + first_number
    pages, slots = as_int32(scratch + _PAGES), as_int32(scratch + _SLOTS)
    page_size = args.latents.groups
    inverse = 1 / page_size
    for i in range(count):  # LLVM turns this loop into vectors, which it could not do with a division
        position = selected[i] if args.selected.rows else args.first + first_number + i
        pages[i] = np.int32((position + 0.5) * inverse)
        slots[i] = position - pages[i] * page_size
    for i in range(count):
        pages[i] = table[pages[i]]
    list_field(lists, args.latents, pages, slots, count)
    list_field(lists + LISTED, args.latent_scales, pages, slots, count)
    list_field(lists + LIST_SIZE, args.ropes, pages, slots, count)
    list_field(lists + LIST_SIZE + LISTED, args.rope_scales, pages, slots, count)


@helper
def _list_block(scratch: Pointer, arguments: Pointer, row: int, block: int) -> int:
    """Writes a block's two key lists, and returns its number of keys, which is not positive past the end."""
    args: AttendArgs = arguments[0]
    lists = as_int64(scratch + _LISTS)
    table = at(args.tables, args.sequences[row])
    in_window, num_keys = _count_keys(arguments, row)
    start = _first_key(block)
    count = min(_first_key(block + 1), num_keys) - start
    listed = min(count + AHEAD, num_keys - start)
    for i in range(min(listed, in_window - start)):
        age = in_window - 1 - (start + i)
        position = args.positions[row] - age
        if position >= args.starts[row]:
            list_key(lists, i, args.fresh, args.fresh_scales, row - age, np.int64(0))
        else:
            page, slot = locate(table, position, args.page_size)
            list_key(lists, i, args.ring, args.ring_scales, page, slot % args.ring.groups)
    first_paged = max(0, in_window - start)
    _list_paged(lists + first_paged, arguments, row, max(0, start - in_window), listed - first_paged, scratch)
    if count > 0:
        fill_list(lists, listed, count)
        fill_list(lists + LIST_SIZE, listed, count)
    return count


class _Task(NamedTuple):
    row: int
    first_quad: int  # of heads
    quads: int
    heads: int  # that those quads have, without their padding
    scratch: Pointer


@helper
def _prepare_keys(scratch: Pointer, lists: Pointer, count: int, has_rope: bool) -> float:
    """Gathers a block's scales and writes its mask. Returns 0, or NaN if a key had a NaN."""
    key_quads = cdiv(count, QUAD)
    read_scales(scratch + _LATENT_SCALES, lists, key_quads, 2)
    if has_rope:
        read_scales(scratch + _ROPE_SCALES, lists + LIST_SIZE, key_quads, 1)
    zeros = splat(0.0)
    for i in range(0, count, LANES):
        store(scratch + _MASK + i, LANES, splat(0.0))
        zeros = fma(load(scratch + _LATENT_SCALES + i, count - i, 0.0), 0.0, zeros)
        if has_rope:
            zeros = fma(load(scratch + _ROPE_SCALES + i, count - i, 0.0), 0.0, zeros)
    for i in range(count, key_quads * QUAD):
        scratch[_MASK + i] = -np.inf
    return lane_sum(zeros)


@helper
def _weigh_quad(
    arguments: Pointer, task: _Task, quad: int, dots_offset: int, state: Pointer, key_quads: int, zero: float
) -> None:
    """Scales the dot products of one of the task's quads of heads, and turns them into weights."""
    args: AttendArgs = arguments[0]
    scratch = task.scratch
    has_latent = args.q_latent.rows > 0
    has_rope = args.q_rope.rows > 0
    latent_factor = rope_factor = splat(0.0)
    if has_latent:
        latent_factor = load(at(args.q_latent_factors, task.row, task.first_quad + quad), LANES, 0.0)
    if has_rope:
        rope_factor = load(at(args.q_rope_factors, task.row, task.first_quad + quad), LANES, 0.0)
    tops = splat(-np.inf)
    for key_quad in range(key_quads):
        dots = as_int32(scratch + dots_offset + key_quad * LANES)
        by_key = scratch + key_quad * QUAD
        score = load_quad(by_key + _MASK)
        if has_latent:
            dot = load(dots + _LATENT_DOTS, LANES, 0.0) - load_quad(by_key + _LATENT_SCALES + BLOCK_KEYS)
            score = fma(dot * load_quad(by_key + _LATENT_SCALES), latent_factor, score)
        if has_rope:
            dot = load(dots + _ROPE_DOTS, LANES, 0.0)
            score = fma(dot * load_quad(by_key + _ROPE_SCALES), rope_factor, score)
        store(scratch + _SCORES + key_quad * LANES, LANES, score)
        tops = maximum(score, tops)
    weights = scratch + _WEIGHTS + quad * WEIGHTS_FLOATS
    zeros = fma(latent_factor + rope_factor, 0.0, zero)
    softmax.weigh(weights, state, scratch + _SCORES, tops, scratch + _LATENT_SCALES, key_quads, zeros)


@helper
def _kind_of_tile(quad: int, heads: int, columns: int) -> int:
    if quad == 0:
        return FROM_KEYS
    if columns <= QUAD:
        return FOUR_COLUMNS
    return ONE_HEAD if heads == 1 else FROM_STRIPS


@helper
def _add_values(task: _Task, states: Pointer, keys: Pointer, key_quads: int, width: int) -> None:
    for start in range(0, width, INTEGER_STRIP):
        for quad in range(task.quads):
            weights = task.scratch + _WEIGHTS + quad * WEIGHTS_FLOATS
            tile = ValueTile(
                kind=_kind_of_tile(quad, task.heads - quad * QUAD, width - start),
                sums=states + quad * state_floats(width) + softmax.SUMS + start,
                sums_stride=softmax.sums_stride(width),
                weights=as_int32(weights + softmax.CODES),
                keys=keys,
                start=start,
                strips=task.scratch + _VALUES,
                key_quads=key_quads,
                shrinks=weights,
                factors=weights + softmax.FACTORS,
            )
            value_tile(tile)


@helper
def _add_block(arguments: Pointer, task: _Task, states: Pointer, lists: Pointer, count: int) -> None:
    args: AttendArgs = arguments[0]
    width = args.out.width
    key_quads = cdiv(count, QUAD)
    zero = _prepare_keys(task.scratch, lists, count, args.q_rope.rows > 0)
    dots = as_int32(task.scratch)
    done = 0
    while done < task.quads:
        quads = tile_rows(task.quads - done, SCORE_QUADS)
        heads = HeadQuads(task.row, task.first_quad + done, quads)
        if args.q_latent.rows:
            dot_products(dots + _LATENT_DOTS, args.q_latent, heads, lists, key_quads, lists, np.int64(0))
        if args.q_rope.rows:
            unread_bytes = 0 if args.q_latent.rows or done else width
            dot_products(dots + _ROPE_DOTS, args.q_rope, heads, lists + LIST_SIZE, key_quads, lists, unread_bytes)
        for quad in range(done, done + quads):
            state = states + quad * state_floats(width)
            _weigh_quad(arguments, task, quad, (quad - done) * SCORES, state, key_quads, zero)
        done += quads
    _add_values(task, states, lists, key_quads, width)


@helper
def _sum_segment(arguments: Pointer, task: _Task, states: Pointer, segment: int, is_first: bool) -> None:
    args: AttendArgs = arguments[0]
    width = args.out.width
    for quad in range(task.quads):
        state = states + quad * state_floats(width)
        softmax.begin(state, width)
        for place in range(QUAD if args.sinks.rows and segment == 0 else 0):
            head = min((task.first_quad + quad) * QUAD + place, args.out.groups - 1)
            softmax.add_sink(state, place, args.sinks.data[head])
    first_block = segment * _SEGMENT_BLOCKS + (segment > 0)
    lists = as_int64(task.scratch + _LISTS)
    for block in range(first_block, (segment + 1) * _SEGMENT_BLOCKS + 1):
        count = _list_block(task.scratch, arguments, task.row, block)
        if count <= 0:
            return
        if is_first and block == first_block:
            prefetch_first(lists, width)
            prefetch_first(lists + LIST_SIZE, 2 * args.ropes.width)
        _add_block(arguments, task, states, lists, count)


def attend(arguments: Pointer, number: int, scratch: Pointer) -> None:
    """A task is some heads of one row, and in the phase SEGMENTS one share of their keys."""
    args: AttendArgs = arguments[0]
    out = args.out
    all_quads = cdiv(out.groups, QUAD)
    unit, share = divmod(number, args.shares)
    row, part = divmod(unit, cdiv(all_quads, args.quads_per_task))
    first_quad = part * args.quads_per_task
    heads = min(args.quads_per_task * QUAD, out.groups - first_quad * QUAD)
    task = _Task(row, first_quad, cdiv(heads, QUAD), heads, scratch)
    segments = count_segments(_count_keys(arguments, row)[1])
    size = state_floats(out.width)
    own_states = scratch + _WEIGHTS + task.quads * WEIGHTS_FLOATS

    merged = own_states
    first_segment = cdiv(share * segments, args.shares)
    for segment in range(first_segment, cdiv((share + 1) * segments, args.shares)):
        if args.phase == WHOLE:
            states = own_states + min(segment, 1) * task.quads * size
        else:
            states = at(args.states, row * args.segments + segment, first_quad)
        if args.phase != MERGE:
            _sum_segment(arguments, task, states, segment, segment == first_segment)
        if segment == first_segment or args.phase == SEGMENTS:
            merged = states
            continue
        for quad in range(task.quads):
            softmax.merge(merged + quad * size, states + quad * size, out.width, scratch + _SCORES)

    if args.phase == SEGMENTS:
        return
    for head in range(first_quad * QUAD, first_quad * QUAD + heads):
        state = merged + (head // QUAD - first_quad) * size
        softmax.finish(at(out, row, head), state, head % QUAD, out.width, scratch + _SCORES)
