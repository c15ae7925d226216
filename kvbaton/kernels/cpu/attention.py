"""Index scoring and sparse attention over the paged cache. Keys are vector lanes, and heads are a tile's rows."""

import numpy as np

from kvbaton.kernels.cpu.launch import Array, at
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
from kvbaton.kernels.cpu.tiles import PANEL, gather_panel, product
from kvbaton.kernels.ops import BLOCK

INDEX_ROWS, INDEX_KEYS = 32, 128  # one task of index scoring
_KEYS = 64  # attention takes this many at a time, and rescales its sums in between
_COLUMNS = 64  # of a key, gathered at a time, so that the panel stays in the first-level cache. Divides BLOCK
_PANEL_FLOATS = max(_KEYS, _COLUMNS + 1) * PANEL


@helper
def _padded(count: int) -> int:
    """Whole panels, and one vector more so that rows do not share cache sets."""
    return -(-count // PANEL) * PANEL + LANES


@helper
def _locate(offsets: Pointer, field: Array, table: Pointer, positions: Pointer, count: int) -> None:
    """Where ascending positions lie in a field. The last is repeated to fill a panel: no other slot is read."""
    page = positions[0] // field.groups
    for i in range(count):
        while positions[i] >= (page + 1) * field.groups:
            page += 1
        offsets[i] = table[page] * field.stride + (positions[i] - page * field.groups) * field.group_stride
    for i in range(count, -(-count // PANEL) * PANEL):
        offsets[i] = offsets[count - 1]


@helper
def _scales_at(field: Array, scales: Array, offset: int) -> Pointer:
    page, within = divmod(offset, field.stride)
    return at(scales, page, within // field.group_stride)


@helper
def _gather(panel: Pointer, field: Array, scales: Array, offsets: Pointer, start: int) -> int:
    """The next columns of PANEL keys; returns how many. An FP8 field's scales are lined up in one column more."""
    count = min(_COLUMNS, field.width - start)
    gather_panel(panel, field.data + start, offsets, count)
    if is_fp8(field.data):
        line = panel + count * PANEL
        for key in range(PANEL):
            line[key] = _scales_at(field, scales, offsets[key])[start // BLOCK]
        for i in range(0, count * PANEL, LANES):
            store(panel + i, LANES, load(panel + i, LANES, 0.0) * load(line + i % PANEL, LANES, 0.0))
    return count


def index_scratch(heads: int, width: int) -> int:
    return 2 * INDEX_KEYS + (heads + width + 1) * PANEL


def index_scores(args: Pointer, task: int, scratch: Pointer) -> None:
    """`scores[row, i]` is for position `first + i`. Rows that see at most `k` keys need none."""
    scores, query, weights, keys, scales, positions, sequences, tables, first, k = args[0]
    heads, width = query.groups, query.width
    offsets, panel = as_int64(scratch), scratch + 2 * INDEX_KEYS
    dots = panel + (width + 1) * PANEL
    row_block, key_block = divmod(task, -(-scores.width // INDEX_KEYS))
    start, end = row_block * INDEX_ROWS, min((row_block + 1) * INDEX_ROWS, query.rows)
    base = key_block * INDEX_KEYS
    while start < end:
        stop = start + 1  # rows start..stop belong to one sequence, and share each gathered panel
        while stop < end and sequences[stop] == sequences[start]:
            stop += 1
        visible = positions[stop - 1] + 1 - first
        count = min(INDEX_KEYS, visible - base) if visible > k else 0
        for key in range(0, count, PANEL):
            wanted = offsets + PANEL
            for i in range(PANEL):
                wanted[i] = first + base + key + i
            _locate(offsets, keys, at(tables, sequences[start]), wanted, min(PANEL, count - key))
            for column in range(0, width, _COLUMNS):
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


def attend_scratch(heads: int, keys: int, latent: int) -> int:
    return 6 * _padded.py_func(keys) + heads * (_KEYS + _padded.py_func(latent) + 2) + _PANEL_FLOATS


@helper
def _add_scores(
    scores: Pointer,
    query: Array,
    which: tuple[int, ...],
    cache: tuple[Array, Array],
    offsets: Pointer,
    panel: Pointer,
    add: bool,
) -> None:
    row, head, heads, count = which
    for key in range(0, count, PANEL):
        for start in range(0, query.width, _COLUMNS):
            columns, q = _gather(panel, cache[0], cache[1], offsets + key, start), at(query, row, head) + start
            product(scores + key, _KEYS, q, query.group_stride, panel, PANEL, columns, heads, add or start > 0)


@helper
def _soften(scores: Pointer, count: int, sums: Pointer, width: int, state: Pointer, scale: float) -> None:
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
                value = value * _scales_at(field, scales, offsets[key])[start // BLOCK]
            store(panel + key * PANEL + lane, LANES, value)


def attend(args: Pointer, task: int, scratch: Pointer) -> None:
    """A task is one row and `span` of its heads. Each key comes from memory once, while the block before is in use."""
    out, q_latent, q_rope, latents, scales, ropes, positions, sequences, tables, selected, first, span, scale = args[0]
    row, part = divmod(task, -(-out.groups // span))
    head = part * span
    heads, count = min(span, out.groups - head), positions[row] + 1 - first
    if selected.rows:
        count = min(count, selected.width)
    stride, width = _padded(count), _padded(out.width)
    wanted = as_int64(scratch)
    latent_offsets, rope_offsets, scores = wanted + stride, wanted + 2 * stride, scratch + 6 * stride
    sums = scores + heads * _KEYS
    panel = sums + heads * width
    states = panel + _PANEL_FLOATS

    for i in range(count):
        wanted[i] = at(selected, row)[i] if selected.rows else first + i
    _locate(latent_offsets, latents, at(tables, sequences[row]), wanted, count)
    _locate(rope_offsets, ropes, at(tables, sequences[row]), wanted, count)
    for i in range(heads):
        states[2 * i], states[2 * i + 1] = -np.inf, 0
    share = -(-_KEYS * PANEL // out.width)  # of the next block's keys, asked for before each product
    for start in range(0, count, _KEYS):
        which, coming = (row, head, heads, min(_KEYS, count - start)), start + _KEYS
        _add_scores(scores, q_rope, which, (ropes, scales), rope_offsets + start, panel, False)
        if q_latent.width:
            _add_scores(scores, q_latent, which, (latents, scales), latent_offsets + start, panel, True)
        for i in range(heads):
            _soften(scores + i * _KEYS, which[3], sums + i * width, out.width, states + 2 * i, scale)
        for column in range(0, out.width, PANEL):
            _widen(panel, latents, scales, latent_offsets + start, which[3], column)
            for i in range(coming, min(coming + share, start + 2 * _KEYS, count)):
                prefetch(ropes.data + rope_offsets[i], ropes.width)
                prefetch(latents.data + latent_offsets[i], latents.width)
            coming += share
            product(sums + column, width, scores, _KEYS, panel, PANEL, which[3], heads, start > 0)
    for i in range(heads):
        for column in range(0, out.width, LANES):
            value = load(sums + i * width + column, LANES, 0.0) / states[2 * i + 1]
            store(at(out, row, head + i) + column, out.width - column, value)
