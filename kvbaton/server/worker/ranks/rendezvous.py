"""Lets a worker's ranks find each other. Their launcher names the place in an environment variable."""

import logging
import os
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from kvbaton.server.options import ServerOptions
from kvbaton.server.protocol.addresses import route_to
from kvbaton.server.protocol.timeouts import RANK_JOIN_TIMEOUT_S

log = logging.getLogger(__name__)

URL_VARIABLE = "KVBATON_RENDEZVOUS"
_NAME_WAIT_S = 120


def new_url(options: ServerOptions) -> str:
    """Chooses the meeting place. On one host a file will do, so nothing listens beyond loopback.

    NCCL reads that file for as long as the worker runs. So it is a file in this process's memory,
    which lasts exactly that long, however the process ends.
    """
    if options.nnodes > 1:
        return f"tcp://{options.dist_init_addr}"
    descriptor = os.memfd_create("kvbaton-rendezvous")
    return f"file://{Path('/proc/self').resolve()}/fd/{descriptor}"


def _route_to_host_0(options: ServerOptions) -> str:
    """Waits for the first host's name, which under Kubernetes appears some seconds after its pod."""
    for attempt in range(_NAME_WAIT_S if options.node_rank else 0):
        try:
            return route_to(options.dist_init_addr or "")
        except OSError as error:
            if attempt == 0:
                log.warning("%s; trying for %d s", error, _NAME_WAIT_S)
            time.sleep(1)
    return route_to(options.dist_init_addr or "")


def own_address(options: ServerOptions) -> str:
    """Returns the address at which the other ranks reach this one, whatever `--host` is."""
    return _route_to_host_0(options) if options.nnodes > 1 else "127.0.0.1"


def join(rank: int, options: ServerOptions) -> None:
    if options.parallel_sizes.num_ranks == 1:
        return
    import psutil
    import torch.distributed as dist

    # Left alone, gloo goes by the host's name, which is often a loopback address. NCCL takes the first
    # interface that it finds, which the other hosts may not reach.
    our_address = own_address(options)
    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address == our_address for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")  # without "=", it is a prefix
    dist.init_process_group(
        backend="cpu:gloo,cuda:nccl" if options.device == "cuda" else "gloo",
        init_method=os.environ[URL_VARIABLE],
        timeout=timedelta(seconds=RANK_JOIN_TIMEOUT_S),
        world_size=options.parallel_sizes.num_ranks,
        rank=rank,
    )


def calm_gloo_threads() -> None:
    """Keeps gloo's threads from interrupting the thread that woke them.

    gloo's socket thread spins while another thread holds its lock. On a busy core it would spin for
    a whole time slice.
    """
    for name in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # that thread has ended, or a sandbox forbids this; it only costs time
            if "gloo" in name.read_text():
                os.sched_setscheduler(int(name.parent.name), os.SCHED_BATCH, os.sched_param(0))
