"""Attention over a sliding window and compressed entries.

A block's keys may come from the ring, from this step or from the entries. They are first widened into one buffer,
so the arithmetic that follows cannot depend on where they were.
"""

from typing import Any

import numpy as np

from kvbaton.kernels.cpu.attention import COLUMNS, KEYS, padded, soften
from kvbaton.kernels.cpu.compiler import Array, at
from kvbaton.kernels.cpu.panels import PANEL
from kvbaton.kernels.cpu.simd import LANES, Pointer, as_int64, copy, helper, is_fp8, load, splat, store
from kvbaton.kernels.cpu.tiles import gather_panel, product
from kvbaton.kernels.ops import FP8_BLOCK
from kvbaton.rounding import cdiv

KeyFields = tuple[Array, Array, Array]  # latents, their FP8 scales, RoPE parts


def scratch_floats(heads: int, width: int) -> int:
    stride = padded.py_func(width)
    return (2 + COLUMNS) * PANEL + KEYS * stride + heads * (KEYS + stride + 2)


@helper
def _widen_key(out: Pointer, fields: KeyFields, page: int, slot: int) -> None:
    latents, scales, ropes = fields
    source = at(latents, page, slot)
    for i in range(0, latents.width, LANES):
        value = load(source + i, latents.width - i, 0.0)
        if is_fp8(source):
            value = value * at(scales, page, slot)[i // FP8_BLOCK]
        store(out + i, LANES, value)
    copy(out + latents.width, at(ropes, page, slot), ropes.width)


@helper
def _add_block(query: Array, which: tuple[int, int, int], count: int, buffers: tuple[Any, ...], scale: float) -> None:
    """Fold `count` widened keys into the running softmax of some heads of one row."""
    (row, head, heads), (offsets, panel, keys, scores, sums, states) = which, buffers
    stride = padded(query.width)
    for key in range(0, count, PANEL):
        for i in range(PANEL):  # the last key is repeated to fill a panel
            offsets[i] = min(key + i, count - 1) * stride
        for start in range(0, query.width, COLUMNS):
            columns, q = min(COLUMNS, query.width - start), at(query, row, head) + start
            gather_panel(panel, keys + start, offsets, columns)
            product(scores + key, KEYS, q, query.group_stride, panel, PANEL, columns, heads, start > 0)
    for i in range(heads):
        soften(scores + i * KEYS, count, sums + i * stride, query.width, states + 2 * i, scale)
    for column in range(0, query.width, PANEL):
        product(sums + column, stride, scores, KEYS, keys + column, stride, count, heads, count > 0)


def attend_window(args: Pointer, task: int, scratch: Pointer) -> None:
    """A task is `span` heads of one row. `last` has no rows if there are no entries, and `selected` if all count."""
    ring, fresh, entries = args[0][:3], args[0][3:6], args[0][6:9]
    out, query, sinks, positions, sequences, tables, starts, last, selected = args[0][9:18]
    size, first, page_size, span, scale = args[0][18:]
    row, part = divmod(task, cdiv(out.groups, span))
    head, stride = part * span, padded(out.width)
    heads, table, position = min(span, out.groups - head), at(tables, sequences[row]), positions[row]
    keys = scratch + (2 + COLUMNS) * PANEL
    scores = keys + KEYS * stride
    sums = scores + heads * KEYS
    states = sums + heads * stride
    buffers = (as_int64(scratch), scratch + 2 * PANEL, keys, scores, sums, states)
    for i in range(heads):  # as if the sink were a first key, with a value of zero
        states[2 * i], states[2 * i + 1] = sinks[head + i] / scale, 1
    for i in range(0, heads * stride, LANES):
        store(sums + i, LANES, splat(0.0))

    oldest = max(first, position + 1 - size)
    in_window = position + 1 - oldest
    num_entries = last.data[row] + 1 if last.rows else 0
    num_keys = in_window + (min(num_entries, selected.width) if selected.rows else num_entries)
    for block in range(0, num_keys, KEYS):
        count = min(KEYS, num_keys - block)
        for i in range(count):
            key, index = keys + i * stride, block + i
            if index >= in_window:
                entry = at(selected, row)[index - in_window] if selected.rows else index - in_window
                _widen_key(key, entries, np.int64(table[entry // entries[0].groups]), entry % entries[0].groups)
            elif oldest + index >= starts[row]:
                _widen_key(key, fresh, row + 1 - in_window + index, np.int64(0))
            else:
                page, offset = divmod(oldest + index, page_size)
                _widen_key(key, ring, np.int64(table[page]), offset % ring[0].groups)
        _add_block(query, (row, head, heads), count, buffers, scale)

    for i in range(heads):
        for column in range(0, out.width, LANES):
            value = load(sums + i * stride + column, LANES, 0.0) / states[2 * i + 1]
            store(at(out, row, head + i) + column, out.width - column, value)
