"""Index scoring and sparse attention over the paged cache. Keys are vector lanes, and heads are a tile's rows."""

from kvbaton.kernels.cpu.launch import Array, at
from kvbaton.kernels.cpu.simd import (
    LANES,
    Pointer,
    as_int64,
    copy,
    exponentials,
    fma,
    helper,
    is_fp8,
    largest,
    load,
    maximum,
    splat,
    store,
)
from kvbaton.kernels.cpu.tiles import PANEL, gather_panel, product
from kvbaton.kernels.ops import BLOCK

INDEX_ROWS, INDEX_KEYS = 32, 512  # one task of index scoring
_VALUE_KEYS = 32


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
def _gather(panel: Pointer, field: Array, scales: Array, offsets: Pointer) -> None:
    """`scales` counts only for an FP8 field. The panel has room for one more column, where they are lined up."""
    gather_panel(panel, field.data, offsets, field.width)
    if is_fp8(field.data):
        line = panel + field.width * PANEL
        for block in range(scales.width):
            for key in range(PANEL):
                line[key] = _scales_at(field, scales, offsets[key])[block]
            for i in range(block * BLOCK * PANEL, min(block * BLOCK + BLOCK, field.width) * PANEL, LANES):
                store(panel + i, LANES, load(panel + i, LANES, 0.0) * load(line + i % PANEL, LANES, 0.0))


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
            _gather(panel, keys, scales, offsets)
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


def attend_scratch(heads: int, keys: int, latent: int, rope: int) -> int:
    keys, width = _padded.py_func(keys), _padded.py_func(max(latent, rope))
    return (6 + heads) * keys + (heads + max(PANEL, _VALUE_KEYS)) * width + heads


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
        _gather(panel, cache[0], cache[1], offsets + key)
        q = at(query, row, head)
        product(scores + key, _padded(count), q, query.group_stride, panel, PANEL, query.width, heads, add)


def attend(args: Pointer, task: int, scratch: Pointer) -> None:
    """A task is one row and `span` of its heads."""
    out, q_latent, q_rope, latents, scales, ropes, positions, sequences, tables, selected, first, span, scale = args[0]
    row, part = divmod(task, -(-out.groups // span))
    head = part * span
    heads, count = min(span, out.groups - head), positions[row] + 1 - first
    if selected.rows:
        count = min(count, selected.width)
    stride, width = _padded(count), _padded(out.width)
    wanted = as_int64(scratch)
    latent_offsets, rope_offsets, scores = wanted + stride, wanted + 2 * stride, scratch + 6 * stride
    sums = scores + heads * stride
    panel = sums + heads * width
    totals = panel + max(PANEL, _VALUE_KEYS) * _padded(max(out.width, ropes.width))

    for i in range(count):
        wanted[i] = at(selected, row)[i] if selected.rows else first + i
    _locate(latent_offsets, latents, at(tables, sequences[row]), wanted, count)
    _locate(rope_offsets, ropes, at(tables, sequences[row]), wanted, count)
    _add_scores(scores, q_rope, (row, head, heads, count), (ropes, scales), rope_offsets, panel, False)
    if q_latent.width:
        _add_scores(scores, q_latent, (row, head, heads, count), (latents, scales), latent_offsets, panel, True)
    for i in range(heads):
        line = scores + i * stride
        totals[i] = exponentials(line, line, count, largest(line, count), scale)

    for key in range(0, count, _VALUE_KEYS):
        keys = min(_VALUE_KEYS, count - key)
        for i in range(keys):
            source = latents.data + latent_offsets[key + i]
            for column in range(0, width - LANES, LANES):
                store(panel + i * width + column, LANES, load(source + column, out.width - column, 0.0))
            if is_fp8(source):
                factors = _scales_at(latents, scales, latent_offsets[key + i])
                for column in range(0, out.width, LANES):
                    values = panel + i * width + column
                    store(values, LANES, load(values, LANES, 0.0) * factors[column // BLOCK])
        for column in range(0, out.width, PANEL):
            product(sums + column, width, scores + key, stride, panel + column, width, keys, heads, key > 0)
    for i in range(heads):
        line = sums + i * width
        for column in range(0, out.width, LANES):
            store(line + column, LANES, load(line + column, LANES, 0.0) / totals[i])
        copy(at(out, row, head + i), line, out.width)
