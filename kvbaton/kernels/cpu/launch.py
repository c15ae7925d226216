"""Runs kernels on Numba's threads, at once or from a recording.

A kernel is `kernel(args, task, scratch)`.
Each thread has a run of tasks, and then helps with the others'. Tasks write disjoint outputs, so who runs which
cannot change a result. So a thread on a borrowed core can leave after any task.
"""

import math
import struct
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from kvbaton.kernels.cpu.compiler import Compiler, Kernel, Variant
from kvbaton.kernels.cpu.simd import I32, LANES, helper
from kvbaton.rounding import cdiv

_HEADER = 5  # a command is: its length, the function, tasks, scratch address, scratch bytes per thread; then arguments
_PADDING = 16  # counters in a cache line
_SPINS = 2000  # looks at a counter before a waiting thread starts to offer its core

_Launch = tuple[Variant, list[int]]  # with its command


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
def _look(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.load_atomic(builder.inttoptr(values[0], I32.as_pointer()), "acquire", 4)

    return types.int32(types.int64), emit


_yield = types.ExternalFunction("sched_yield", types.int32())


@helper
def _command(command: np.ndarray, done: int, spacing: int, thread: int, threads: int, recall: int) -> None:
    """A thread waits for a command's tasks, not for the other threads, so one that is late holds up nobody."""
    function, tasks = command[1], command[2]
    args, scratch = np.int64(command.ctypes.data) + 8 * _HEADER, command[3] + thread * command[4]
    for turn in range(threads):
        owner, ran = (thread + turn) % threads, 0
        first, end = cdiv(owner * tasks, threads), cdiv((owner + 1) * tasks, threads)
        taken = done + (1 + owner) * spacing
        while first + _look(taken) < end and not _look(recall):
            task = first + _fetch_add(taken, 1)
            if task < end:
                _invoke(function, args, task, scratch)
                ran += 1
        if (_fetch_add(done, ran) + ran if ran else _look(done)) == tasks:
            return
    spins = 0
    while _look(done) < tasks and not _look(recall):
        spins += 1
        if spins > _SPINS:
            _yield()


@helper
def _work(program: np.ndarray, counters: np.ndarray, thread: int, recall: int) -> None:
    start, done = 0, np.int64(counters.ctypes.data)
    while start < len(program):
        _command(program[start:], done, counters.strides[0], thread, len(counters) - 1, recall)
        if _look(done) < program[start + 2]:  # it was recalled, and the next command may not start before this ends
            return
        start, done = start + program[start], done + 4


def _run(program: np.ndarray, counters: np.ndarray, recalls: np.ndarray) -> None:
    """`counters` is zeros. A command's column counts its tasks done, then those taken from each thread's run.

    `recalls` has the address of a flag for each thread, which is set when its core's owner wants it back.
    """
    if len(counters) == 2:
        _work(program, counters, np.int64(0), recalls[0])
    else:
        for thread in numba.prange(len(counters) - 1):
            _work(program, counters, np.int64(thread), recalls[thread])


class Launcher:
    def __init__(self, threads: int) -> None:
        self.threads = min(threads, numba.config.NUMBA_NUM_THREADS)
        self._compiler = Compiler()
        self._recording: list[_Launch] | None = None  # since the last `call`
        self._recorded_parts: list[Callable[[], None]] = []  # up to it
        self._recording_thread = 0  # another may be loading weights meanwhile
        self._blocks: dict[int, Tensor] = {}  # every recording's activations, by address
        self._spare: defaultdict[int, list[np.ndarray]] = defaultdict(list)  # those not on lease, by size
        self._scratch: dict[int, Tensor] = {}  # commands run one at a time, so all those of a size share one
        self._counters = cache(lambda commands, threads: np.zeros((1 + threads, commands + _PADDING), np.int32))
        self._run = self._compiler.function(_run, "void(int64[::1], int32[:, ::1], int64[::1])", parallel=True)
        self._never = np.zeros(1, np.int32)
        self._own_recalls = np.full(self.threads, self._never.ctypes.data)
        self._recalls = lambda: self._own_recalls  # one for each thread that may run now
        self._caller = threading.local()

    def share_cores(self, is_busy: np.ndarray, own: range) -> None:
        """From now on, it uses a core that is not its own only while that core's int32 in `is_busy` is zero."""
        flags = is_busy.ctypes.data + is_busy.itemsize * np.arange(len(is_busy))
        is_own, self._own_recalls = np.isin(np.arange(len(is_busy)), own), self._own_recalls[: len(own)]

        @lru_cache
        def recalls_for(board: bytes) -> np.ndarray:
            borrowed = flags[(np.frombuffer(board, is_busy.dtype) == 0) & ~is_own]
            return np.concatenate([self._own_recalls, borrowed])[: self.threads]

        self._recalls = lambda: recalls_for(is_busy.tobytes())

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """At most four bytes an element. Such rows are an odd number of cache lines apart, to spread over its sets."""
        strides = [math.prod(shape[i + 1 :]) for i in range(len(shape))]
        if len(shape) > 1:
            strides[0] = (cdiv(strides[0], LANES) | 1) * LANES
        if self._recording is None or threading.get_ident() != self._recording_thread:
            return torch.empty_strided(shape, strides, dtype=dtype)
        # Recordings share their blocks: one runs at a time, and its result is copied out.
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

    def launch(self, kernel: Kernel, tasks: int, *args: Tensor | float, scratch: int = 0) -> None:
        """Run `tasks` tasks, each with `scratch` floats to itself."""
        kinds: list[Any] = []
        values: list[int] = []
        for arg in args:
            if isinstance(arg, Tensor):
                shape, strides = arg.shape, arg.stride()
                kinds.append((arg.dtype, len(shape) > 1))
                values.append(arg.data_ptr())
                if len(shape) > 1:
                    values += (shape[0], shape[1] if len(shape) > 2 else 1, shape[-1], strides[0], strides[-2])
            else:
                kinds.append(type(arg))
                values.append(struct.unpack("q", struct.pack("d", arg))[0] if isinstance(arg, float) else arg)
        size = max(LANES, 1 << scratch.bit_length())
        if size not in self._scratch:
            self._scratch[size] = torch.empty(self.threads, size)
        where = self._scratch[size].data_ptr(), 4 * size
        command = [_HEADER + len(values), 0, tasks, *where, *values]
        if self._recording is None:
            self._execute(
                self._link([((kernel, *kinds), command)]), 1, self._recalls() if tasks > 1 else self._own_recalls[:1]
            )
        else:
            self._recording.append(((kernel, *kinds), command))

    def _link(self, launches: list[_Launch]) -> np.ndarray:
        program: list[int] = []
        for (_, command), address in zip(launches, self._compiler.addresses([v for v, _ in launches]), strict=True):
            command[1] = address
            program += command
        return np.array(program, np.int64)

    def _execute(self, program: np.ndarray, commands: int, recalls: np.ndarray) -> None:
        threads = len(recalls)
        if threads > 1 and getattr(self._caller, "threads", 0) != threads:
            numba.set_num_threads(threads)  # a setting of the calling thread, and a slow one even to read
            self._caller.threads = threads
        counters = self._counters(commands, threads)
        counters.fill(0)
        self._run(program, counters, recalls)

    def call(self, function: Callable[..., None], *tensors: Tensor) -> None:
        if self._recording is None:
            function(*tensors)
        else:
            self._recorded_parts.append(self._replayer(self._recording))
            self._recorded_parts.append(partial(function, *map(self._without_lease, tensors)))
            self._recording = []

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        self._recording_thread, self._recording = threading.get_ident(), []
        try:
            result = self._without_lease(function())
            parts = [*self._recorded_parts, self._replayer(self._recording)]
        finally:
            self._recording, self._recorded_parts = None, []

        def replay() -> Tensor:
            for part in parts:
                part()
            return result.clone()

        return replay

    def _replayer(self, launches: list[_Launch]) -> Callable[[], None]:
        program, commands = self._link(launches), len(launches)
        return lambda: self._execute(program, commands, self._recalls())

    def _without_lease(self, tensor: Tensor) -> Tensor:
        """The same memory, in a form that a recording can keep while others use the block too."""
        if (block := self._blocks.get(tensor.untyped_storage().data_ptr())) is None:
            return tensor
        return block.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
