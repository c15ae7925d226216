"""Starts the ranks of one worker on this host, and joins them to those on other hosts."""

import logging
import os
import shutil
import tempfile
import threading
from dataclasses import replace
from datetime import timedelta

from kvbaton.cli.flags import Options
from kvbaton.cli.launcher import Child
from kvbaton.engine.config import Blueprint, cores
from kvbaton.server.protocol.addresses import route_to

log = logging.getLogger(__name__)

_RANK, _STORE = "KVBATON_RANK", "KVBATON_RENDEZVOUS"
_JOIN_WITHIN = timedelta(hours=1)  # also the limit on any sum: the ranks' first waits for the slowest to load


def under_torchrun(options: Options) -> Options:
    env = os.environ
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= env.keys() or _RANK in env:
        return options
    size, local = int(env["WORLD_SIZE"]), int(env.get("LOCAL_WORLD_SIZE", 1))
    if options.tp_size not in (1, size):
        raise ValueError(f"--tp-size is {options.tp_size}, but WORLD_SIZE is {size}")
    env[_RANK], env[_STORE] = env["RANK"], "env://"
    return replace(
        options, tp_size=size, nnodes=size // local, dist_init_addr=f"{env['MASTER_ADDR']}:{env['MASTER_PORT']}"
    )


def _watch(child: Child) -> None:
    assert child.process is not None
    status = child.process.wait()
    if status != 2:  # which means that it has said why
        log.error("%s exited with status %d, so this worker goes down", child.name, status)
    os._exit(status if status == 2 else 1)


def start_ranks(options: Options) -> tuple[int, Options]:
    """This process's rank, and its options. The first rank on each host starts the others there."""
    local, uneven = divmod(options.tp_size, options.nnodes)
    if uneven or options.node_rank >= options.nnodes:
        raise ValueError("--nnodes must divide --tp-size, and --node-rank be below --nnodes")
    if options.nnodes > 1 and not options.dist_init_addr:
        raise ValueError("--nnodes needs --dist-init-addr, where node 0 listens for the others")
    if options.tp_size == 1:
        return 0, options
    options = replace(options, threads=options.threads or max(1, cores() // local))
    rank = int(os.environ.get(_RANK, options.node_rank * local))
    if _RANK not in os.environ:
        Blueprint(replace(options, device="cpu", kernel_backend="auto"))  # so a mistake is reported once
        # On one host a file will do, and nothing listens beyond loopback.
        where = (
            f"tcp://{options.dist_init_addr}"
            if options.nnodes > 1
            else f"file://{tempfile.mkdtemp(prefix='kvbaton-')}/store"
        )
        os.environ[_STORE] = where
        for other in range(rank + 1, rank + local):
            child = Child(f"rank {other}", "worker", options, {_RANK: str(other)})
            child.start()
            threading.Thread(target=_watch, args=(child,), name="watch", daemon=True).start()
    if options.device == "cuda":  # one visible GPU for each rank, so that every thread finds it
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(local)))).split(",")
        if len(visible) < local:
            raise ValueError(f"{local} ranks on this host need {local} GPUs, and {len(visible)} are visible")
        os.environ["CUDA_VISIBLE_DEVICES"] = visible[rank % local]
    return rank, options


def join(rank: int, options: Options) -> None:
    if options.tp_size == 1:
        return
    import psutil
    import torch.distributed as dist

    ours = route_to(options.dist_init_addr or "") if options.nnodes > 1 else "127.0.0.1"
    for name, addresses in psutil.net_if_addrs().items():  # gloo would go by the host's name, often a loopback one
        if any(address.address == ours for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
    backend = "cpu:gloo,cuda:nccl" if options.device == "cuda" else "gloo"
    dist.init_process_group(backend, os.environ[_STORE], _JOIN_WITHIN, options.tp_size, rank)


def tidy() -> None:
    """Once every rank has joined every group, the rendezvous file has done its job."""
    if (where := os.environ.get(_STORE, "")).startswith("file://"):
        shutil.rmtree(os.path.dirname(where.removeprefix("file://")), ignore_errors=True)
