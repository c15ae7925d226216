"""Index scoring and sparse attention over the paged cache. Keys are vector lanes, and heads are a tile's rows."""

from typing import Any

import numpy as np

from kvbaton.kernels.cpu.compiler import Array, at
from kvbaton.kernels.cpu.panels import PANEL
from kvbaton.kernels.cpu.simd import (
    LANES,
    Pointer,
    as_int64,
    exp,
    exponentials,
    fma,
    helper,
    is_fp8,
    lane_max,
    largest,
    load,
    maximum,
    prefetch,
    splat,
    store,
)
from kvbaton.kernels.cpu.tiles import Coming, gather_panel, next_key, product
from kvbaton.kernels.ops import FP8_BLOCK
from kvbaton.rounding import cdiv, round_up

INDEX_ROWS, INDEX_KEYS = 32, 128  # one task of index scoring
KEYS = 64  # attention takes this many at a time, and rescales its sums in between
COLUMNS = 64  # of a key, gathered at a time, so that the panel stays in the first-level cache. Divides FP8_BLOCK
_PANEL_FLOATS = max(KEYS, COLUMNS + 1) * PANEL


@helper
def padded(count: int) -> int:
    """Whole panels, and one vector more so that rows do not share cache sets."""
    return round_up(count, PANEL) + LANES


@helper
def _place(table: Pointer, position: int, page_size: int) -> tuple[int, Any]:
    page, slot = divmod(np.uint32(position), np.uint32(page_size))  # a quicker division, in 32 bits
    return table[page], np.int64(slot)


@helper
def _offset(field: Array, place: tuple[int, int]) -> int:
    return place[0] * field.stride + place[1] * field.group_stride


