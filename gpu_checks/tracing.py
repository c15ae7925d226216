"""Runs a model on the meta device, and notes what it would launch."""

import ctypes
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kvbaton.kernels.block_weights import BlockWeight
from kvbaton.kernels.cards import Card
from kvbaton.kernels.triton.backend import TritonOps
from kvbaton.kernels.triton.common import triton
from kvbaton.kernels.triton.launch import Launcher
from kvbaton.kernels.triton.linear import Packed

_PACKED_PIECES = 2


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]
    options: dict[str, Any]

    @property
    def name(self) -> str:
        return self.kernel.__name__

    def compile(self) -> Any:
        """Compiles the kernel for the active driver, specialised just as a real launch would be."""
        return self.kernel.run(*self.arguments.values(), grid=self.grid, warmup=True, **self.options)


class TracingLauncher(Launcher):
    def __init__(self, card: Card, device: str = "meta") -> None:
        super().__init__(torch.device(device), card)
        self.launches: list[Launch] = []

    def run(self, kernel: Any, grid: tuple[int, ...], arguments: list[Any], options: dict[str, Any]) -> None:
        assert grid[0] > 0 and all(0 < size < 65536 for size in grid[1:]), f"CUDA refuses the grid {grid}"
        self.launches.append(Launch(kernel, grid, dict(zip(kernel.arg_names, arguments, strict=False)), options))

    def trace(self, function: Callable[[], object]) -> tuple[list[Launch], int]:
        """Returns a function's launches, and their number plus the number of its torch ops."""
        self.launches = []
        with _TorchOps() as torch_ops:
            function()
        return self.launches, len(self.launches) + torch_ops.count


class MetaOps(TritonOps):
    """Packs only a stack's first pieces. On the meta device, the others would just repeat their allocations."""

    def pack_pieces(
        self, pieces: Iterable[BlockWeight], members: int, outputs: int, bias: torch.Tensor | None = None
    ) -> Packed:
        return super().pack_pieces(islice(pieces, _PACKED_PIECES), members, outputs, bias)


class _TorchOps(TorchDispatchMode):
    """Counts the torch ops that would launch a kernel."""

    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not func.is_view and "empty" not in func.__name__ and "_unsafe_view" not in func.__name__
        return func(*args, **kwargs or {})


class _Driver:
    """Has as much of a Triton driver as compiling needs.

    Triton caches its kernels by device, so each kind of card gets a device number of its own.
    """

    def __init__(self, card: Card) -> None:
        self._capability = card.capability
        self.utils = triton.backends.nvidia.driver.CudaUtils()

    def get_current_device(self) -> int:
        return self._capability

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> Any:
        return triton.backends.compiler.GPUTarget("cuda", self._capability, 32)


@contextmanager
def compiling_for(card: Card) -> Iterator[None]:
    """Triton's C launchers are linked with an empty libcuda, so they can be built and loaded, though never called."""
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "libcuda.so.1"
        flags = sys.getdlopenflags()
        subprocess.run(["cc", "-shared", "-Wl,-soname,libcuda.so.1", "-o", library, "-x", "c", os.devnull], check=True)
        ctypes.CDLL(str(library))
        triton.knobs.nvidia.libcuda_path = folder
        for cached in triton.backends.nvidia.driver.libcuda_dirs, triton.backends.nvidia.driver.library_dirs:
            cached.cache_clear()
        sys.setdlopenflags(os.RTLD_LAZY)
        try:
            triton.runtime.driver.set_active(_Driver(card))
            yield
        finally:
            sys.setdlopenflags(flags)


def build_launcher(compiled: Any) -> None:
    triton.backends.nvidia.driver.CudaLauncher(compiled.src, compiled.metadata)
