"""Runs kernels on Numba's threads, at once or from a capture, as a CUDA graph would.

A launch is encoded as a *command*, and a *program* is a list of commands that runs without Python.
Consecutive commands of one task each form a *chain*, which runs as one task. That spares the threads
a meeting between them.

Each thread has its own range of a command's tasks, and then helps with the other threads'. Tasks
write disjoint outputs, so which thread runs a task cannot change a result. A thread on a borrowed
core can therefore leave after any task.
"""

import math
import struct
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from enum import Enum
from functools import cache, lru_cache, partial
from itertools import pairwise
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from kvbaton.kernels.cpu.arguments import Constant
from kvbaton.kernels.cpu.compiler import Compiler, Kernel, Variant
from kvbaton.kernels.cpu.simd import I32, LANES, helper
from kvbaton.rounding import cdiv

# A command is int64s: these six, and then the kernel's arguments. Its chain counts from itself on.
_LENGTH, _CHAIN_LENGTH, _FUNCTION, _NUM_TASKS, _SCRATCH, _SCRATCH_STRIDE = range(6)
_HEADER = 6
_PADDING = 16  # counters in a cache line
_SPINS = 2000  # reads of a counter before a waiting thread starts to offer its core

# An array with no rows stands for an absent argument.
NO_FLOATS = torch.empty(0, 1)
NO_INTS = torch.empty(0, 1, dtype=torch.int32)

_Launch = tuple[Variant, list[int]]  # a kernel's variant, and the command that runs it


@intrinsic
def _invoke(typing: Any, function: Any, args: Any, task: Any, scratch: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, cgutils.intp_t, cgutils.voidptr_t])
        args, scratch = (builder.inttoptr(values[i], cgutils.voidptr_t) for i in (1, 3))
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), [args, values[2], scratch])

    return types.void(*[types.int64] * 4), emit


@intrinsic
def _fetch_add(typing: Any, address: Any, amount: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.atomic_rmw("add", builder.inttoptr(values[0], I32.as_pointer()), values[1], "acq_rel")

    return types.int32(types.int64, types.int32), emit


@intrinsic
def _atomic_load(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.load_atomic(builder.inttoptr(values[0], I32.as_pointer()), "acquire", 4)

    return types.int32(types.int64), emit


_yield = types.ExternalFunction("sched_yield", types.int32())


@helper
def _run_task(chain: np.ndarray, task: int, thread: int) -> None:
    start = 0
    while start < chain[_CHAIN_LENGTH]:
        args = np.int64(chain.ctypes.data) + 8 * (start + _HEADER)
        scratch = chain[start + _SCRATCH] + thread * chain[start + _SCRATCH_STRIDE]
        _invoke(chain[start + _FUNCTION], args, task, scratch)
        start += chain[start + _LENGTH]


@helper
def _run_command(command: np.ndarray, done: int, spacing: int, thread: int, threads: int, stop_flag: int) -> None:
    """Runs tasks of one command, and waits until all are done or the thread's stop flag is set.

    A thread waits for the tasks, and not for the other threads, so a late thread holds up nobody.
    `done` is the address of the count of finished tasks. Two counts for each thread's range follow
    it, `spacing` bytes apart: of its started tasks, and of those that other threads have taken. They
    take theirs from the end, and so leave the owner to read its weights in one stream.
    """
    tasks = command[_NUM_TASKS]
    for turn in range(threads):
        owner = (thread + turn) % threads
        ran = 0
        first = cdiv(owner * tasks, threads)
        end = cdiv((owner + 1) * tasks, threads)
        taken = done + (1 + owner) * spacing
        while first + _atomic_load(taken) < end and not _atomic_load(stop_flag):
            if first + _fetch_add(taken, 1) < end:
                task = first + ran if owner == thread else end - 1 - _fetch_add(taken + 4, 1)
                _run_task(command, task, thread)
                ran += 1
        num_done = _fetch_add(done, ran) + ran if ran else _atomic_load(done)
        if num_done == tasks:
            return
    spins = 0
    while _atomic_load(done) < tasks and not _atomic_load(stop_flag):
        spins += 1
        if spins > _SPINS:
            _yield()


@helper
def _run_program(program: np.ndarray, counters: np.ndarray, thread: int, stop_flag: int) -> None:
    start = 0
    done = np.int64(counters.ctypes.data)
    while start < len(program):
        _run_command(program[start:], done, counters.strides[0], thread, len(counters) - 1, stop_flag)
        if _atomic_load(done) < program[start + _NUM_TASKS]:
            return  # the thread was told to stop, and no command may start before this one ends
        start += program[start + _CHAIN_LENGTH]
        done += 8  # bytes, to the next command's counters


def _run(program: np.ndarray, counters: np.ndarray, stop_flags: np.ndarray) -> None:
    """Runs a program on all threads.

    `counters` starts as zeros. A command has two of its columns, as `_run_command`
    describes. `stop_flags` has the address of a flag for each thread, which is
    set when the owner of the thread's core wants it back.
    """
    if len(counters) == 2:
        _run_program(program, counters, np.int64(0), stop_flags[0])
    else:
        for thread in numba.prange(len(counters) - 1):
            _run_program(program, counters, np.int64(thread), stop_flags[thread])


def _new_counters(commands: int, threads: int) -> np.ndarray:
    return np.zeros((1 + threads, 2 * commands + _PADDING), np.int32)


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
        self._scratch: dict[int, Tensor] = {}  # by size, which will do as commands run one at a time
        self._counters = cache(_new_counters)
        self._run = self._compiler.function(_run, "void(int64[::1], int32[:, ::1], int64[::1])", parallel=True)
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
        weakref.finalize(lease, self._spare[size].append, block)
        return torch.from_numpy(lease).view(dtype).as_strided(shape, strides)

    def working_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in [*self._blocks.values(), *self._scratch.values()])

    def launch(self, kernel: Kernel, tasks: int, args: tuple[Any, ...], scratch: int = 0) -> None:
        """Runs `tasks` tasks, each with `scratch` floats to itself. `args` is the kernel's named tuple."""
        size = max(LANES, 1 << scratch.bit_length())
        if size not in self._scratch:
            self._scratch[size] = torch.empty(self.threads, size)
        command = [0, 0, 0, tasks, self._scratch[size].data_ptr(), 4 * size]
        kinds = _encode(args, command)
        command[_LENGTH] = command[_CHAIN_LENGTH] = len(command)
        launch = ((kernel, type(args), kinds), command)
        if self._captured is not None:
            self._captured.append(launch)
            return
        stop_flags = self._stop_flags() if tasks > 1 else self._own_stop_flags[:1]
        self._execute(self._link([launch]), 1, stop_flags)

    def address_of(self, kernel: Kernel, example: tuple[Any, ...]) -> int:
        """Compiles a kernel for arguments of the example's types, so that another kernel can call it."""
        return self._compiler.addresses([(kernel, type(example), _encode(example, []))])[0]

    def _link(self, launches: list[_Launch]) -> np.ndarray:
        """Joins the commands into chains and a program, and gives each its kernel's address."""
        for later, earlier in pairwise(command for _, command in reversed(launches)):
            if earlier[_NUM_TASKS] == later[_NUM_TASKS] == 1:
                earlier[_CHAIN_LENGTH] += later[_CHAIN_LENGTH]
        program: list[int] = []
        addresses = self._compiler.addresses([variant for variant, _ in launches])
        for (_, command), address in zip(launches, addresses, strict=True):
            command[_FUNCTION] = address
            program += command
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
