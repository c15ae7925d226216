"""Hyper-connections: a residual of several streams. A task is a row."""

from kvbaton.kernels.cpu.compiler import at
from kvbaton.kernels.cpu.simd import LANES, Pointer, exponentials, fma, helper, largest, load, sigmoid, splat, store


@helper
def _gates(out: Pointer, logits: Pointer, count: int, gain: float, offset: float) -> None:
    for i in range(0, count, LANES):
        store(out + i, count - i, fma(sigmoid(load(logits + i, count - i, 0.0)), gain, offset))


def collapse_streams(args: Pointer, row: int, gates: Pointer) -> None:
    out, streams, logits, eps = args[0]
    _gates(gates, at(logits, row), streams.groups, 1.0, eps)
    for i in range(0, out.width, LANES):
        total = splat(0.0)
        for stream in range(streams.groups):
            total = fma(load(at(streams, row, stream) + i, out.width - i, 0.0), gates[stream], total)
        store(at(out, row) + i, out.width - i, total)


@helper
def _normalize(matrix: Pointer, count: int, line_step: int, step: int, eps: float) -> None:
    """Divide each row, or each column, by its sum."""
    for line in range(count):
        cells, total = matrix + line * line_step, eps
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


def mix_streams(args: Pointer, row: int, scratch: Pointer) -> None:
    out, streams, update, logits, iterations, eps = args[0]
    count, gates, mix = out.groups, scratch, scratch + out.groups
    _gates(gates, at(logits, row), count, 2.0, 0.0)
    _sinkhorn(mix, at(logits, row) + count, count, iterations, eps)
    for i in range(0, out.width, LANES):
        left = out.width - i
        for target in range(count):
            total = load(at(update, row) + i, left, 0.0) * gates[target]
            for source in range(count):
                total = fma(load(at(streams, row, source) + i, left, 0.0), mix[source * count + target], total)
            store(at(out, row, target) + i, left, total)
