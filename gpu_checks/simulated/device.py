"""Puts a simulated H100 in the place of torch's CUDA device, in all the threads of this process.

The engine runs with `--device cuda`, and takes its real CUDA branches. Tensors have real values, and Triton's
interpreter runs the kernels. The simulation is strict wherever a real card might let a mistake pass by luck:

- New memory is full of poison, and work runs only when the host waits for it, or another rank does.
- A capture runs nothing. A replay runs the captured work on the same memory, and none of the model's Python.
- A wait or a host copy during a capture is a fault. So is a host tensor in an op or a kernel, and a freed tensor in
  a graph.

It knows nothing of time, of races between a kernel's programs, or of the inside of NCCL, UCX and the driver.
"""

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves

from gpu_checks.simulated.card import Card, caller
from gpu_checks.simulated.collectives import Collectives
from gpu_checks.simulated.driver import CAPABILITY, NAME, Driver
from gpu_checks.simulated.streams import DeviceFault, Graph, GraphPool, Stream
from gpu_checks.simulated.tensors import DeviceOpsMode, DeviceTensor, HostDataMode, allocations_of, hosts_of
from kvbaton.engine import hardware
from kvbaton.engine.distributed import mesh

_GRID_LIMIT = 65536  # of a grid's later dimensions
# These are from c10's `DeviceType`, and the mangled name of `c10::impl::device_guard_impl_registry`.
_CPU_TYPE = 0
_CUDA_TYPE = 1
_GUARD_REGISTRY = "_ZN3c104impl26device_guard_impl_registryE"


@contextmanager
def _idle_device_guard() -> Iterator[None]:
    """torch's C++ selects a tensor's device before it indexes. It gets the CPU's guard, which does nothing."""
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    guards = (ctypes.c_void_p * (_CUDA_TYPE + 1)).in_dll(library, _GUARD_REGISTRY)
    real_guard = guards[_CUDA_TYPE]
    guards[_CUDA_TYPE] = guards[_CPU_TYPE]
    try:
        yield
    finally:
        guards[_CUDA_TYPE] = real_guard


class _CudaStream:
    card: Card

    def __init__(self, device: torch.device | None = None, stream: Stream | None = None) -> None:
        self.stream = stream or self.card.new_stream()

    def record_event(self) -> SimpleNamespace:
        return SimpleNamespace(synchronize=partial(self.card.wait_for, self.stream, self.stream.num_queued, "event"))


class _CudaGraph(Graph):
    card: Card

    def replay(self) -> None:
        self.card.replay(self)


def _cuda_functions(card: Card) -> dict[str, Any]:
    """Returns the simulation of each function of `torch.cuda` that kvbaton and its checks call."""
    memory = card.memory
    stream_class = type("Stream", (_CudaStream,), {"card": card})  # libraries name these two in their annotations
    graph_class = type("CUDAGraph", (_CudaGraph,), {"card": card})
    return {
        "_lazy_init": lambda: None,
        "is_available": lambda: True,
        "set_device": lambda device: None,
        "current_device": lambda: 0,
        "get_device_capability": lambda: CAPABILITY,
        "get_device_name": lambda: NAME,
        "mem_get_info": lambda device: (memory.capacity - memory.reserved, memory.capacity),
        "memory_reserved": lambda device: memory.reserved,
        "memory_allocated": lambda device: memory.allocated,
        "empty_cache": memory.empty_cache,
        "cudart": lambda: SimpleNamespace(cudaHostRegister=card.pinned.register),
        "Stream": stream_class,
        "current_stream": lambda: stream_class(stream=card.stream),
        "stream": lambda chosen: card.using_stream(chosen.stream),
        "synchronize": card.synchronize,
        "set_sync_debug_mode": lambda mode: setattr(card, "warns_of_waits", mode == "warn"),
        "is_current_stream_capturing": lambda: card.is_capturing,
        "CUDAGraph": graph_class,
        "graph_pool_handle": GraphPool,
        "graph": lambda graph, pool=None, capture_error_mode="global": card.capturing(graph, pool),
    }


def _interpret_triton() -> Any:
    """Returns `Launcher`. Triton reads the setting as it is imported, and the engine refuses it beside a GPU."""
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        backend = import_module("kvbaton.kernels.triton.backend")
        import_module("triton.experimental.gluon")  # which the first launch would import
    if not import_module("kvbaton.kernels.triton.common").INTERPRETED:
        raise RuntimeError("the simulated device must be installed before Triton is imported")
    return backend.Launcher


def _patch_launches(card: Card) -> Any:
    launcher_class = _interpret_triton()
    interpret = launcher_class.run
    turn = threading.Lock()  # all the launchers share one interpreter

    def run(launcher: Any, kernel: Any, grid: tuple[int, ...], arguments: list[Any], options: dict[str, Any]) -> None:
        if launcher.device.type != "cuda":
            with turn:
                return interpret(launcher, kernel, grid, arguments, options)
        if any(isinstance(each, Tensor) and not isinstance(each, DeviceTensor) for each in tree_leaves(arguments)):
            raise DeviceFault(f"the kernel {kernel.__name__} is given a host tensor, at {caller()}")
        if max(grid[1:], default=0) >= _GRID_LIMIT:
            raise DeviceFault(f"CUDA refuses the grid {grid} of {kernel.__name__}")
        if not card.is_capturing:
            card.eager_kernels.append(kernel.__name__)
        host_arguments = hosts_of(arguments)

        def work() -> None:
            if card.runs_kernels:
                with turn:
                    kernel[grid](*host_arguments, **options)

        return card.launch(work, allocations_of(arguments))

    return mock.patch.object(launcher_class, "run", run)


def _patch_collectives(card: Card) -> list[Any]:
    nccl = Collectives(card, mesh.all_gather_single)
    replacements = {"init_process_group": nccl.init_process_group, "all_to_all_single": nccl.all_to_all}
    return [
        mock.patch.multiple(dist, isend=nccl.isend, recv=nccl.recv, **replacements),
        mock.patch.object(mesh, "all_gather_single", nccl.all_gather),
    ]


def _patch_threads(card: Card) -> Any:
    """torch's modes belong to one thread, so each new thread enters its own."""
    start = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    def start_with_modes(thread: threading.Thread) -> None:
        if thread.name == Stream.THREAD_NAME:
            return start(thread)
        with DeviceOpsMode(card), HostDataMode(card):
            return start(thread)

    return mock.patch.object(threading.Thread, "_bootstrap_inner", start_with_modes)


@contextmanager
def simulated_device(capacity: int = 64 << 20) -> Iterator[Card]:
    """Yields the card, which has `capacity` bytes. Each process has a card of its own, as `cuda:0`."""
    card = Card(capacity)
    with_driver = SimpleNamespace(**vars(ctypes) | {"CDLL": lambda name: Driver(capacity)})
    patches = [
        _patch_launches(card),
        *_patch_collectives(card),
        _patch_threads(card),
        mock.patch.multiple(torch.cuda, **_cuda_functions(card)),
        mock.patch.object(hardware, "ctypes", with_driver),
        # The pool is really in host memory, so UCX writes to it, and as on a card it does so outside any stream.
        mock.patch("kvbaton.transport.nixl._memory_type", lambda gpu: "DRAM"),
    ]
    with ExitStack() as stack:
        for context in (_idle_device_guard(), *patches, DeviceOpsMode(card), HostDataMode(card)):
            stack.enter_context(context)
        yield card
