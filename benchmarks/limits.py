"""What this machine can do at best, on all its cores: read memory, and multiply and add each type."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from benchmarks.servers import Peers, show
from kvbaton.engine.hardware import num_cores
from kvbaton.kernels.cpu import squeeze
from kvbaton.kernels.cpu.arena import Arena
from kvbaton.kernels.cpu.arguments import ArrayArg, at
from kvbaton.kernels.cpu.dot import DOTS, runnable_instruction_sets
from kvbaton.kernels.cpu.launch import Launcher
from kvbaton.kernels.cpu.panels import PLANES, PREFETCH_BYTES, SQUEEZES
from kvbaton.kernels.cpu.simd import LANES, Pointer, lane_sum, lanes_at, load, prefetch, splat
from kvbaton.kernels.cpu.words import HAS_AVX512, HAS_INT16_PAIRS, multiply_add, sums_of

PRODUCTS = ("float32", "bfloat16")
BFLOAT16_WEIGHT_BYTES = squeeze.BITS / 8 if SQUEEZES else 2
CACHE_ITEM_BYTES = 2
_SCREENING = "int16" if HAS_INT16_PAIRS else "float32"
_STEPS = 10_000_000
_CHAINS = 16 if HAS_AVX512 else 6  # enough to hide their latency
_BYTE_DOT = DOTS[runnable_instruction_sets()[0]]


class Work(NamedTuple):
    """For one token."""

    flops: float
    screening_flops: float  # of index scores, which are counted apart because they are in int16
    # These two are read from memory.
    weight_bytes: float
    cache_bytes: float

    def with_int8_cache(self, weight_bytes: float) -> "Work":
        """The cache's scales and its wider RoPE keys are left out, which can only lower a share of the limit."""
        return self._replace(weight_bytes=weight_bytes, cache_bytes=self.cache_bytes / CACHE_ITEM_BYTES)


class _ReadArgs(NamedTuple):
    out: Pointer
    x: ArrayArg


def _read(arguments: Pointer, task: int, scratch: Pointer) -> None:
    """Reads memory as a matmul reads its weights."""
    out = arguments[0].out
    x = arguments[0].x
    total = splat(0.0)
    for i in range(0, x.width, LANES):
        for plane in range(x.groups):
            prefetch(at(x, task, plane) + i + PREFETCH_BYTES // 4, 1)
            total = total + load(at(x, task, plane) + i, LANES, 0.0)
    out[task] = lane_sum(total)


@intrinsic
def _run_chains(typing: Any, memory: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        dot = _BYTE_DOT(builder, largest_code=15)
        of_bytes = memory.dtype == types.int8
        kind = dot.words if of_bytes else sums_of(memory.dtype)
        vectors = lanes_at(builder, args[0], kind.element, kind.count)
        places = [builder.gep(vectors, [cgutils.intp_t(i)]) for i in range(_CHAINS)]
        sums = [cgutils.alloca_once_value(builder, builder.load(place, align=4)) for place in places]
        with cgutils.for_range(builder, cgutils.intp_t(_STEPS)):
            for total in sums:
                value = builder.load(total)  # is a factor too, so that no product can be taken out of the loop
                if of_bytes:
                    builder.store(dot.add_products(value, [value], [value]), total)
                else:
                    builder.store(multiply_add(builder, memory.dtype, value, value, value), total)
        for total, place in zip(sums, places, strict=True):
            builder.store(builder.load(total), place, align=4)

    return types.void(memory), emit


class _MultiplyArgs(NamedTuple):
    sums: ArrayArg


def _multiply(arguments: Pointer, task: int, scratch: Pointer) -> None:
    _run_chains(at(arguments[0].sums, task))


class Limits(NamedTuple):
    """Each trial's rate, a second."""

    bytes: list[float]
    flops: dict[str, list[float]]

    def seconds_to_multiply(self, work: Work, products: str) -> float:
        screening = "int8" if products == "int8" else _SCREENING
        return work.flops / median(self.flops[products]) + work.screening_flops / median(self.flops[screening])

    def seconds_to_read(self, work: Work) -> float:
        return (work.weight_bytes + work.cache_bytes) / median(self.bytes)

    def show_share(self, title: str, work: Work, tokens_per_s: float, products: str, of_memory: bool) -> None:
        limit = "memory" if of_memory else "arithmetic"
        seconds = self.seconds_to_read(work) if of_memory else self.seconds_to_multiply(work, products)
        show(f"{title}: share of the {limit} limit", f"{seconds * tokens_per_s:.0%}")


def _rates(amount: float, run: Callable[[], None]) -> list[float]:
    rates = []
    for _ in range(21):
        began = time.perf_counter()
        run()
        rates.append(amount / (time.perf_counter() - began))
    return rates


def measure_limits() -> Limits:
    threads = num_cores()
    shape = (threads, PLANES, 2**27 // (threads * PLANES) + 256)
    launcher, memory = Launcher(threads), torch.from_numpy(Arena().zeros(shape, np.dtype(np.float32))).fill_(1)
    flops = {}
    for name in dict.fromkeys((*PRODUCTS, _SCREENING, "int8")):
        lanes = _BYTE_DOT.lanes if name == "int8" else LANES
        sums = torch.zeros(threads, _CHAINS * lanes).view(getattr(torch, name))
        operations = 2 * sums.numel() * _STEPS
        flops[name] = _rates(operations, partial(launcher.launch, _multiply, threads, _MultiplyArgs(sums)))
    read = partial(launcher.launch, _read, threads, _ReadArgs(out=torch.zeros(threads), x=memory))
    return Limits(_rates(memory.nbytes, read), flops)


def show_limits(limits: Limits) -> None:
    titled = {"memory read, GB/s": limits.bytes} | {f"{name}, GFLOP/s": rates for name, rates in limits.flops.items()}
    for title, rates in titled.items():
        show(f"Limit: {title}", f"{median(rates) / 1e9:.1f} (best {max(rates) / 1e9:.1f})")


def limits(peers: Peers) -> None:
    show_limits(measure_limits())
