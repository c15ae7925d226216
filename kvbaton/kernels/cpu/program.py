"""Runs a *program*, which is a list of commands, on Numba's threads and without Python.

A *command* is one launch of a kernel. Consecutive commands form a *chain* if each has one task, or if each task needs
only the same task of the commands before. A thread runs a task of all of them at once, so the threads need not meet
between them.

Each thread has its own range of a command's tasks, and then helps with the other threads'. Tasks write disjoint
outputs, so which thread runs a task cannot change a result. A thread on a borrowed core can therefore leave after
any task.

A command may have a *warmer*: a kernel with the same arguments, which only prefetches. A thread that has to wait for
an earlier command calls it meanwhile, with the task number `its own first task * WARMING_STEPS + step`.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kvbaton.kernels.cpu.simd import I32, call, helper, prefetch
from kvbaton.rounding import cdiv, round_up

# A command is int64s: these, and then the kernel's arguments. A chain follows the header of its first command.
HEADER = 10
LENGTH, FUNCTION, SCRATCH, SCRATCH_STRIDE = range(4)
CHAIN_LENGTH = 4
NUM_TASKS = 5
# A thread takes a *handful* of tasks at a time. Each taking waits for the thread's stores, which small tasks feel.
NUM_HANDFULS = 6
HANDFUL = 7
WARMER = 8  # an address, or 0
TO_NEXT_WARMED = 9  # the distance to the next command that has a warmer, or 0
WARMING_STEPS = 128
_SPINS = 2000  # reads of a counter before a waiting thread starts to offer its core
# After so many offers, the awaited thread has probably lost its core. The system moves it only to one that is idle.
_YIELDS = 400
_NAP_MICROSECONDS = 20
_WORDS_AHEAD = 128  # of the program, which are prefetched
# Consecutive chains have their counters in different cache lines, so that one's can be fetched during the other.
_LINE_BYTES = 64
_LINES_IN_TURN = 4
_PAIR_BYTES = 8
_CHAINS_IN_TURN = _LINES_IN_TURN * _LINE_BYTES // _PAIR_BYTES


def new_counters(commands: int, threads: int) -> np.ndarray:
    """Returns a row of whole cache lines for the finished handfuls, and one for each thread."""
    row_bytes = _PAIR_BYTES * round_up(commands + 1, _CHAINS_IN_TURN)
    memory = np.zeros((1 + threads) * row_bytes + _LINE_BYTES, np.uint8)
    start = -memory.ctypes.data % _LINE_BYTES
    return memory[start : start - _LINE_BYTES].view(np.int32).reshape(1 + threads, -1)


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
_sleep = types.ExternalFunction("usleep", types.int32(types.uint32))


@intrinsic
def prefetch_to_write(typing: Any, pointer: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        address = builder.bitcast(values[0], cgutils.voidptr_t)
        call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(1), I32(3), I32(1))

    return types.void(pointer), emit


@intrinsic
def _words_at(typing: Any, address: Any) -> Any:
    words = cgutils.intp_t.as_pointer()
    return types.CPointer(types.int64)(types.int64), lambda context, builder, _, args: builder.inttoptr(args[0], words)


@helper
def _run_handful(chain: np.ndarray, handful: int, thread: int) -> None:
    for task in range(handful * chain[HANDFUL], min((handful + 1) * chain[HANDFUL], chain[NUM_TASKS])):
        start = 0
        while start < chain[CHAIN_LENGTH]:
            args = np.int64(chain.ctypes.data) + 8 * (start + HEADER)
            scratch = chain[start + SCRATCH] + thread * chain[start + SCRATCH_STRIDE]
            _invoke(chain[start + FUNCTION], args, task, scratch)
            start += chain[start + LENGTH]


@helper
def _take_tasks(command: np.ndarray, done: int, spacing: int, thread: int, threads: int, stop_flag: int) -> None:
    """Runs tasks of one command, until none is left to start or the thread's stop flag is set.

    `done` is the address of the count of finished handfuls. Two counts for each thread's range follow it, `spacing`
    bytes apart: of its started ones, and of those that other threads have taken. They take theirs from the end, and
    so leave the owner to read its weights in one stream.
    """
    handfuls = command[NUM_HANDFULS]
    for turn in range(threads):
        owner = (thread + turn) % threads
        ran = 0
        first = cdiv(owner * handfuls, threads)
        end = cdiv((owner + 1) * handfuls, threads)
        taken = done + (1 + owner) * spacing
        while first + _atomic_load(taken) < end and not _atomic_load(stop_flag):
            if first + _fetch_add(taken, 1) < end:
                handful = first + ran if owner == thread else end - 1 - _fetch_add(taken + 4, 1)
                _run_handful(command, handful, thread)
                ran += 1
        if ran and _fetch_add(done, ran) + ran == handfuls:
            return


@helper
def _wait(command: np.ndarray, done: int, thread: int, threads: int, stop_flag: int, step: int) -> int:
    """Waits for the command's tasks, and not for the other threads, so a late thread holds up nobody.

    It goes on warming a later command from `step`, and returns how far it has got.
    """
    later = command[command[TO_NEXT_WARMED] :]
    first_task = cdiv(thread * later[NUM_TASKS], threads)
    spins = 0
    while _atomic_load(done) < command[NUM_HANDFULS] and not _atomic_load(stop_flag):
        if command[TO_NEXT_WARMED] and step < WARMING_STEPS:
            _invoke(later[WARMER], np.int64(later.ctypes.data) + 8 * HEADER, first_task * WARMING_STEPS + step, 0)
            step += 1
            continue
        spins += 1
        if spins > _SPINS + _YIELDS:
            _sleep(_NAP_MICROSECONDS)
        elif spins > _SPINS:
            _yield()
    return step


@helper
def _counter_of(counters: np.ndarray, chain: int) -> Any:
    """Returns the address of a chain's pair of counters in the first row."""
    turn, line = divmod(chain, _LINES_IN_TURN)
    run, pair = divmod(turn, _LINE_BYTES // _PAIR_BYTES)
    offset = (run * _LINES_IN_TURN + line) * _LINE_BYTES + pair * _PAIR_BYTES
    return np.int64(counters.ctypes.data) + offset


@helper
def _run_on_thread(program: np.ndarray, counters: np.ndarray, thread: int, stop_flag: int) -> None:
    threads = len(counters) - 1
    spacing = counters.strides[0]
    start = chain = warming_step = np.int64(0)
    while start < len(program):
        command = program[start:]
        done = _counter_of(counters, chain)
        prefetch_to_write(_words_at(_counter_of(counters, chain + 1) + (1 + thread) * spacing))
        prefetch(_words_at(np.int64(command.ctypes.data)) + command[CHAIN_LENGTH], _WORDS_AHEAD)
        _take_tasks(command, done, spacing, thread, threads, stop_flag)
        warming_step = _wait(command, done, thread, threads, stop_flag, 0 if command[WARMER] else warming_step)
        if _atomic_load(done) < command[NUM_HANDFULS]:
            return  # the thread was told to stop, and no command may start before this one ends
        start += command[CHAIN_LENGTH]
        chain += 1


def run_program(program: np.ndarray, counters: np.ndarray, stop_flags: np.ndarray) -> None:
    """Runs a program on all threads.

    `counters` comes from `new_counters`, and must be all zeros. `stop_flags` has the address of a flag for each
    thread, which is set when the owner of the thread's core wants it back.
    """
    if len(counters) == 2:
        _run_on_thread(program, counters, np.int64(0), stop_flags[0])
    else:
        for thread in numba.prange(len(counters) - 1):
            _run_on_thread(program, counters, np.int64(thread), stop_flags[thread])
