"""Brings UCX's log into ours, and warns when pages travel over TCP.

UCX takes TCP without a word wherever RDMA and shared memory fail it, and NIXL has no call to ask which it took. But UCX
can print a table of its choices, once for each kind of peer and memory:

    [time] [host:pid:1]   | 7ecc2798 inter-node cfg#1                                       |
    [time] [host:pid:1]   | remote memory write by ucp_put*(multi) from host memory to host |
    [time] [host:pid:1]   | 0..inf | zero-copy   | tcp/eth0                                 |
"""

import ctypes
import logging
import os
import re
import tempfile
from functools import cache
from typing import IO

log = logging.getLogger(__name__)

_USERS_SETTINGS = ("UCX_LOG_FILE", "UCX_LOG_LEVEL", "UCX_PROTO_INFO")
_TABLE_LINE = re.compile(r"\] +[|+]")
_LARGEST_WRITES = re.compile(r"\.\.inf +\|.*\| (.*?) *\|$")
_LIBC = ctypes.CDLL(None)


@cache
def capture() -> IO[str]:
    """Call it before UCX is loaded. Someone who has set up UCX's log keeps it as it is, and this file stays empty."""
    file = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
    if not any(name in os.environ for name in _USERS_SETTINGS):
        os.environ["UCX_LOG_FILE"] = f"/proc/{os.getpid()}/fd/{file.fileno()}"
        os.environ["UCX_PROTO_INFO"] = "*put*(multi)*"
    return file


def relay() -> None:
    """Logs what UCX has written since the last call."""
    _LIBC.fflush(None)
    for line in capture().readlines():
        if not _TABLE_LINE.search(line):
            log.warning("%s", line.rstrip())
        elif route := _LARGEST_WRITES.search(line):
            _report_once(route[1])


@cache
def _report_once(route: str) -> None:
    if "tcp/" in route:
        log.warning("UCX sends pages over TCP (%s), which is far slower than RDMA or shared memory", route)
    else:
        log.info("UCX sends pages over %s", route)
