"""Compiles a kernel to a C function for each combination of argument types, and caches the code."""

import hashlib
import inspect
import logging
import os
import pickle
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import llvmlite
import numba
from numba import types
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.ccallback import CFunc
from numba.core.compiler import CompileResult
from numba.core.registry import cpu_target

from kvbaton import rounding
from kvbaton.kernels import ops, quantization
from kvbaton.kernels.cpu.arguments import numba_type
from kvbaton.kernels.cpu.disk_cache import DiskCache
from kvbaton.kernels.cpu.simd import Pointer
from kvbaton.paths import cache_folder

log = logging.getLogger(__name__)

Kernel = Callable[[Pointer, int, Pointer], None]
# A kernel, the class of its arguments, and each argument's kind as `numba_type` takes it.
Variant = tuple[Kernel, type, tuple[Any, ...]]


class _Code(NullCache):
    """Stands in for a function's Numba cache. Numba loads `content`, or compiles into it if it is
    empty.
    """

    def __init__(self, content: bytes = b"") -> None:
        self.content = content

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        if not self.content:
            return None
        return CompileResult._rebuild(context, *pickle.loads(self.content))

    def save_overload(self, signature: Any, result: Any) -> None:
        assert not result.library.has_dynamic_globals, "the code has an address of this process"
        self.content = serialize.dumps(result._reduce())


class _Job(NamedTuple):
    function: Callable[..., None]
    signature: Any
    is_kernel: bool  # a kernel is a C function, and any other function is called from Python
    parallel: bool = False

    def build(self, code: _Code) -> Any:
        if self.is_kernel:
            kernel: Any = CFunc(self.function, (self.signature.args, types.void), {}, {"error_model": "numpy"})
            kernel._cache = code
            kernel.compile()
            return kernel
        dispatcher = numba.njit(parallel=self.parallel, nogil=True)(self.function)
        dispatcher._cache = code
        dispatcher.compile(self.signature)
        dispatcher.disable_compile()
        return dispatcher

    def file_name(self) -> str:
        """The name covers what the code depends on, apart from the sources that name the folder."""
        source = Path(inspect.getfile(self.function))
        versions = (sys.implementation.cache_tag, numba.__version__, llvmlite.__version__)
        cpu = cpu_target.target_context.codegen().magic_tuple()
        key = f"{self.function.__module__} {self.signature} {versions} {cpu}"
        digest = _digest(key.encode() + source.read_bytes())
        return f"{source.stem}.{self.function.__name__}-{digest}"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _kernel_job(variant: Variant) -> _Job:
    kernel, args_class, kinds = variant
    args = types.NamedTuple([numba_type(kind) for kind in kinds], args_class)
    signature = types.void(types.CPointer(args), types.int64, types.CPointer(types.float32))
    return _Job(kernel, signature, is_kernel=True)


def _run_child(jobs: list[_Job], parent: Any) -> NoReturn:
    def end_with_parent() -> None:
        parent.poll(None)  # the parent sends nothing, but its pipe closes however it ends
        os._exit(1)

    try:
        threading.Thread(target=end_with_parent, daemon=True).start()
        for job in jobs:
            code = _Code()
            job.build(code)
            parent.send_bytes(code.content)
        os._exit(0)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)


def _compile_in_a_child(jobs: dict[str, _Job], cache: DiskCache) -> None:
    """Fills the cache from a child process, because LLVM keeps the 100 MB that compiling takes."""
    ours, theirs = Pipe()
    child = os.fork()
    if not child:
        ours.close()
        _run_child(list(jobs.values()), theirs)
    theirs.close()
    remaining = list(jobs)
    try:
        while remaining:
            log.info("compiling %s (%d more in this pass)", remaining[0].partition("-")[0], len(remaining) - 1)
            cache.write(remaining[0], ours.recv_bytes())
            remaining.pop(0)
    except EOFError:
        pass  # reported below, with the child's status
    finally:
        ours.close()
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if remaining:
        raise ChildProcessError(f"the process that was compiling {remaining[0]} ended with status {status}")


class Compiler:
    """Loads code from the disk cache, which a child process first fills with what is missing."""

    def __init__(self) -> None:
        # A kernel takes in helpers and constants from other files, so all of them name the folder.
        outside = [Path(inspect.getfile(module)) for module in (ops, quantization, rounding)]
        sources = [*sorted(Path(__file__).parent.glob("*.py")), *outside]
        digest = _digest(b"".join(source.read_bytes() for source in sources))
        self._cache = DiskCache(cache_folder() / "kernels" / digest)
        self._loaded: dict[Variant, Any] = {}

    def addresses(self, variants: list[Variant]) -> list[int]:
        try:
            return [self._loaded[variant].address for variant in variants]
        except KeyError:
            new = [variant for variant in dict.fromkeys(variants) if variant not in self._loaded]
        kernels = self._load([_kernel_job(variant) for variant in new])
        self._loaded.update(zip(new, kernels, strict=True))
        return self.addresses(variants)

    def function(self, function: Callable[..., None], signature: str, parallel: bool = False) -> Callable[..., None]:
        """Compiles a function for Python to call without the GIL. `parallel` allows `numba.prange`."""
        return self._load([_Job(function, signature, is_kernel=False, parallel=parallel)])[0]

    def _load(self, jobs: list[_Job]) -> list[Any]:
        names = [job.file_name() for job in jobs]
        by_name = dict(zip(names, jobs, strict=True))
        if self._missing(by_name):
            with self._cache.locked():
                missing = self._missing(by_name)  # another process may have compiled some meanwhile
                if missing:
                    _compile_in_a_child(missing, self._cache)
        return [job.build(self._read(name)) for name, job in zip(names, jobs, strict=True)]

    def _missing(self, jobs: dict[str, _Job]) -> dict[str, _Job]:
        return {name: job for name, job in jobs.items() if self._cache.read(name) is None}

    def _read(self, name: str) -> _Code:
        content = self._cache.read(name)
        if content is None:
            raise OSError(f"{self._cache.folder / name} was changed while it was being loaded")
        return _Code(content)
