"""These kernels weigh a row's values by functions of the same row. A task is a row."""

from typing import NamedTuple

import numpy as np

from kvbaton.kernels.cpu.arguments import ArrayArg, at
from kvbaton.kernels.cpu.simd import (
    LANES,
    Pointer,
    Vector,
    choose_above,
    exponentials,
    fma,
    helper,
    lane_sum,
    largest,
    load,
    maximum,
    sigmoid,
    splat,
    store,
)


@helper
def _dot(a: Pointer, b: Pointer, width: int) -> float:
    total = splat(0.0)
    for i in range(0, width, LANES):
        total = fma(load(a + i, width - i, 0.0), load(b + i, width - i, 0.0), total)
    return lane_sum(total)


@helper
def _inverse_rms(x: Pointer, width: int, eps: float) -> float:
    inverse: float = 1 / np.sqrt(_dot(x, x, width) / width + eps)
    return inverse


class GateArgs(NamedTuple):
    out: ArrayArg
    x: ArrayArg
    logits: ArrayArg
    has_norm: bool
    weight: Pointer
    eps: float


def gate_heads(arguments: Pointer, row: int, scratch: Pointer) -> None:
    args: GateArgs = arguments[0]
    width = args.x.width
    for head in range(args.x.groups):
        x = at(args.x, row, head)
        scale = _inverse_rms(x, width, args.eps) if args.has_norm else 1.0
        for i in range(0, width, LANES):
            value = load(x + i, width - i, 0.0)
            if args.has_norm:
                value = value * scale * load(args.weight + i, width - i, 0.0)
            gate = sigmoid(load(at(args.logits, row) + head * width + i, width - i, 0.0))
            store(at(args.out, row) + head * width + i, width - i, value * gate)


class BlendArgs(NamedTuple):
    out: ArrayArg
    vectors: ArrayArg
    query: Pointer
    eps: float


def blend(arguments: Pointer, row: int, shares: Pointer) -> None:
    args: BlendArgs = arguments[0]
    count = args.vectors.groups
    width = args.out.width
    for number in range(count):
        vector = at(args.vectors, row, number)
        shares[number] = _dot(vector, args.query, width) * _inverse_rms(vector, width, args.eps)
    total_share = exponentials(shares, shares, count, largest(shares, count), 1.0)
    for i in range(0, width, LANES):
        total = splat(0.0)
        for number in range(count):
            total = fma(load(at(args.vectors, row, number) + i, width - i, 0.0), shares[number], total)
        store(at(args.out, row) + i, width - i, total / total_share)


@helper
def _soft_clamp(x: Vector, limit: float) -> Vector:
    """Computes `limit * tanh(x / limit)`. Near zero it takes a series, since the difference there would lose digits."""
    t = x / limit
    square = t * t
    series = fma(fma(fma(fma(square, 62 / 2835, -17 / 315), square, 2 / 15), square, -1 / 3), square, 1.0)
    return choose_above(maximum(t, 0.0 - t), 0.25, fma(sigmoid(t + t), 2.0, -1.0) * limit, x * series)


class SituArgs(NamedTuple):
    out: ArrayArg
    x: ArrayArg
    gate_limit: float
    up_limit: float


def situ(arguments: Pointer, row: int, scratch: Pointer) -> None:
    args: SituArgs = arguments[0]
    width = args.out.width
    for i in range(0, width, LANES):
        gate = load(at(args.x, row) + i, width - i, 0.0)
        up = load(at(args.x, row) + width + i, width - i, 0.0)
        value = _soft_clamp(gate, args.gate_limit) * sigmoid(gate) * _soft_clamp(up, args.up_limit)
        store(at(args.out, row) + i, width - i, value)
