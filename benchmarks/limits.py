"""What this machine can do at best, on all its cores: read memory, and multiply and add float32."""

import time
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

import torch

from benchmarks.servers import Peers, show
from kvbaton.engine.hardware import num_cores
from kvbaton.kernels.cpu.compiler import at
from kvbaton.kernels.cpu.launch import Launcher
from kvbaton.kernels.cpu.panels import HAS_AVX512
from kvbaton.kernels.cpu.simd import LANES, Pointer, fma, lane_sum, load, prefetch, splat

_STEPS = 20_000_000
_CHAINS = 12 if HAS_AVX512 else 6  # as many as the registers hold


def _read(args: Pointer, task: int, scratch: Pointer) -> None:
    out, x = args[0]
    total = splat(0.0)
    for i in range(0, x.width, LANES):
        for stream in range(x.groups):
            prefetch(at(x, task, stream) + i + 256, 1)
            total = total + load(at(x, task, stream) + i, LANES, 0.0)
    out[task] = lane_sum(total)


def _multiply(args: Pointer, task: int, scratch: Pointer) -> None:
    (out,) = args[0]
    x = splat(out[task])
    a, b, c, d, e, f = x + 1, x + 2, x + 3, x + 4, x + 5, x + 6
    g, h, i, j, k, m = x - 1, x - 2, x - 3, x - 4, x - 5, x - 6
    for _ in range(_STEPS):
        a, b, c, d, e, f = fma(x, x, a), fma(x, x, b), fma(x, x, c), fma(x, x, d), fma(x, x, e), fma(x, x, f)
        if _CHAINS > 6:
            g, h, i, j, k, m = fma(x, x, g), fma(x, x, h), fma(x, x, i), fma(x, x, j), fma(x, x, k), fma(x, x, m)
    out[task] = lane_sum(a + b + c + d + e + f + g + h + i + j + k + m)


class Limits(NamedTuple):
    """Each trial's rate, a second."""

    bytes: list[float]
    flops: list[float]


def _rates(amount: float, run: Callable[[], None]) -> list[float]:
    rates = []
    for _ in range(21):
        began = time.perf_counter()
        run()
        rates.append(amount / (time.perf_counter() - began))
    return rates


def measure_limits() -> Limits:
    threads = num_cores()
    launcher, memory = Launcher(threads), torch.ones(threads, 4, 2**25 // threads + 256)
    operations = 2 * LANES * _CHAINS * _STEPS * threads
    return Limits(
        bytes=_rates(memory.nbytes, lambda: launcher.launch(_read, threads, torch.zeros(threads), memory)),
        flops=_rates(operations, lambda: launcher.launch(_multiply, threads, torch.ones(threads))),
    )


def show_limits(limits: Limits) -> None:
    for title, rates in ("memory read, GB/s", limits.bytes), ("float32, GFLOP/s", limits.flops):
        show(f"Limit: {title}", f"{median(rates) / 1e9:.1f} (best {max(rates) / 1e9:.1f})")


def limits(peers: Peers) -> None:
    show_limits(measure_limits())
