"""Runs a deployment on one host: starts a process for each role, restarts those that die, and leaves none behind."""

import logging
import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import NamedTuple

from kvbaton.cli.child import EXIT_NO_ROOM, EXIT_REFUSED, REFUSALS, ChildProcess
from kvbaton.cli.run_folder import run_folder
from kvbaton.cli.stop_signals import StopSignals
from kvbaton.cli.worker_plan import plan_workers
from kvbaton.engine.checkpoint.updates import copy_checkpoint
from kvbaton.engine.config import EngineConfig
from kvbaton.server.options import ServerOptions
from kvbaton.server.protocol.addresses import join_address, listen, resolve

log = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
_MAX_COPIED_BYTES = 16e9  # of weights, unless a folder is named for the copies


class _Processes(NamedTuple):
    router: ChildProcess
    bootstrap: ChildProcess
    workers: list[ChildProcess]

    @property
    def children(self) -> list[ChildProcess]:
        return [self.router, self.bootstrap, *self.workers]


def _plan_processes(options: ServerOptions, http_port: int) -> _Processes:
    """Only the router listens on `--host`. The other processes stay on loopback."""
    with listen(_LOOPBACK, 0) as unused:
        bootstrap_port = unused.getsockname()[1]
    bootstrap = join_address(_LOOPBACK, bootstrap_port)
    workers = plan_workers(replace(options, host=_LOOPBACK, port=None, bootstrap=bootstrap))
    num_dp_groups = sum(worker.options.dp_size for worker in workers)
    router_options = replace(options, port=http_port, bootstrap=bootstrap, min_workers=num_dp_groups)
    bootstrap_options = replace(options, host=_LOOPBACK, port=bootstrap_port)
    return _Processes(
        router=ChildProcess("router", "router", router_options),
        bootstrap=ChildProcess("bootstrap service", "bootstrap", bootstrap_options),
        workers=workers,
    )


def _reachable_host(host: str) -> str:
    if resolve(host).is_unspecified:
        return "::1" if ":" in host else _LOOPBACK
    return host


def _is_healthy(host: str, port: int) -> bool:
    connection = HTTPConnection(host, port, timeout=1)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except (OSError, HTTPException):
        return False
    finally:
        connection.close()


def _with_weight_copies(options: ServerOptions, folder: Path) -> ServerOptions:
    """Serves from a copy of the checkpoint, if weights can be updated.

    Trainers overwrite their folder, which may be --model-path too, and a worker that restarts needs the same weights.
    """
    if not (options.admin_api_key or options.open_admin_routes):
        return options
    config = EngineConfig(replace(options, tp_size=1, dp_size=1, pp_size=1))
    if config.weight_bytes + config.mapped_bytes > _MAX_COPIED_BYTES and not options.weight_copy_dir:
        log.warning("without --weight-copy-dir, a worker cannot restart on weights whose files have been overwritten")
        return options
    copy_checkpoint(config.checkpoints["target"].path, folder / "first")
    return replace(options, model_path=str(folder / "first"), weight_copy_dir=str(folder))


def _has_other_weights(worker: ChildProcess) -> bool:
    """Says whether the deployment has refused a worker whose checkpoint is valid.

    That means that the checkpoint has been overwritten since the other workers started.
    """
    if worker.command != "worker" or worker.exit_status() not in REFUSALS:
        return False
    try:
        EngineConfig(worker.options)
    except (ValueError, OSError):
        return False
    return True


class Deployment:
    """Looks after the processes. `reserved` keeps the HTTP port until the router can take it."""

    def __init__(self, options: ServerOptions, reserved: socket.socket) -> None:
        self._options = options
        self._reserved = reserved
        self._host = _reachable_host(options.host)
        self._port = reserved.getsockname()[1]
        self._processes = _plan_processes(options, self._port)
        self._with_old_pools: set[ChildProcess] = set()  # workers that have died, whose pools others may still map
        self.url = f"http://{join_address(self._host, self._port)}"

    def start(self) -> None:
        self._reserved.close()
        for child in self._processes.children:
            child.start()

    def is_healthy(self) -> bool:
        return _is_healthy(self._host, self._port)

    def has_failed_to_start(self) -> bool:
        for child in self._processes.children:
            status = child.exit_status()
            if status is None:
                continue
            if status not in REFUSALS:  # a child that refuses to run has said why
                log.error("the %s exited with status %d while starting", child.name, status)
            return True
        return False

    def note_ready(self) -> None:
        """From now on, a router that restarts serves with whichever workers are ready."""
        router = self._processes.router
        router.options = replace(router.options, min_workers=1)

    def keep_alive(self) -> None:
        """Restarts the processes that have died. Call this often."""
        for child in self._processes.children:
            if _has_other_weights(child) and not self.is_healthy():
                model_path = self._options.model_path
                log.warning("nothing is served, and %s may have changed; restarting every worker", model_path)
                for worker in self._processes.workers:
                    worker.drain()
            status = child.keep_alive()
            if status is not None and child.command == "worker" and self._options.device == "cuda":
                self._free_old_pool(child, status)

    def _free_old_pool(self, worker: ChildProcess, status: int) -> None:
        """Restarts the other workers, once, if a dead worker's successor finds no room on its GPUs.

        A worker that has written to another's pool keeps it mapped, and so in the GPU's memory, until it exits itself.
        """
        if status not in REFUSALS:
            self._with_old_pools.add(worker)
        elif status == EXIT_NO_ROOM and worker in self._with_old_pools:
            self._with_old_pools.clear()
            others = [other for other in self._processes.workers if other.process]
            if others:
                log.warning("the other workers may still map the dead %s's GPU memory; restarting them", worker.name)
            for other in others:
                other.drain()
                other.stop()

    def drain(self) -> None:
        self._processes.router.drain()  # the workers finish the router's requests meanwhile

    def stop(self) -> None:
        for child in self._processes.children:
            child.stop()


@contextmanager
def plan_deployment(options: ServerOptions, reserved: socket.socket) -> Iterator[Deployment]:
    """Gives a deployment that has not started yet, and stops its processes at the end of the block."""
    # Without a secret, any local process could join as a router, and so get round the API keys.
    options = replace(options, cluster_secret=options.cluster_secret or secrets.token_hex(16))
    with run_folder(options.weight_copy_dir) as folder:
        # The bootstrap service finds the current weights there, even if all the children die at once.
        options = replace(options, state_file=str(folder / "state.json"))
        deployment = Deployment(_with_weight_copies(options, folder), reserved)
        try:
            yield deployment
        finally:
            deployment.stop()


def serve(options: ServerOptions, reserved: socket.socket) -> int:
    """Runs a deployment until a signal stops it, and returns the exit status."""
    began = time.monotonic()
    with plan_deployment(options, reserved) as deployment:
        stop = StopSignals()
        deployment.start()
        while not deployment.is_healthy():
            if stop.wait(0.1):
                return 0
            if deployment.has_failed_to_start():
                return EXIT_REFUSED
        log.setLevel(logging.INFO)  # whatever --log-level says, since this line has the address
        log.info("ready in %.1f s: %s", time.monotonic() - began, deployment.url)
        deployment.note_ready()
        while not stop.wait(0.25):
            deployment.keep_alive()
        deployment.drain()
        return 0
