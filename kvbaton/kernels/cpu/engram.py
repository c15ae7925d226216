"""This kernel adds Engram's value to the streams. A task is a row."""

from typing import NamedTuple

import numpy as np

from kvbaton.kernels.cpu.arguments import ArrayArg, at
from kvbaton.kernels.cpu.simd import LANES, Pointer, Vector, fma, helper, lane_sum, load, sigmoid, splat, store
from kvbaton.kernels.operands import LEAST_MATCH


@helper
def _gate(stream: Pointer, key: Pointer, weight: Pointer, width: int, eps: float) -> Vector:
    products = splat(0.0)
    stream_squares = splat(0.0)
    key_squares = splat(0.0)
    for i in range(0, width, LANES):
        x = load(stream + i, width - i, 0.0)
        y = load(key + i, width - i, 0.0)
        products = fma(x * y, load(weight + i, width - i, 0.0), products)
        stream_squares = fma(x, x, stream_squares)
        key_squares = fma(y, y, key_squares)
    stream_rms = np.sqrt(lane_sum(stream_squares) / width + eps)
    key_rms = np.sqrt(lane_sum(key_squares) / width + eps)
    match = lane_sum(products) / (stream_rms * key_rms * np.sqrt(width))
    root = np.sqrt(LEAST_MATCH if abs(match) < LEAST_MATCH else abs(match))
    return sigmoid(splat(-root if match < 0 else root))


class AddGatedArgs(NamedTuple):
    out: ArrayArg
    streams: ArrayArg
    keys: ArrayArg
    value: ArrayArg
    weight: ArrayArg
    eps: float


def add_gated(arguments: Pointer, row: int, scratch: Pointer) -> None:
    args: AddGatedArgs = arguments[0]
    width = args.out.width
    value = at(args.value, row)
    for number in range(args.out.groups):
        stream = at(args.streams, row, number)
        gate = _gate(stream, at(args.keys, row, number), at(args.weight, number), width, args.eps)
        for i in range(0, width, LANES):
            total = fma(load(value + i, width - i, 0.0), gate, load(stream + i, width - i, 0.0))
            store(at(args.out, row, number) + i, width - i, total)
