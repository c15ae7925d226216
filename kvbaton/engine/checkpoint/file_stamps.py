"""Tells, without reading a file, whether it is still the one that was digested. Imports no torch."""

import os
import time
from pathlib import Path

from kvbaton.engine.cache.keys import digest

_COARSEST_TICK_NS = 2 * 10**9  # of a file system's clock. A write within the same tick may leave the times as they are
_NUM_SAMPLES = 16
_SAMPLE_BYTES = 1024


def stamp_of(path: Path) -> str:
    """Returns a text that is quick to get, and that changes when the file does.

    No program can set a file's change time. The samples are for images that give all their files one time.
    """
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        offsets = [status.st_size * number // _NUM_SAMPLES for number in range(_NUM_SAMPLES)]
        samples = b"".join(os.pread(file.fileno(), _SAMPLE_BYTES, offset) for offset in offsets)
    identity = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return digest(repr(identity).encode() + samples).hex()


def has_settled(path: Path) -> bool:
    """Tells whether the file is so old that any further write will change its stamp."""
    return time.time_ns() - path.stat().st_ctime_ns > _COARSEST_TICK_NS
