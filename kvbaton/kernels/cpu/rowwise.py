"""Kernels that treat each row alone. A task is a block of ROWS rows."""

import numpy as np

from kvbaton.kernels.cpu.launch import at
from kvbaton.kernels.cpu.simd import (
    LANES,
    Pointer,
    copy,
    exp,
    fma,
    helper,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    store,
)
from kvbaton.kernels.ops import BLOCK

ROWS = 8


@helper
def _block(task: int, rows: int) -> range:
    return range(task * ROWS, min(task * ROWS + ROWS, rows))


def norm(args: Pointer, task: int, scratch: Pointer) -> None:
    out, x, weight, bias, centre, eps = args[0]
    width = x.width
    for row in _block(task, x.rows):
        source, total, squares = at(x, row), splat(0.0), splat(0.0)
        for i in range(0, width if centre else 0, LANES):
            total = total + load(source + i, width - i, 0.0)
        mean = np.float32(lane_sum(total) / width)
        for i in range(0, width, LANES):
            value = load(source + i, width - i, mean) - mean
            squares = fma(value, value, squares)
        scale = 1 / np.sqrt(lane_sum(squares) / width + eps)
        for i in range(0, width, LANES):
            value = (load(source + i, width - i, 0.0) - mean) * scale * load(weight + i, width - i, 0.0)
            store(at(out, row) + i, width - i, value + load(bias + i, width - i, 0.0) if centre else value)


def swiglu(args: Pointer, task: int, scratch: Pointer) -> None:
    out, x = args[0]
    for row in _block(task, x.rows):
        for i in range(0, out.width, LANES):
            count = out.width - i
            gate, up = load(at(x, row) + i, count, 0.0), load(at(x, row) + out.width + i, count, 0.0)
            store(at(out, row) + i, count, gate / (1.0 + exp(0.0 - gate)) * up)


@helper
def _rotate(a: Pointer, b: Pointer, step: int, cos: Pointer, pairs: int) -> None:
    for i in range(pairs):
        c, s, x, y = cos[i], cos[pairs + i], a[i * step], b[i * step]
        a[i * step], b[i * step] = x * c - y * s, y * c + x * s


def rope(args: Pointer, task: int, scratch: Pointer) -> None:
    x, positions, table, interleaved = args[0]
    pairs = x.width // 2
    for row in _block(task, x.rows):
        for head in range(x.groups):
            values, cos = at(x, row, head), at(table, positions[row])
            if interleaved:
                _rotate(values, values + 1, 2, cos, pairs)
            else:
                _rotate(values, values + pairs, 1, cos, pairs)


def read(args: Pointer, task: int, scratch: Pointer) -> None:
    out, field, slots = args[0]
    for row in _block(task, out.rows):
        if slots[row] >= 0:
            copy(at(out, row), at(field, slots[row] // field.groups, slots[row] % field.groups), out.width)


def write(args: Pointer, task: int, scratch: Pointer) -> None:
    x, field, slots = args[0]
    for row in _block(task, x.rows):
        if slots[row] >= 0:
            copy(at(field, slots[row] // field.groups, slots[row] % field.groups), at(x, row), x.width)


def write_scaled(args: Pointer, task: int, scratch: Pointer) -> None:
    x, values, scales, slots = args[0]
    for row in _block(task, x.rows):
        page, slot = divmod(slots[row], values.groups)
        for block in range(scales.width if slots[row] >= 0 else 0):
            columns, top = range(block * BLOCK, min(block * BLOCK + BLOCK, x.width), LANES), splat(1e-4)
            for i in columns:
                value = load(at(x, row) + i, x.width - i, 0.0)
                top = maximum(maximum(value, 0.0 - value), top)
            exponent = ((np.float32(lane_max(top)).view(np.int32) + 0x1FFFFF) >> 23) - 8  # as `quantize_fp8` has it
            scale = np.int32(exponent << 23).view(np.float32)
            at(scales, page, slot)[block] = scale
            for i in columns:
                store(at(values, page, slot) + i, x.width - i, load(at(x, row) + i, x.width - i, 0.0) / scale)
