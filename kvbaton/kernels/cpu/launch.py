"""Runs kernels at once or from a capture, as a CUDA graph would. `program.py` says what a launch is encoded as."""

import math
import struct
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from enum import Enum
from functools import cache, lru_cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from kvbaton.kernels.cpu.arguments import Constant
from kvbaton.kernels.cpu.compiler import Compiler, Kernel, Variant
from kvbaton.kernels.cpu.program import (
    CHAIN_LENGTH,
    FUNCTION,
    HANDFUL,
    HEADER,
    LENGTH,
    NUM_HANDFULS,
    NUM_TASKS,
    SCRATCH,
    SCRATCH_STRIDE,
    TO_NEXT_WARMED,
    WARMER,
    new_counters,
    run_program,
)
from kvbaton.kernels.cpu.simd import LANES
from kvbaton.rounding import cdiv

# An array with no rows stands for an absent argument.
NO_FLOATS = torch.empty(0, 1)
NO_INTS = torch.empty(0, 1, dtype=torch.int32)


_HANDFULS_PER_THREAD = 8  # of a launch by rows

# For the memory of each tensor that has a launch's rows: the bytes from row to row, and the number of its first row.
_RowPlaces = dict[int, set[tuple[int, int]]]


class _Launch(NamedTuple):
    variant: Variant
    command: list[int]
    warmer: Kernel | None = None
    row_places: _RowPlaces | None = None  # of a captured launch by rows


