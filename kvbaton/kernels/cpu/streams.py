"""These kernels compute hyper-connections, whose residual is several streams. A task is a row."""

from typing import NamedTuple

from kvbaton.kernels.cpu.arguments import ArrayArg, at
from kvbaton.kernels.cpu.simd import LANES, Pointer, exponentials, fma, helper, largest, load, sigmoid, splat, store


@helper
def _gates(out: Pointer, logits: Pointer, count: int, factor: float, offset: float) -> None:
    for i in range(0, count, LANES):
        store(out + i, count - i, fma(sigmoid(load(logits + i, count - i, 0.0)), factor, offset))


class CollapseArgs(NamedTuple):
    out: ArrayArg
    streams: ArrayArg
    logits: ArrayArg
    eps: float


def collapse_streams(arguments: Pointer, row: int, gates: Pointer) -> None:
    args: CollapseArgs = arguments[0]
    out = args.out
    streams = args.streams
    _gates(gates, at(args.logits, row), streams.groups, 1.0, args.eps)
    for i in range(0, out.width, LANES):
        total = splat(0.0)
        for stream in range(streams.groups):
            total = fma(load(at(streams, row, stream) + i, out.width - i, 0.0), gates[stream], total)
        store(at(out, row) + i, out.width - i, total)


@helper
def _normalize(matrix: Pointer, count: int, vector_step: int, step: int, eps: float) -> None:
    """Divides each row or each column by its sum. The two steps say which."""
    for vector in range(count):
        cells = matrix + vector * vector_step
        total = eps
        for i in range(count):
            total += cells[i * step]
        inverse = 1 / total
        for i in range(count):
            cells[i * step] *= inverse


@helper
def _sinkhorn(mix: Pointer, logits: Pointer, count: int, iterations: int, eps: float) -> None:
    for start in range(0, count * count, count):
        total = exponentials(mix + start, logits + start, count, largest(logits + start, count), 1.0)
        for i in range(start, start + count):
            mix[i] = mix[i] / total + eps
    for iteration in range(iterations):
        if iteration:
            _normalize(mix, count, count, 1, eps)
        _normalize(mix, count, 1, count, eps)


class MixArgs(NamedTuple):
    out: ArrayArg
    streams: ArrayArg
    update: ArrayArg
    logits: ArrayArg
    iterations: int
    eps: float


def mix_streams(arguments: Pointer, row: int, scratch: Pointer) -> None:
    args: MixArgs = arguments[0]
    out = args.out
    count = out.groups
    gates = scratch
    mix = scratch + out.groups
    _gates(gates, at(args.logits, row), count, 2.0, 0.0)
    _sinkhorn(mix, at(args.logits, row) + count, count, args.iterations, args.eps)
    for i in range(0, out.width, LANES):
        left = out.width - i
        for target in range(count):
            total = load(at(args.update, row) + i, left, 0.0) * gates[target]
            for source in range(count):
                stream = load(at(args.streams, row, source) + i, left, 0.0)
                total = fma(stream, mix[source * count + target], total)
            store(at(out, row, target) + i, left, total)
