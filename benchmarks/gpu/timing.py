"""How the GPU checks time things."""

import os
import sys
import time
from collections.abc import Callable

import torch

from kvbaton.kernels.quantization import FP8
from kvbaton.kernels.triton.common import INTERPRETED, triton

Figures = dict[str, object]
DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
IS_SIMULATED = bool(INTERPRETED) and DEVICE == "cuda"


def python_module(name: str) -> list[str]:
    """Returns the command that runs a module on the same kind of device as this process."""
    return [sys.executable, "-m", *(["gpu_checks.simulated"] if IS_SIMULATED else []), name]


def seconds(function: Callable[[], object]) -> float:
    """On a GPU, the median replay of a graph, with the L2 cache flushed in between."""
    began = time.perf_counter()
    function()
    if DEVICE == "cpu":
        return time.perf_counter() - began
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    if IS_SIMULATED:
        graph.replay()
        torch.cuda.synchronize()
        return time.perf_counter() - began
    return float(triton.testing.do_bench(graph.replay, return_mode="median")) / 1000


def ceilings(has_fp8: bool) -> dict[str, float]:
    """Bytes a second of a copy, read and written; FLOP/s of torch's own products."""
    side = 64 if INTERPRETED else 8192
    source, target = torch.zeros(2, 4 * side, side, device=DEVICE)
    x, one = torch.randn(side, side, device=DEVICE).bfloat16(), torch.ones((), device=DEVICE)
    rates = {"copy": 2 * source.nbytes / seconds(lambda: target.copy_(source))}
    rates["bfloat16"] = 2 * side**3 / seconds(lambda: x @ x.T)
    if has_fp8:
        small = x.to(FP8)
        rates["fp8"] = 2 * side**3 / seconds(lambda: torch._scaled_mm(small, small.T, one, one, out_dtype=x.dtype))
    return rates


def microseconds_by_kernel(function: Callable[[], object]) -> dict[str, float]:
    """On the device, over one eager call."""
    activity = torch.profiler.ProfilerActivity.CPU if INTERPRETED else torch.profiler.ProfilerActivity.CUDA
    with torch.profiler.profile(activities=[activity]) as profile:
        function()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
    return {event.key[:60]: event.device_time_total for event in profile.key_averages() if event.device_time_total}