def _row_places(args: tuple[Any, ...], rows: int) -> _RowPlaces:
    places: _RowPlaces = defaultdict(set)
    for arg in args:
        if type(arg) is Tensor and arg.ndim > 1 and arg.shape[0] == rows and (stride := arg.stride(0)):
            places[arg.untyped_storage().data_ptr()].add((stride * arg.itemsize, int(arg.storage_offset()) // stride))
    return places


def _chains(launches: list[_Launch]) -> Iterator[list[_Launch]]:
    """Launches by rows join a chain only if they agree on where each row of a shared tensor lies."""
    chain: list[_Launch] = []
    for launch in launches:
        if chain and not all(_may_share_tasks(earlier, launch) for earlier in chain):
            yield chain
            chain = []
        chain.append(launch)
    if chain:
        yield chain


def _may_share_tasks(earlier: _Launch, later: _Launch) -> bool:
    if earlier.command[NUM_TASKS] != later.command[NUM_TASKS]:
        return False
    if earlier.row_places is None or later.row_places is None or later.command[NUM_TASKS] == 1:
        return later.command[NUM_TASKS] == 1
    shared = earlier.row_places.keys() & later.row_places.keys()
    return all(len(earlier.row_places[memory] | later.row_places[memory]) == 1 for memory in shared)


def _encode(args: tuple[Any, ...], command: list[int]) -> tuple[Any, ...]:
    """Appends the arguments to a command, as `arguments.py` describes, and returns their kinds."""
    kinds: list[Any] = []
    for arg in args:
        kind = type(arg)
        if kind is int or kind is bool:
            kinds.append(kind)
            command.append(arg)
        elif kind is float:
            kinds.append(kind)
            command += struct.unpack("q", struct.pack("d", arg))
        elif kind is not Tensor and isinstance(arg, Enum | Constant):
            kinds.append(arg)
            command.append(0)
        elif kind is not Tensor and isinstance(arg, tuple):
            kinds.append((kind, _encode(arg, command)))
        elif arg.ndim > 1:
            shape = arg.shape
            strides = arg.stride()
            groups = shape[1] if len(shape) > 2 else 1
            kinds.append((arg.dtype, True))
            command += (arg.data_ptr(), shape[0], groups, shape[-1], strides[0], strides[-2])
        else:
            kinds.append((arg.dtype, False))
            command.append(arg.data_ptr())
    return tuple(kinds)


class Launcher:
    def __init__(self, threads: int) -> None:
        self.threads = min(threads, numba.config.NUMBA_NUM_THREADS)
        self._compiler = Compiler()
        self._captured: list[_Launch] | None = None  # during a capture, since its last `call`
        self._captured_parts: list[Callable[[], None]] = []  # what was captured before that
        self._capturing_thread = 0  # another thread may be loading weights meanwhile
        self._blocks: dict[int, Tensor] = {}  # the activations of all captures, by address
        self._spare: defaultdict[int, list[np.ndarray]] = defaultdict(list)  # the free blocks, by size
        self._freed: list[np.ndarray] = []  # blocks that another row of the present chain may still be using
        self._scratch: dict[int, Tensor] = {}  # by size, which will do as a thread runs one task at a time
        self._counters = cache(new_counters)
        self._run = self._compiler.function(run_program, "void(int64[::1], int32[:, ::1], int64[::1])", parallel=True)
        self._never_set = np.zeros(1, np.int32)
        self._own_stop_flags = np.full(self.threads, self._never_set.ctypes.data)
        self._stop_flags = lambda: self._own_stop_flags  # one for each thread that may run now
        self._caller = threading.local()

    def share_cores(self, is_busy: np.ndarray, own: range) -> None:
        """From now on, uses a core outside `own` only while that core's int32 in `is_busy` is zero."""
        flags = is_busy.ctypes.data + is_busy.itemsize * np.arange(len(is_busy))
        is_own = np.isin(np.arange(len(is_busy)), own)
        self._own_stop_flags = self._own_stop_flags[: len(own)]

        @lru_cache
        def stop_flags_for(busy_bytes: bytes) -> np.ndarray:
            borrowed = flags[(np.frombuffer(busy_bytes, is_busy.dtype) == 0) & ~is_own]
            return np.concatenate([self._own_stop_flags, borrowed])[: self.threads]

        self._stop_flags = lambda: stop_flags_for(is_busy.tobytes())

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Allocates a tensor whose elements have at most four bytes.

        Rows of four-byte elements are an odd number of cache lines apart, to spread them over the
        cache's sets.
        """
        strides = [math.prod(shape[i + 1 :]) for i in range(len(shape))]
        if len(shape) > 1:
            strides[0] = (cdiv(strides[0], LANES) | 1) * LANES
        if self._captured is None or threading.get_ident() != self._capturing_thread:
            return torch.empty_strided(shape, strides, dtype=dtype)
        # Captures share their blocks: one is replayed at a time, and its result is copied out.
        size = 1 << (shape[0] * strides[0] - 1).bit_length()
        if not self._spare[size]:
            fresh = torch.empty(size)
            self._blocks[fresh.data_ptr()] = fresh
            self._spare[size].append(fresh.numpy())
        block = self._spare[size].pop()
        lease = block[:]
        weakref.finalize(lease, self._freed.append, block)
        return torch.from_numpy(lease).view(dtype).as_strided(shape, strides)

    def working_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in [*self._blocks.values(), *self._scratch.values()])

    def launch(
        self, kernel: Kernel, tasks: int, args: tuple[Any, ...], scratch: int = 0, warmer: Kernel | None = None
    ) -> None:
        """Runs `tasks` tasks, each with `scratch` floats to itself. `args` is the kernel's named tuple."""
        if self._captured is not None:
            self._reuse_freed_blocks()
        self._start(self._prepare(kernel, tasks, 1, args, scratch)._replace(warmer=warmer))

    def launch_rows(self, kernel: Kernel, rows: int, args: tuple[Any, ...], scratch: int = 0) -> None:
        """Launches a small task for each row, which reads no other row of what such a launch may have written."""
        launch = self._prepare(kernel, rows, cdiv(rows, _HANDFULS_PER_THREAD * self.threads) or 1, args, scratch)
        self._start(launch if self._captured is None else launch._replace(row_places=_row_places(args, rows)))

    def _reuse_freed_blocks(self) -> None:
        while self._freed:
            block = self._freed.pop()
            self._spare[len(block)].append(block)

    def _prepare(self, kernel: Kernel, tasks: int, handful: int, args: tuple[Any, ...], scratch: int) -> _Launch:
        size = max(LANES, 1 << scratch.bit_length())
        if size not in self._scratch:
            self._scratch[size] = torch.empty(self.threads, size)
        command = [0] * HEADER
        command[NUM_TASKS] = tasks
        command[NUM_HANDFULS] = cdiv(tasks, handful)
        command[HANDFUL] = handful
        command[SCRATCH] = self._scratch[size].data_ptr()
        command[SCRATCH_STRIDE] = 4 * size
        kinds = _encode(args, command)
        command[LENGTH] = command[CHAIN_LENGTH] = len(command)
        return _Launch((kernel, type(args), kinds), command)

    def _start(self, launch: _Launch) -> None:
        if self._captured is not None:
            self._captured.append(launch)
            return
        (launch.command[FUNCTION],) = self._compiler.addresses([launch.variant])
        stop_flags = self._stop_flags() if launch.command[NUM_HANDFULS] > 1 else self._own_stop_flags[:1]
        self._execute(np.array(launch.command, np.int64), 1, stop_flags)

    def address_of(self, kernel: Kernel, example: tuple[Any, ...]) -> int:
        """Compiles a kernel for arguments of the example's types, so that another kernel can call it."""
        return self._compiler.addresses([(kernel, type(example), _encode(example, []))])[0]

    def _link(self, launches: list[_Launch]) -> np.ndarray:
        """Joins the commands into chains and a program, and gives each its kernels' addresses."""
        addresses = self._compiler.addresses([launch.variant for launch in launches])
        for chain in _chains(launches):
            first = chain[0]
            first.command[CHAIN_LENGTH] = sum(launch.command[LENGTH] for launch in chain)
            if first.warmer and first.command[NUM_TASKS] > 1:
                (first.command[WARMER],) = self._compiler.addresses([(first.warmer, *first.variant[1:])])
        for later, earlier in pairwise(reversed(launches)):
            if later.command[WARMER]:
                earlier.command[TO_NEXT_WARMED] = earlier.command[LENGTH]
            elif later.command[TO_NEXT_WARMED]:
                earlier.command[TO_NEXT_WARMED] = earlier.command[LENGTH] + later.command[TO_NEXT_WARMED]
        program: list[int] = []
        for launch, address in zip(launches, addresses, strict=True):
            launch.command[FUNCTION] = address
            program += launch.command
        return np.array(program, np.int64)

    def _execute(self, program: np.ndarray, commands: int, stop_flags: np.ndarray) -> None:
        threads = len(stop_flags)
        if threads > 1 and getattr(self._caller, "threads", 0) != threads:
            numba.set_num_threads(threads)  # a setting of the calling thread, and a slow one even to read
            self._caller.threads = threads
        counters = self._counters(commands, threads)
        counters.fill(0)
        self._run(program, counters, stop_flags)

    def call(self, function: Callable[..., None], *tensors: Tensor) -> None:
        if self._captured is None:
            function(*tensors)
        else:
            self._captured_parts.append(self._replayer(self._captured))
            self._captured_parts.append(partial(function, *map(self._without_lease, tensors)))
            self._captured = []

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        self._capturing_thread = threading.get_ident()
        self._captured = []
        self._reuse_freed_blocks()
        try:
            result = self._without_lease(function())
            parts = [*self._captured_parts, self._replayer(self._captured)]
        finally:
            self._captured = None
            self._captured_parts = []

        def replay() -> Tensor:
            for part in parts:
                part()
            return result.clone()

        return replay

    def _replayer(self, launches: list[_Launch]) -> Callable[[], None]:
        program = self._link(launches)
        commands = len(launches)
        return lambda: self._execute(program, commands, self._stop_flags())

    def _without_lease(self, tensor: Tensor) -> Tensor:
        """Returns the same memory, in a form that a capture can keep while others use the block too."""
        block = self._blocks.get(tensor.untyped_storage().data_ptr())
        if block is None:
            return tensor
        return block.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
