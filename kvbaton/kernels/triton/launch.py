"""Allocates outputs, launches kernels, and captures them in CUDA graphs."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from kvbaton.kernels.cards import Card
from kvbaton.kernels.operands import Cache, Rotation, Scaled
from kvbaton.kernels.triton.common import INTERPRETED, Rope, ScaledView, View, tl
from kvbaton.kernels.triton.tiling import tiling_for

NUM_COUNTERS = 1 << 21
_REGISTERS = 65536  # of an SM


def view(tensor: Any) -> Any:
    """Gives a tensor of several dimensions its strides, and leaves any other argument as it is."""
    if isinstance(tensor, Tensor) and tensor.ndim > 1:
        return View(tensor, tensor.stride(0), tensor.stride(1) if tensor.ndim > 2 else 0)
    return tensor


def scaled_view(cache: Cache) -> ScaledView:
    if isinstance(cache, Scaled):
        return ScaledView(elements=view(cache.values), scales=view(cache.scales))
    return ScaledView(elements=view(cache), scales=None)


def values_of(cache: Cache) -> Tensor:
    return cache.values if isinstance(cache, Scaled) else cache


def addend(residual: Tensor | None) -> Tensor | None:
    """Returns None for `DeviceOps.zero`, which adds nothing."""
    return residual if residual is not None and residual.ndim else None


def constants(**values: Any) -> dict[str, Any]:
    """Marks those fields of a named tuple as values that the kernel is compiled for."""
    return {name: tl.constexpr(value) for name, value in values.items()}


def rope_of(rotation: Rotation | None) -> Rope | None:
    if rotation is None:
        return None
    pairs = rotation.table.shape[1] // 2
    return Rope(view(rotation.table), **constants(PAIRS=pairs, INTERLEAVED=rotation.interleaved))


class Launcher:
    def __init__(self, device: torch.device, card: Card) -> None:
        self.device = device
        self.card = card
        self.tiling = tiling_for(card)
        # `is_last` counts in these. One set will do, since every kernel leaves them at zero and only
        # the step's stream uses them.
        self._counters = torch.zeros(NUM_COUNTERS, dtype=torch.int32, device=device)
        self._graph_memory = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        # torch refuses to capture into a memory pool whose graphs are all gone, as they may be after
        # a weight update. So the first graph is kept for good.
        self._first_graph: torch.cuda.CUDAGraph | None = None
        self._graph_results: dict[tuple[Any, ...], Tensor] = {}
        # The interpreter keeps its state in globals, and checksums are taken on other threads.
        self._turn: AbstractContextManager[Any] = threading.Lock() if INTERPRETED else nullcontext()

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def empty_sum(self, residual: Tensor | None, *shape: int) -> Tensor:
        """Allocates a result, which has the type of its residual."""
        return self.empty(*shape, dtype=torch.float32 if residual is None else residual.dtype)

    def counters(self, count: int) -> Tensor:
        assert count <= NUM_COUNTERS, f"a launch needs {count} counters"
        return self._counters

    def __call__(self, kernel: Any, grid: tuple[int, ...], **named: Any) -> None:
        """Takes all of the kernel's arguments by name, and Triton's options such as `num_warps`."""
        arguments = [view(named.pop(name)) for name in kernel.arg_names]
        options = named
        # Without `maxnreg`, ptxas spills a few registers to fit another program on an SM.
        threads = 32 * options.get("num_warps", 4)
        options.setdefault("maxnreg", min(255, _REGISTERS // threads))
        options["enable_fp_fusion"] = False
        self.run(kernel, grid, arguments, options)

    def run(self, kernel: Any, grid: tuple[int, ...], arguments: list[Any], options: dict[str, Any]) -> None:
        with self._turn:
            kernel[grid](*arguments, **options)

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """The first call is eager, which loads the kernels. Graphs share memory, so a result is
        copied.
        """
        if self._graph_memory is None:
            return function
        graph = torch.cuda.CUDAGraph()
        results = list[Tensor]()

        def replay() -> Tensor:
            if results:
                graph.replay()
                return results[0].clone()
            eager = function()
            results.append(self._room_for(eager))
            with torch.cuda.graph(graph, self._graph_memory, capture_error_mode="thread_local"):
                results[0].copy_(function())
            self._first_graph = self._first_graph or graph
            return eager

        return replay

    def _room_for(self, result: Tensor) -> Tensor:
        """Graphs are captured largest first, so those with one kind of result share the first one's
        room.
        """
        kind = (result.dtype, *result.shape[1:])
        if kind not in self._graph_results or len(self._graph_results[kind]) < len(result):
            self._graph_results[kind] = self.empty(*result.shape, dtype=result.dtype)
        return self._graph_results[kind][: len(result)]
