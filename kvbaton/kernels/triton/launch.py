"""Allocates outputs, launches kernels, and captures them in CUDA graphs."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from kvbaton.kernels.cards import Card
from kvbaton.kernels.ops import Cache, Rotation, Scaled
from kvbaton.kernels.triton.common import INTERPRETED, Quantized, Rope, View, tl
from kvbaton.kernels.triton.tiling import tiling_for

NUM_COUNTERS = 1 << 21
_REGISTERS = 65536  # of an SM


def view(tensor: Any) -> Any:
    if isinstance(tensor, Tensor) and tensor.ndim > 1:
        return View(tensor, tensor.stride(0), tensor.stride(1) if tensor.ndim > 2 else 0)
    return tensor


def quantized(cache: Cache) -> Quantized:
    return Quantized(*map(view, cache)) if isinstance(cache, Scaled) else Quantized(view(cache), view(None))


def values_of(cache: Cache) -> Tensor:
    return cache.values if isinstance(cache, Scaled) else cache


def constants(*values: Any) -> list[Any]:
    """For the fields of a tuple that a kernel is compiled for."""
    return [tl.constexpr(value) for value in values]


def rope_of(rotation: Rotation | None) -> Rope | None:
    return rotation and Rope(view(rotation.table), *constants(rotation.table.shape[1] // 2, rotation.interleaved))


class Launcher:
    def __init__(self, device: torch.device, card: Card) -> None:
        self.device = device
        self.card = card
        self.tiling = tiling_for(card)
        # For `is_last`. Every kernel leaves them at zero, and only the step's stream uses them, so one set will do.
        self._counters = torch.zeros(NUM_COUNTERS, dtype=torch.int32, device=device)
        self._graph_memory = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        self._graph_results: dict[tuple[Any, ...], Tensor] = {}
        # The interpreter keeps its state in globals, and checksums are taken on other threads.
        self._turn: AbstractContextManager[Any] = threading.Lock() if INTERPRETED else nullcontext()

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def counters(self, count: int) -> Tensor:
        assert count <= NUM_COUNTERS, f"a launch needs {count} counters"
        return self._counters

    def __call__(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        # Told nothing, ptxas spills a few registers to fit another program on an SM.
        options.setdefault("maxnreg", min(255, _REGISTERS // (32 * options.get("num_warps", 4))))
        options["enable_fp_fusion"] = False
        self.run(kernel, grid, [view(arg) for arg in args], options)

    def run(self, kernel: Any, grid: tuple[int, ...], arguments: list[Any], options: dict[str, Any]) -> None:
        with self._turn:
            kernel[grid](*arguments, **options)

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """The first call is eager, which loads the kernels. Graphs share memory, so results are copied out."""
        if self._graph_memory is None:
            return function
        graph, results = torch.cuda.CUDAGraph(), list[Tensor]()

        def replay() -> Tensor:
            if results:
                graph.replay()
                return results[0].clone()
            eager = function()
            results.append(self._room_for(eager))
            with torch.cuda.graph(graph, self._graph_memory, capture_error_mode="thread_local"):
                results[0].copy_(function())
            return eager

        return replay

    def _room_for(self, result: Tensor) -> Tensor:
        """Graphs are captured largest first, so all those with one kind of result share the first one's room."""
        kind = (result.dtype, *result.shape[1:])
        if kind not in self._graph_results or len(self._graph_results[kind]) < len(result):
            self._graph_results[kind] = self.empty(*result.shape, dtype=result.dtype)
        return self._graph_results[kind][: len(result)]
