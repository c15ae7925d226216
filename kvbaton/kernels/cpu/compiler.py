"""Compiles a kernel to a C function for each combination of argument types, and caches the code."""

import hashlib
import logging
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import closing
from functools import cache
from multiprocessing import Pipe
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple, NoReturn

import llvmlite
import numba
from numba import types
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.ccallback import CFunc
from numba.core.compiler import CompileResult
from numba.core.registry import cpu_target

from kvbaton.kernels.cpu import arguments, disk_cache
from kvbaton.kernels.cpu.simd import Pointer
from kvbaton.kernels.cpu.sources import Sources
from kvbaton.paths import cache_folder

log = logging.getLogger(__name__)

Kernel = Callable[[Pointer, int, Pointer], None]
# A kernel, the class of its arguments, and each argument's kind as `numba_type` takes it.
Variant = tuple[Kernel, type, tuple[Any, ...]]

# These two last as long as the process, since it imports a module once and LLVM never unloads code.
_process_sources = cache(Sources)
_LOADED: dict[Path, Any] = {}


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
    argument_classes: tuple[type, ...] = ()  # whose definitions shape the code too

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

    def file_name(self, sources: Sources) -> str:
        """The name covers all that the code depends on.

        A kernel takes in helpers and constants from the modules that it imports, so those count too.
        """
        module = self.function.__module__
        roots = [module, arguments.__name__, *(kind.__module__ for kind in self.argument_classes)]
        source_digest = sources.digest(sources.closure(roots) | {__name__})
        versions = (sys.implementation.cache_tag, numba.__version__, llvmlite.__version__)
        cpu = cpu_target.target_context.codegen().magic_tuple()
        key = f"{module} {self.function.__qualname__} {self.signature} {versions} {cpu} {source_digest}"
        digest = hashlib.sha256(key.encode()).hexdigest()[:16]
        return f"{module.rpartition('.')[2]}.{self.function.__name__}-{digest}"


def _kernel_job(variant: Variant) -> _Job:
    kernel, args_class, kinds = variant
    args = arguments.numba_type((args_class, kinds))
    signature = types.void(types.CPointer(args), types.int64, types.CPointer(types.float32))
    constants = [type(kind) for kind in kinds if not isinstance(kind, type | tuple)]
    return _Job(kernel, signature, is_kernel=True, argument_classes=(args_class, *constants))


def _run_child(jobs: dict[Path, _Job], parent: Any) -> NoReturn:
    """Compiles each job that the parent asks for, and sends it the code."""
    requests: SimpleQueue[Path] = SimpleQueue()

    def listen() -> None:
        try:
            while True:
                requests.put(parent.recv())
        finally:
            os._exit(1)  # the parent's pipe closes however it ends

    try:
        threading.Thread(target=listen, daemon=True).start()
        while True:
            code = _Code()
            jobs[requests.get()].build(code)
            parent.send_bytes(code.content)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)


def _compile_in_a_child(jobs: dict[Path, _Job]) -> None:
    """Fills the cache from a child process, because LLVM keeps the 100 MB that compiling takes."""
    ours, theirs = Pipe()
    child = os.fork()  # before any lock is taken, so that the child inherits none
    if not child:
        ours.close()
        _run_child(jobs, theirs)
    theirs.close()
    failed = None
    try:
        with closing(disk_cache.claim_missing(jobs)) as claimed:
            for path in claimed:
                log.info("compiling %s", path.name.partition("-")[0])
                try:
                    ours.send(path)
                    code = ours.recv_bytes()
                except (EOFError, ConnectionError):
                    failed = path  # reported below, with the child's status
                    break
                disk_cache.write(path, code)
    finally:
        os.kill(child, signal.SIGKILL)
        ours.close()
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if failed:
        raise ChildProcessError(f"the process that was compiling {failed.name} ended with status {status}")


def _read(path: Path) -> _Code:
    content = disk_cache.read(path)
    if content is None:
        raise OSError(f"{path} was changed while it was being loaded")
    return _Code(content)


class Compiler:
    """Loads code from the disk cache, which a child process first fills with what is missing."""

    def __init__(self) -> None:
        self._sources = _process_sources()
        self._folder = cache_folder() / "kernels"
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
        paths = [self._folder / job.file_name(self._sources) for job in jobs]
        new = {path: job for path, job in zip(paths, jobs, strict=True) if path not in _LOADED}
        missing = {path: job for path, job in new.items() if disk_cache.read(path) is None}
        if missing:
            _compile_in_a_child(missing)
        for path, job in new.items():
            _LOADED.setdefault(path, job.build(_read(path)))
        return [_LOADED[path] for path in paths]