@helper
def _scales_at(field: Array, scales: Array, offset: int) -> Pointer:
    page, within = divmod(offset, field.stride)
    return at(scales, page, within // field.group_stride)


@helper
def _gather(panel: Pointer, field: Array, scales: Array, offsets: Pointer, start: int) -> int:
    """The next columns of PANEL keys; returns how many. An FP8 field's scales are lined up in one column more."""
    count = min(COLUMNS, field.width - start)
    gather_panel(panel, field.data + start, offsets, count)
    if is_fp8(field.data):
        line = panel + count * PANEL
        for key in range(PANEL):
            line[key] = _scales_at(field, scales, offsets[key])[start // FP8_BLOCK]
        for i in range(0, count * PANEL, LANES):
            store(panel + i, LANES, load(panel + i, LANES, 0.0) * load(line + i % PANEL, LANES, 0.0))
    return count


def index_scratch(heads: int, width: int) -> int:
    return (2 + heads + width + 1) * PANEL


def index_scores(args: Pointer, task: int, scratch: Pointer) -> None:
    """`scores[row, i]` is for position `first + i`. Rows that see at most `k` keys need none."""
    scores, query, weights, keys, scales, positions, sequences, tables, first, k = args[0]
    heads, width = query.groups, query.width
    offsets, panel = as_int64(scratch), scratch + 2 * PANEL
    dots = panel + (width + 1) * PANEL
    row_block, key_block = divmod(task, cdiv(scores.width, INDEX_KEYS))
    start, end = row_block * INDEX_ROWS, min((row_block + 1) * INDEX_ROWS, query.rows)
    base = key_block * INDEX_KEYS
    while start < end:
        stop = start + 1  # rows start..stop belong to one sequence, and share each gathered panel
        while stop < end and sequences[stop] == sequences[start]:
            stop += 1
        visible = positions[stop - 1] + 1 - first
        count = min(INDEX_KEYS, visible - base) if visible > k else 0
        for key in range(0, count, PANEL):
            for i in range(PANEL):  # the last key is repeated to fill a panel: no other slot is read
                position = first + base + min(key + i, count - 1)
                offsets[i] = _offset(keys, _place(at(tables, sequences[start]), position, keys.groups))
            for column in range(0, width, COLUMNS):
                _gather(panel + column * PANEL, keys, scales, offsets, column)
            for row in range(start, stop):
                if positions[row] + 1 - first <= max(k, base + key):
                    continue
                product(dots, PANEL, at(query, row), query.group_stride, panel, PANEL, width, heads, False)
                for lane in range(0, PANEL, LANES):
                    total = splat(0.0)
                    for head in range(heads):
                        dot = load(dots + head * PANEL + lane, LANES, 0.0)
                        total = fma(maximum(dot, 0.0), at(weights, row)[head], total)
                    store(at(scores, row) + base + key + lane, count - key - lane, total)
        start = stop


def attend_scratch(rows: int, heads: int, latent: int) -> int:
    return 8 * KEYS + LANES + _PANEL_FLOATS + heads * (KEYS + rows * (padded.py_func(latent) + 2))


@helper
def _add_scores(
    scores: Pointer,
    query: Array,
    which: tuple[int, ...],
    cache: tuple[Array, Array],
    offsets: Pointer,
    panel: Pointer,
    add: bool,
    coming: Coming,
) -> None:
    row, head, heads, count = which
    for key in range(0, count, PANEL):
        for start in range(0, query.width, COLUMNS):
            columns, q = _gather(panel, cache[0], cache[1], offsets + key, start), at(query, row, head) + start
            product(scores + key, KEYS, q, query.group_stride, panel, PANEL, columns, heads, add or start > 0, coming)


@helper
def soften(scores: Pointer, count: int, sums: Pointer, width: int, state: Pointer, scale: float) -> None:
    """One head's scores become weights. `state` is its highest score so far, and the total of its weights."""
    top = max(state[0], largest(scores, count))
    if top > state[0] > -np.inf:
        shrink = exp(splat(state[0] - top) * scale)
        state[1] *= lane_max(shrink)
        for column in range(0, width, LANES):
            store(sums + column, LANES, load(sums + column, LANES, 0.0) * shrink)
    state[0] = top
    state[1] += exponentials(scores, scores, count, top, scale)


@helper
def _widen(panel: Pointer, field: Array, scales: Array, offsets: Pointer, count: int, start: int) -> None:
    """`panel[key, column]`, for PANEL columns."""
    for key in range(count):
        source = field.data + offsets[key]
        for lane in range(0, PANEL, LANES):
            value = load(source + start + lane, field.width - start - lane, 0.0)
            if is_fp8(source):
                value = value * _scales_at(field, scales, offsets[key])[start // FP8_BLOCK]
            store(panel + key * PANEL + lane, LANES, value)


@helper
def _block(offsets: Pointer, fields: tuple[Array, Array], rows: tuple[Any, ...], row: int, start: int) -> int:
    """Locate a row's keys from `start` on: KEYS latents, then as many RoPE keys. Returns how many it really has."""
    (positions, sequences, tables, selected, first), size = rows, fields[0].groups
    count = min(KEYS, positions[row] + 1 - first - start, selected.width - start if selected.rows else KEYS)
    for i in range(round_up(count, PANEL)):
        key = start + min(i, count - 1)
        place = _place(at(tables, sequences[row]), at(selected, row)[key] if selected.rows else first + key, size)
        offsets[i], offsets[KEYS + i] = _offset(fields[0], place), _offset(fields[1], place)
    return count


def attend(args: Pointer, task: int, scratch: Pointer) -> None:
    """A task is `group` rows and `span` of their heads. Each block of keys is fetched while the one before is in use.

    The rows take a block each in turn, so they cross the context together and find its addresses still in the TLB.
    """
    out, q_latent, q_rope, latents, scales, ropes, positions, sequences, tables, selected, first = args[0][:11]
    group, span, scale = args[0][11:]
    number, part = divmod(task, cdiv(out.groups, span))
    top, head, width = number * group, part * span, padded(out.width)
    rows, heads = min(group, out.rows - top), min(span, out.groups - head)
    offsets, later, asked = as_int64(scratch), as_int64(scratch) + 2 * KEYS, as_int64(scratch) + 4 * KEYS
    panel = scratch + 8 * KEYS + LANES
    scores = panel + _PANEL_FLOATS
    all_sums = scores + heads * KEYS
    all_states = all_sums + rows * heads * width
    where, most = (positions, sequences, tables, selected, first), 0
    for row in range(top, top + rows):
        most = max(most, positions[row] + 1 - first)
    if selected.rows:
        most = min(most, selected.width)
    for i in range(rows * heads):
        all_states[2 * i], all_states[2 * i + 1] = -np.inf, 0

    step = cdiv(out.width, KEYS)
    share = cdiv(KEYS * PANEL, out.width)  # keys to prefetch with each panel of values
    ahead = _block(later, (latents, ropes), where, top, np.int64(0))
    for turn in range(rows * cdiv(most, KEYS)):
        offsets, later, count, (block, mine) = later, offsets, ahead, divmod(turn, rows)
        ahead = _block(later, (latents, ropes), where, top + (turn + 1) % rows, (turn + 1) // rows * KEYS)
        if count <= 0:
            continue
        which = (top + mine, head, heads, count)
        coming = Coming(latents.data, later, step, ropes.data, later + KEYS, ropes.width, ahead, asked)
        sums, states, asked[0], due = all_sums + mine * heads * width, all_states + 2 * mine * heads, 0, 0
        _add_scores(scores, q_rope, which, (ropes, scales), offsets + KEYS, panel, False, coming)
        _add_scores(scores, q_latent, which, (latents, scales), offsets, panel, True, coming)
        for i in range(heads):
            soften(scores + i * KEYS, count, sums + i * width, out.width, states + 2 * i, scale)
        for column in range(0, out.width, PANEL):
            _widen(panel, latents, scales, offsets, count, column)
            product(sums + column, width, scores, KEYS, panel, PANEL, count, heads, block > 0, coming)
            due += share
            for _ in range(asked[0], min(due, ahead)):  # with few heads, there are fewer tiles than keys
                prefetch(next_key(coming), latents.width)
    for i in range(rows * heads):
        for column in range(0, out.width, LANES):
            value = load(all_sums + i * width + column, LANES, 0.0) / all_states[2 * i + 1]
            store(at(out, top + i // heads, head + i % heads) + column, out.width - column, value)
