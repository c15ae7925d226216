"""These kernels treat each row alone. A task is a row."""

from typing import NamedTuple

import numpy as np

from kvbaton.kernels.cpu.arguments import Array, ArrayArg, at
from kvbaton.kernels.cpu.simd import (
    LANES,
    Pointer,
    Vector,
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
from kvbaton.kernels.operands import FP8_BLOCK
from kvbaton.rounding import cdiv


@helper
def _norm(out: Pointer, x: Pointer, width: int, weight: Pointer, bias: Pointer, has_bias: int, eps: float) -> None:
    total = splat(0.0)
    squares = splat(0.0)
    if has_bias:
        for i in range(0, width, LANES):
            total = total + load(x + i, width - i, 0.0)
    mean = np.float32(lane_sum(total) / width)
    for i in range(0, width, LANES):
        value = load(x + i, width - i, mean) - mean
        squares = fma(value, value, squares)
    scale = 1 / np.sqrt(lane_sum(squares) / width + eps)
    for i in range(0, width, LANES):
        value = (load(x + i, width - i, 0.0) - mean) * scale * load(weight + i, width - i, 0.0)
        if has_bias:
            value = value + load(bias + i, width - i, 0.0)
        store(out + i, width - i, value)


class NormArgs(NamedTuple):
    out: ArrayArg
    x: ArrayArg
    weight: Pointer
    bias: Pointer
    has_bias: bool  # a norm with a bias also subtracts the mean
    eps: float


def norm(arguments: Pointer, row: int, scratch: Pointer) -> None:
    args: NormArgs = arguments[0]
    x = args.x
    for group in range(x.groups):
        _norm(at(args.out, row, group), at(x, row, group), x.width, args.weight, args.bias, args.has_bias, args.eps)


class RoundArgs(NamedTuple):
    out: ArrayArg
    x: ArrayArg


def round_rows(arguments: Pointer, row: int, scratch: Pointer) -> None:
    """Rounds rows to the type of `out`, whose rows are whole vectors and are padded with zeros."""
    args: RoundArgs = arguments[0]
    x = args.x
    for group in range(x.groups):
        for i in range(0, x.width, LANES):
            store(at(args.out, row, group) + i, LANES, load(at(x, row, group) + i, x.width - i, 0.0))


class SwigluArgs(NamedTuple):
    out: ArrayArg
    x: ArrayArg
    limit: float


@helper
def gated(gate: Vector, up: Vector, limit: float) -> Vector:
    gate = minimum(limit, gate)
    up = maximum(-limit, minimum(limit, up))
    return gate / (1.0 + exp(0.0 - gate)) * up


def swiglu(arguments: Pointer, row: int, scratch: Pointer) -> None:
    args: SwigluArgs = arguments[0]
    out = args.out
    for i in range(0, out.width, LANES):
        count = out.width - i
        gate = load(at(args.x, row) + i, count, 0.0)
        up = load(at(args.x, row) + out.width + i, count, 0.0)
        store(at(out, row) + i, count, gated(gate, up, args.limit))


@helper
def _rotate(values: Pointer, table: Pointer, pairs: int, interleaved: int, direction: float) -> None:
    for i in range(0, pairs, LANES):
        count = pairs - i
        cos = load(table + i, count, 0.0)
        sin = load(table + pairs + i, count, 0.0) * direction
        if interleaved:
            low = values + 2 * i
            high = values + 2 * i + LANES
            a = load(low, 2 * count, 0.0)
            b = load(high, 2 * count - LANES, 0.0)
            x = evens(a, b)
            y = odds(a, b)
            x, y = x * cos - y * sin, y * cos + x * sin
            store(low, 2 * count, zip_low(x, y))
            store(high, 2 * count - LANES, zip_high(x, y))
        else:
            x = load(values + i, count, 0.0)
            y = load(values + pairs + i, count, 0.0)
            store(values + i, count, x * cos - y * sin)
            store(values + pairs + i, count, y * cos + x * sin)


class RopeArgs(NamedTuple):
    x: ArrayArg
    positions: Pointer
    table: ArrayArg
    interleaved: bool
    direction: float  # 1, or -1 for the inverse


def rope(arguments: Pointer, row: int, scratch: Pointer) -> None:
    args: RopeArgs = arguments[0]
    x = args.x
    for head in range(x.groups):
        _rotate(at(x, row, head), at(args.table, args.positions[row]), x.width // 2, args.interleaved, args.direction)


@helper
def at_slot(field: Array, slot: int) -> Pointer:
    return at(field, slot // field.groups, slot % field.groups)


class ReadArgs(NamedTuple):
    out: ArrayArg
    field: ArrayArg
    slots: Pointer


def read(arguments: Pointer, row: int, scratch: Pointer) -> None:
    args: ReadArgs = arguments[0]
    if args.slots[row] >= 0:
        copy(at(args.out, row), at_slot(args.field, args.slots[row]), args.out.width)


@helper
def _quantize(values: Pointer, scales: Pointer, x: Pointer, width: int) -> None:
    for block in range(cdiv(width, FP8_BLOCK)):
        columns = range(block * FP8_BLOCK, min(block * FP8_BLOCK + FP8_BLOCK, width), LANES)
        top = splat(1e-4)
        for i in columns:
            value = load(x + i, width - i, 0.0)
            top = maximum(maximum(value, 0.0 - value), top)
        largest_bits = np.float32(lane_max(top)).view(np.int32)
        exponent = ((largest_bits + 0x1FFFFF) >> 23) - 8  # as in `quantize_fp8`
        scales[block] = np.int32(exponent << 23).view(np.float32)
        for i in columns:
            store(values + i, width - i, load(x + i, width - i, 0.0) / scales[block])


class WriteArgs(NamedTuple):
    x: ArrayArg
    slots: Pointer
    field: ArrayArg
    scales: ArrayArg  # of an FP8 field
    has_norm: bool
    weight: Pointer
    bias: Pointer
    has_bias: bool
    eps: float
    positions: Pointer
    table: ArrayArg  # absent if nothing is rotated
    interleaved: bool


def write(arguments: Pointer, row: int, scratch: Pointer) -> None:
    """Norms a row, rotates it, and rounds it into its cache slot."""
    args: WriteArgs = arguments[0]
    x = args.x
    slot = args.slots[row]
    if slot < 0:
        return
    values = at(x, row)
    if args.has_norm:
        _norm(values, values, x.width, args.weight, args.bias, args.has_bias, args.eps)
    if args.table.rows:
        _rotate(values, at(args.table, args.positions[row]), args.table.width // 2, args.interleaved, 1.0)
    if is_fp8(args.field.data):
        _quantize(at_slot(args.field, slot), at_slot(args.scales, slot), values, x.width)
    else:
        copy(at_slot(args.field, slot), values, x.width)
