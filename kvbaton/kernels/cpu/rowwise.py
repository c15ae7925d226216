"""Kernels that treat each row alone. A task is a row."""

import numpy as np

from kvbaton.kernels.cpu.compiler import Array, at
from kvbaton.kernels.cpu.simd import (
    LANES,
    Pointer,
    copy,
    evens,
    exp,
    fma,
    helper,
    is_fp8,
    lane_max,
    lane_sum,
    load,
    maximum,
    minimum,
    odds,
    splat,
    store,
    zip_high,
    zip_low,
)
from kvbaton.kernels.ops import FP8_BLOCK
from kvbaton.rounding import cdiv


@helper
def _norm(out: Pointer, x: Pointer, width: int, weight: Pointer, bias: Pointer, centre: int, eps: float) -> None:
    total, squares = splat(0.0), splat(0.0)
    for i in range(0, width if centre else 0, LANES):
        total = total + load(x + i, width - i, 0.0)
    mean = np.float32(lane_sum(total) / width)
    for i in range(0, width, LANES):
        value = load(x + i, width - i, mean) - mean
        squares = fma(value, value, squares)
    scale = 1 / np.sqrt(lane_sum(squares) / width + eps)
    for i in range(0, width, LANES):
        value = (load(x + i, width - i, 0.0) - mean) * scale * load(weight + i, width - i, 0.0)
        store(out + i, width - i, value + load(bias + i, width - i, 0.0) if centre else value)


def norm(args: Pointer, row: int, scratch: Pointer) -> None:
    out, x, weight, bias, centre, eps = args[0]
    for group in range(x.groups):
        _norm(at(out, row, group), at(x, row, group), x.width, weight, bias, centre, eps)


def round_rows(args: Pointer, row: int, scratch: Pointer) -> None:
    """To the type of `out`, whose rows are whole vectors and are filled up with zeros."""
    out, x = args[0]
    for group in range(x.groups):
        for i in range(0, x.width, LANES):
            store(at(out, row, group) + i, LANES, load(at(x, row, group) + i, x.width - i, 0.0))


def swiglu(args: Pointer, row: int, scratch: Pointer) -> None:
    out, x, limit = args[0]
    for i in range(0, out.width, LANES):
        count = out.width - i
        gate, up = load(at(x, row) + i, count, 0.0), load(at(x, row) + out.width + i, count, 0.0)
        gate, up = minimum(limit, gate), maximum(-limit, minimum(limit, up))
        store(at(out, row) + i, count, gate / (1.0 + exp(0.0 - gate)) * up)


@helper
def _rotate(values: Pointer, table: Pointer, pairs: int, interleaved: int, direction: float) -> None:
    for i in range(0, pairs, LANES):
        count = pairs - i
        cos, sin = load(table + i, count, 0.0), load(table + pairs + i, count, 0.0) * direction
        if interleaved:
            low, high = values + 2 * i, values + 2 * i + LANES
            a, b = load(low, 2 * count, 0.0), load(high, 2 * count - LANES, 0.0)
            x, y = evens(a, b), odds(a, b)
            x, y = x * cos - y * sin, y * cos + x * sin
            store(low, 2 * count, zip_low(x, y))
            store(high, 2 * count - LANES, zip_high(x, y))
        else:
            x, y = load(values + i, count, 0.0), load(values + pairs + i, count, 0.0)
            store(values + i, count, x * cos - y * sin)
            store(values + pairs + i, count, y * cos + x * sin)


def rope(args: Pointer, row: int, scratch: Pointer) -> None:
    x, positions, table, interleaved, direction = args[0]
    for head in range(x.groups):
        _rotate(at(x, row, head), at(table, positions[row]), x.width // 2, interleaved, direction)


@helper
def at_slot(field: Array, slot: int) -> Pointer:
    return at(field, slot // field.groups, slot % field.groups)


def read(args: Pointer, row: int, scratch: Pointer) -> None:
    out, field, slots = args[0]
    if slots[row] >= 0:
        copy(at(out, row), at_slot(field, slots[row]), out.width)


@helper
def _quantize(values: Pointer, scales: Pointer, x: Pointer, width: int) -> None:
    for block in range(cdiv(width, FP8_BLOCK)):
        columns, top = range(block * FP8_BLOCK, min(block * FP8_BLOCK + FP8_BLOCK, width), LANES), splat(1e-4)
        for i in columns:
            value = load(x + i, width - i, 0.0)
            top = maximum(maximum(value, 0.0 - value), top)
        exponent = ((np.float32(lane_max(top)).view(np.int32) + 0x1FFFFF) >> 23) - 8  # as `quantize_fp8` has it
        scales[block] = np.int32(exponent << 23).view(np.float32)
        for i in columns:
            store(values + i, width - i, load(x + i, width - i, 0.0) / scales[block])


def write(args: Pointer, row: int, scratch: Pointer) -> None:
    """Norm, rotation and rounding in one."""
    x, slots, field, scales, normed, weight, bias, centre, eps, positions, table, interleaved = args[0]
    if slots[row] < 0:
        return
    values = at(x, row)
    if normed:
        _norm(values, values, x.width, weight, bias, centre, eps)
    if table.rows:
        _rotate(values, at(table, positions[row]), table.width // 2, interleaved, 1.0)
    if is_fp8(field.data):
        _quantize(at_slot(field, slots[row]), at_slot(scales, slots[row]), values, x.width)
    else:
        copy(at_slot(field, slots[row]), values, x.width)
