"""The workers that `serve` starts use each other's cores while those are idle.

The thread count changes no bit.
"""

import mmap
import os
import tempfile
from functools import cache
from typing import IO, Self

import numpy as np

_VARIABLE = "KVBATON_SHARED_CORES"
_FLAG = np.int32


def new_board(num_cores: int) -> IO[bytes]:
    """A flag for each core, which says that its owner is busy.

    Workers inherit the file, which has no name.
    """
    board = tempfile.TemporaryFile()  # noqa: SIM115
    board.truncate(num_cores * np.dtype(_FLAG).itemsize)
    return board


def environment_for(board: IO[bytes], own_cores: range) -> dict[str, str]:
    return {_VARIABLE: f"{board.fileno()} {own_cores.start} {own_cores.stop}"}


class SharedCores:
    """One worker's view of the board."""

    def __init__(self, descriptor: int, start: int, stop: int) -> None:
        self.is_busy = np.frombuffer(mmap.mmap(descriptor, 0), _FLAG)
        self.own = range(start, stop)
        self.set_busy(False)  # an earlier process may have died in a step

    @classmethod
    @cache
    def inherited(cls) -> Self | None:
        given = os.environ.pop(_VARIABLE, None)
        return cls(*map(int, given.split())) if given else None

    def set_busy(self, busy: bool) -> None:
        self.is_busy[self.own.start : self.own.stop] = busy
