"""Brings UCX's log into ours, and warns when pages travel over TCP.

UCX takes TCP without a word wherever RDMA and shared memory fail it, and NIXL has no call to ask
which it took. But UCX can print a table of its choices, once for each kind of peer and memory:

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
from typing import NamedTuple

log = logging.getLogger(__name__)

_USERS_SETTINGS = ("UCX_LOG_FILE", "UCX_LOG_LEVEL", "UCX_PROTO_INFO")
_TABLE_LINE = re.compile(r"\] +[|+]")
_LARGEST_WRITES = re.compile(r"\.\.inf +\|.*\| (.*?) *\|$")
_LIBC = ctypes.CDLL(None)


class Route(NamedTuple):
    name: str  # UCX's transport and device, such as "rc_mlx5/mlx5_0:1"
    is_local: bool  # the route leads to a peer on this machine


class UcxLog:
    """Reads UCX's log from a temporary file.

    A user who has set up UCX's log keeps those settings. The file then stays empty, and no routes
    are known.
    """

    def __init__(self) -> None:
        self.routes: list[Route] = []  # in the order in which UCX chose them
        self._file = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._table_is_local = False
        if not any(name in os.environ for name in _USERS_SETTINGS):
            os.environ["UCX_LOG_FILE"] = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
            os.environ["UCX_PROTO_INFO"] = "*put*(multi)*"

    def relay(self) -> None:
        """Logs what UCX has written since the last call."""
        _LIBC.fflush(None)
        for line in self._file.readlines():
            if not _TABLE_LINE.search(line):
                log.warning("%s", line.rstrip())
            elif "cfg#" in line:
                self._table_is_local = "inter-node" not in line
            elif row := _LARGEST_WRITES.search(line):
                self._add_route(row[1])

    def _add_route(self, name: str) -> None:
        is_new = all(route.name != name for route in self.routes)
        self.routes.append(Route(name, self._table_is_local))
        if is_new and "tcp/" in name:
            log.warning(
                "UCX sends pages over TCP (%s), which is far slower than RDMA or shared memory",
                name,
            )
        elif is_new:
            log.info("UCX sends pages over %s", name)


@cache
def capture() -> UcxLog:
    """Call this before UCX is loaded. UCX has one log for the whole process."""
    return UcxLog()
