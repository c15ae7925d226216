"""Compiles a kernel to a C function for each combination of argument types, and caches those on disk."""

import hashlib
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numba
import torch
from filelock import FileLock
from numba import types

from kvbaton.kernels.cpu.simd import Pointer, helper
from kvbaton.paths import cache_folder

Kernel = Callable[[Pointer, int, Pointer], None]
Variant = tuple[Any, ...]  # a kernel, then for each argument its Python type, or its dtype and whether it has rows

_ELEMENTS = {
    torch.float32: types.float32,
    torch.bfloat16: types.uint16,
    torch.float8_e4m3fn: types.uint8,
    torch.int8: types.int8,
    torch.int32: types.int32,
    torch.int64: types.int64,
}


class Array(NamedTuple):
    """How a kernel sees a `[rows, width]` or `[rows, groups, width]` tensor. A vector is a bare pointer."""

    data: Pointer
    rows: int
    groups: int
    width: int
    stride: int
    group_stride: int


@helper
def at(array: Array, row: int, group: int = 0) -> Pointer:
    return array.data + (row * array.stride + group * array.group_stride)


def _numba_type(kind: Any) -> types.Type:
    if kind is float:
        return types.float64
    if kind in (int, bool):
        return types.int64
    pointer = types.CPointer(_ELEMENTS[kind[0]])
    return types.NamedTuple([pointer, *[types.int64] * 5], Array) if kind[1] else pointer


def _build(variant: Variant) -> Any:
    args = types.CPointer(types.Tuple([_numba_type(kind) for kind in variant[1:]]))
    signature = types.void(args, types.int64, types.CPointer(types.float32))
    return numba.cfunc(signature, cache=True, error_model="numpy")(variant[0])


def _build_in_a_child(variants: list[Variant]) -> None:
    """Into the disk cache, since LLVM keeps the 100 MB that compiling takes. An error recurs when they are loaded."""
    theirs, ours = os.pipe()  # closes when this process ends, however it does, and the child follows

    def follow() -> None:
        os.read(theirs, 1)
        os._exit(1)

    with open(theirs), open(ours, "w") as held:
        if child := os.fork():
            os.waitpid(child, 0)
            return
        try:
            held.close()
            threading.Thread(target=follow, daemon=True).start()
            for variant in variants:
                _build(variant)
        finally:
            os._exit(0)


class Compiler:
    def __init__(self) -> None:
        # Numba notices a change only in a kernel's own file, so the folder is named after all of them.
        sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
        self._folder = cache_folder() / "kernels" / hashlib.sha256(sources).hexdigest()[:16]
        self._folder.mkdir(parents=True, exist_ok=True)
        self._loaded: dict[Variant, Any] = {}

    @contextmanager
    def disk_cache(self) -> Iterator[None]:
        """Locked, because two processes that add to one Numba index can swap each other's code."""
        with FileLock(self._folder / "lock"):
            previous, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(self._folder)
            try:
                yield
            finally:
                numba.config.CACHE_DIR = previous

    def _mark(self, variant: Variant) -> Path:
        """Exists once the variant has been compiled."""
        name = f"{variant[0].__name__} {variant[1:]} {numba.__version__}"
        return self._folder / hashlib.sha256(name.encode()).hexdigest()[:16]

    def addresses(self, variants: list[Variant]) -> list[int]:
        if new := [variant for variant in dict.fromkeys(variants) if variant not in self._loaded]:
            with self.disk_cache():
                if missing := [variant for variant in new if not self._mark(variant).exists()]:
                    _build_in_a_child(missing)
                for variant in new:
                    self._loaded[variant] = _build(variant)
                for variant in missing:
                    self._mark(variant).touch()
        return [self._loaded[variant].address for variant in variants]
