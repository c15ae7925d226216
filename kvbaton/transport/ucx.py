"""NIXL's UCX backend: its settings, and which way it sends pages to each peer."""

import os
from concurrent.futures import Future

from kvbaton.transport import ucx_log
from kvbaton.transport.base import Region
from kvbaton.transport.nixl import Descriptor, NixlTransport

# The environment for workers that share a host and a user. UCX then opens no TCP port, which any local user could
# write to. Its own messages go through POSIX shared memory, since System V's would be open to the user's group.
ONE_HOST_ENVIRONMENT = {
    "UCX_TLS": "cma,posix,self,cuda_copy,cuda_ipc",  # beside an NVIDIA card, NIXL refuses a list without cuda_copy
    "UCX_KEEPALIVE_INTERVAL": "1s",  # in shared memory, only this check fails a write to a dead peer
    "UCX_WARN_INVALID_CONFIG": "n",  # a host need not have all of those transports
    "UCX_WARN_UNUSED_ENV_VARS": "n",
}


class UcxTransport(NixlTransport):
    def __init__(self, region: Region, loopback: bool, timeout_s: float) -> None:
        os.environ.setdefault("UCX_TCP_USER_TIMEOUT", f"{timeout_s:g}s")  # a dead link becomes an error
        os.environ.setdefault("UCX_MM_ERROR_HANDLING", "y")  # or same-host traffic goes over TCP
        os.environ.setdefault("UCX_CMA_SEG_SIZE", "8m")  # on one host, a page is one system call
        if loopback:
            os.environ.setdefault("UCX_NET_DEVICES", "lo")
        self._log = ucx_log.capture()
        self._num_routes_taken = 0  # of those in the log, how many are known to lead to earlier peers
        try:
            super().__init__(region, "UCX")
        finally:
            self._log.relay()

    def ping(self) -> "Future[None]":
        self._jobs.put(self._log.relay)
        return super().ping()

    def _find_route(self, peer: Descriptor) -> str:
        """UCX logs a route only for the first peer that takes it, and does not say which peer that is.

        So a route that is new is this peer's. Otherwise the peer shares an earlier one. If several fit, all are named.
        """
        self._log.relay()
        is_local = peer.boot_id == self._own.boot_id
        routes = self._log.routes
        new = [route.name for route in routes[self._num_routes_taken :] if route.is_local == is_local]
        names = new or [route.name for route in routes if route.is_local == is_local]
        if all(self._peers[posted.peer.agent].route for posted in self._posted if posted.peer.agent != peer.agent):
            self._num_routes_taken = len(routes)  # no other first write is under way, to which one could belong
        return f"ucx {' or '.join(sorted(set(names)))}".strip()
