"""Sets up NIXL's UCX backend, and finds out which route it takes to each peer."""

import os
from concurrent.futures import Future

from kvbaton.transport import ucx_log
from kvbaton.transport.base import Region
from kvbaton.transport.nixl import Descriptor, NixlTransport

# This is the environment for workers that share a host and a user. UCX then opens no TCP port,
# which any local user could write to. Its own messages go through POSIX shared memory, since System
# V's would be open to the user's group.
ONE_HOST_ENVIRONMENT = {
    # Beside an NVIDIA card, NIXL refuses a list without cuda_copy.
    "UCX_TLS": "cma,posix,self,cuda_copy,cuda_ipc",
    # In shared memory, only this check fails a write to a dead peer.
    "UCX_KEEPALIVE_INTERVAL": "1s",
    "UCX_WARN_INVALID_CONFIG": "n",  # a host need not have all of those transports
    "UCX_WARN_UNUSED_ENV_VARS": "n",
}


class UcxTransport(NixlTransport):
    def __init__(self, region: Region, loopback: bool, timeout_s: float) -> None:
        # A dead link becomes an error.
        os.environ.setdefault("UCX_TCP_USER_TIMEOUT", f"{timeout_s:g}s")
        os.environ.setdefault("UCX_MM_ERROR_HANDLING", "y")  # or same-host traffic goes over TCP
        os.environ.setdefault("UCX_CMA_SEG_SIZE", "8m")  # on one host, a page is one system call
        if loopback:
            os.environ.setdefault("UCX_NET_DEVICES", "lo")
        self._log = ucx_log.capture()
        # This many of the routes in the log are known to lead to earlier peers.
        self._num_routes_taken = 0
        try:
            super().__init__(region, "UCX")
        finally:
            self._log.relay()

    def ping(self) -> "Future[None]":
        self._jobs.put(self._log.relay)
        return super().ping()

    def _find_route(self, peer: Descriptor) -> str:
        """UCX logs a route only for the first peer that takes it, and does not name that peer.

        So a route that is new is this peer's. Otherwise the peer shares an earlier one. If several
        fit, all are named.
        """
        self._log.relay()
        is_local = peer.boot_id == self._own.boot_id
        routes = self._log.routes
        # UCX takes a container or a network namespace on this machine for another machine.
        is_local = is_local and any(route.is_local for route in routes)
        new_routes = routes[self._num_routes_taken :]
        names = [route.name for route in new_routes if route.is_local == is_local]
        if not names:
            names = [route.name for route in routes if route.is_local == is_local]
        other_agents = {posted.peer.agent for posted in self._posted} - {peer.agent}
        if all(self._peers[agent].route for agent in other_agents):
            # No other first write is under way, to which a new route could belong.
            self._num_routes_taken = len(routes)
        return f"ucx {' or '.join(sorted(set(names)))}".strip()
