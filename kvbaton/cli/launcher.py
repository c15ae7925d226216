"""`kvbaton serve`: starts each role as a process of its own, restarts those that die, and leaves none behind."""

import logging
import math
import os
import secrets
import socket
import time
from dataclasses import replace
from http.client import HTTPConnection, HTTPException
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

from kvbaton.cli.child import EXIT_REFUSED, ChildProcess
from kvbaton.cli.one_host_transport import with_one_host_transport
from kvbaton.cli.run_folder import run_folder
from kvbaton.cli.stop_signals import StopSignals
from kvbaton.engine.checkpoint.updates import copy_checkpoint
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.hardware import find_gpus, free_host_memory, num_cores
from kvbaton.refusals import InputError
from kvbaton.server.options import ServerOptions
from kvbaton.server.protocol.addresses import join_address, listen, resolve
from kvbaton.server.worker import shared_cores
from kvbaton.transport.ucx import ONE_HOST_ENVIRONMENT

log = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
_TWO_COPIES_SHARE = 0.9  # of a rank's memory
_MAX_COPIED_BYTES = 16e9  # unless a folder is named for the copies


class RankShare(NamedTuple):
    gpu: str | None
    memory: int


def share_devices(device: str, num_ranks: int) -> list[RankShare]:
    """GPUs are dealt out in turn, and shared if there are too few."""
    if device == "cpu":
        return [RankShare(None, free_host_memory() // num_ranks)] * num_ranks
    gpus = find_gpus()
    dealt = list(islice(cycle(gpus), num_ranks))
    return [RankShare(gpu, gpus[gpu].memory // dealt.count(gpu)) for gpu in dealt]


def _plan_workers(options: ServerOptions, bootstrap: str) -> list[ChildProcess]:
    """Divides this host's cores, memory and GPUs among the workers. Decode workers get the cores that are left over."""
    options = with_one_host_transport(options)
    roles = options.worker_roles
    parallel_sizes = {role: options.for_role(role).parallel_sizes for role in roles}
    options = replace(options, tp_slices=options.tp_slices or math.lcm(*(each.tp for each in parallel_sizes.values())))
    all_ranks = sum(parallel_sizes[role].num_ranks for role in roles)
    shares = share_devices(options.device, all_ranks)
    memory = min(share.memory for share in shares)
    configs = {role: EngineConfig(options.for_role(role)) for role in parallel_sizes}
    num_pages = {role: config.num_pool_pages(memory) for role, config in configs.items()}
    # Workers load an update at the same moment, so none can tell alone whether the memory that it sees is its own.
    fits_twice = all(
        2 * config.stage_weight_bytes(stage) + num_pages[role] * len(config.layout.bytes_of(stage))
        < _TWO_COPIES_SHARE * memory
        for role, config in configs.items()
        for stage in config.stages
    )
    cores_per_rank, spare_cores = divmod(num_cores(), all_ranks)
    workers = []
    for role in roles:
        num_ranks = parallel_sizes[role].num_ranks
        own_shares, shares = shares[:num_ranks], shares[num_ranks:]
        gpus = [share.gpu for share in own_shares if share.gpu]
        if len(set(gpus)) < len(gpus):
            raise InputError(
                f"a worker of {num_ranks} ranks needs {num_ranks} GPUs, and this host has {len(set(gpus))}"
            )
        spare_cores -= num_ranks
        cores = cores_per_rank + 1 if spare_cores >= 0 else cores_per_rank
        own_options = replace(
            options.for_role(role),
            host=_LOOPBACK,
            port=None,
            bootstrap=bootstrap,
            threads=options.threads or max(1, cores),
            max_total_tokens=num_pages[role] * configs[role].page_size,
            mem_fraction_static=None,
            update_weights_in_place=options.update_weights_in_place or not fits_twice,
        )
        environment = {name: value for name, value in ONE_HOST_ENVIRONMENT.items() if name not in os.environ}
        if gpus:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        workers.append(ChildProcess(f"{role} worker", "worker", own_options, environment))
    has_kernel_threads = all(config.backend == "cpu" for config in configs.values())
    if has_kernel_threads and not options.threads and 1 < len(workers) == all_ranks <= num_cores():
        _lend_idle_cores(workers)
    return workers


def _lend_idle_cores(workers: list[ChildProcess]) -> None:
    """Each gets a thread for every core, and owns as many cores as it had threads."""
    board, start = shared_cores.new_board(num_cores()), 0
    for worker in workers:
        own_cores = range(start, start + (worker.options.threads or 1))
        worker.environment |= shared_cores.environment_for(board, own_cores)
        worker.inherited_file = board
        worker.options = replace(worker.options, threads=num_cores())
        start = own_cores.stop


def _plan_processes(options: ServerOptions, http_port: int) -> list[ChildProcess]:
    """The router comes first. Only it listens on `--host`."""
    with listen(_LOOPBACK, 0) as unused:
        bootstrap_port = unused.getsockname()[1]
    bootstrap = join_address(_LOOPBACK, bootstrap_port)
    workers = _plan_workers(options, bootstrap)
    num_groups = sum(worker.options.dp_size for worker in workers)
    router_options = replace(options, port=http_port, bootstrap=bootstrap, min_workers=num_groups)
    return [
        ChildProcess("router", "router", router_options),
        ChildProcess("bootstrap service", "bootstrap", replace(options, host=_LOOPBACK, port=bootstrap_port)),
        *workers,
    ]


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


def serve(options: ServerOptions, reserved: socket.socket) -> int:
    """`reserved` has the HTTP port until the router can take it. Returns the exit status."""
    began = time.monotonic()
    # Without a secret, any local process could join as a router, and so get round the API keys.
    options = replace(options, cluster_secret=options.cluster_secret or secrets.token_hex(16))
    with run_folder(options.weight_copy_dir) as folder:
        # The bootstrap service finds the current weights there, even if all the children die at once.
        options = replace(options, state_file=str(folder / "state.json"))
        return _supervise(_with_weight_copies(options, folder), reserved, began)


def _with_weight_copies(options: ServerOptions, folder: Path) -> ServerOptions:
    """Trainers overwrite their folder, which may be --model-path too. A worker that restarts needs what it held."""
    if not (options.admin_api_key or options.open_admin_routes):
        return options
    config = EngineConfig(replace(options, tp_size=1, dp_size=1, pp_size=1))
    if config.weight_bytes > _MAX_COPIED_BYTES and not options.weight_copy_dir:
        log.warning("without --weight-copy-dir, a worker cannot restart on weights whose files have been overwritten")
        return options
    copy_checkpoint(str(config.checkpoints["target"].folder), folder / "first")
    return replace(options, model_path=str(folder / "first"), weight_copy_dir=str(folder))


def _is_locked_out(worker: ChildProcess) -> bool:
    """It was refused, though its checkpoint is sound. So that has been overwritten since the others started."""
    if worker.command != "worker" or worker.exit_status() != EXIT_REFUSED:
        return False
    try:
        EngineConfig(worker.options)
    except (ValueError, OSError):
        return False
    return True


def _supervise(options: ServerOptions, reserved: socket.socket, began: float) -> int:
    host, port = _reachable_host(options.host), reserved.getsockname()[1]
    children = _plan_processes(options, port)
    router, _, *workers = children
    stop = StopSignals()
    reserved.close()
    try:
        for child in children:
            child.start()
        while not _is_healthy(host, port):
            if stop.wait(0.1):
                return 0
            for child in children:
                if (status := child.exit_status()) is not None:
                    if status != EXIT_REFUSED:
                        log.error("the %s exited with status %d while starting", child.name, status)
                    return EXIT_REFUSED
        log.setLevel(logging.INFO)  # whatever --log-level says, since this line has the address
        log.info("ready in %.1f s: http://%s", time.monotonic() - began, join_address(host, port))
        router.options = replace(router.options, min_workers=1)  # if it restarts, it serves with whoever is ready
        while not stop.wait(0.25):
            for child in children:
                if _is_locked_out(child) and not _is_healthy(host, port):
                    log.warning(
                        "nothing is served, and %s may have changed; restarting every worker", options.model_path
                    )
                    for worker in workers:
                        worker.drain()
                child.keep_alive()
        router.drain()  # the others serve meanwhile
        return 0
    finally:
        for child in children:
            child.stop()
