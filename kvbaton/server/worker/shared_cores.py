"""Lets the workers that `serve` starts use each other's cores while those are idle.

The workers share an array with a *busy flag* for each core. The thread count changes no bit.
"""

import mmap
import os
import tempfile
from functools import cache
from typing import IO, Self

import numpy as np

_VARIABLE = "KVBATON_SHARED_CORES"
_FLAG = np.int32


def new_busy_flags(num_cores: int) -> IO[bytes]:
    """Returns a nameless file for the workers to inherit, with a cleared flag for each core."""
    flags_file = tempfile.TemporaryFile()  # noqa: SIM115
    flags_file.truncate(num_cores * np.dtype(_FLAG).itemsize)
    return flags_file


def environment_for(flags_file: IO[bytes], own_cores: range) -> dict[str, str]:
    return {_VARIABLE: f"{flags_file.fileno()} {own_cores.start} {own_cores.stop}"}


class SharedCores:
    """Maps the busy flags into one worker, which sets the flags of its own cores during a step."""

    def __init__(self, descriptor: int, start: int, stop: int) -> None:
        self.is_busy = np.frombuffer(mmap.mmap(descriptor, 0), _FLAG)
        self.own = range(start, stop)
        self.set_busy(False)  # an earlier process may have died in a step

    @classmethod
    @cache
    def inherited(cls) -> Self | None:
        """Returns None unless `serve` has started this process with busy flags."""
        given = os.environ.pop(_VARIABLE, None)
        if not given:
            return None
        descriptor, start, stop = map(int, given.split())
        return cls(descriptor, start, stop)

    def set_busy(self, busy: bool) -> None:
        self.is_busy[self.own.start : self.own.stop] = busy
