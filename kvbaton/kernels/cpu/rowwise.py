"""Kernels that treat each row alone. A task is a block of ROWS rows."""

import numpy as np

from kvbaton.kernels.cpu.launch import at
from kvbaton.kernels.cpu.simd import LANES, Pointer, copy, exp, fma, helper, lane_sum, load, splat, store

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
