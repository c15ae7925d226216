"""`kvbaton serve`: starts each role as a process of its own, restarts those that die, and leaves none behind."""

import logging
import math
import signal
import socket
import threading
import time
from dataclasses import replace
from http.client import HTTPConnection, HTTPException
from itertools import cycle, islice
from typing import NamedTuple

from kvbaton.cli.child import EXIT_REFUSED, ChildProcess
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.hardware import free_host_memory, gpu_memory, num_cores
from kvbaton.server.options import ServerOptions
from kvbaton.server.protocol.addresses import join_address, listen, resolve

log = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"


class RankShare(NamedTuple):
    gpu: str | None
    memory: int


def share_devices(device: str, num_ranks: int) -> list[RankShare]:
    """GPUs are dealt out in turn, and shared if there are too few."""
    if device == "cpu":
        return [RankShare(None, free_host_memory() // num_ranks)] * num_ranks
    memory = gpu_memory()
    dealt = list(islice(cycle(memory), num_ranks))
    return [RankShare(gpu, memory[gpu] // dealt.count(gpu)) for gpu in dealt]


def _plan_workers(options: ServerOptions, bootstrap: str) -> list[ChildProcess]:
    """Divides this host's cores, memory and GPUs among the workers. Decode workers get the cores that are left over."""
    roles = [("decode", options.decode_tp_size or options.tp_size)] * options.decode_workers
    roles += [("prefill", options.prefill_tp_size or options.tp_size)] * options.prefill_workers
    tp_sizes = [tp_size for _, tp_size in roles]
    options = replace(options, tp_slices=options.tp_slices or math.lcm(*tp_sizes))
    shares = share_devices(options.device, sum(tp_sizes))
    memory = min(share.memory for share in shares)
    configs = {size: EngineConfig(replace(options, tp_size=size)) for size in sorted(set(tp_sizes), reverse=True)}
    pool_tokens = {size: config.num_pool_pages(memory) * config.page_size for size, config in configs.items()}
    cores_per_rank, spare_cores = divmod(num_cores(), sum(tp_sizes))
    workers = []
    for role, tp_size in roles:
        own_shares, shares = shares[:tp_size], shares[tp_size:]
        gpus = [share.gpu for share in own_shares if share.gpu]
        if len(set(gpus)) < len(gpus):
            raise ValueError(f"a worker of {tp_size} ranks needs {tp_size} GPUs, and this host has {len(set(gpus))}")
        spare_cores -= tp_size
        cores = cores_per_rank + 1 if spare_cores >= 0 else cores_per_rank
        own_options = replace(
            options,
            host=_LOOPBACK,
            port=None,
            bootstrap=bootstrap,
            disaggregation_mode=role,
            tp_size=tp_size,
            threads=options.threads or max(1, cores),
            max_total_tokens=pool_tokens[tp_size],
            mem_fraction_static=None,
        )
        environment = {"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {}
        workers.append(ChildProcess(f"{role} worker", "worker", own_options, environment))
    return workers


def _plan_processes(options: ServerOptions, http_port: int) -> list[ChildProcess]:
    """The router comes first. Only it listens on `--host`."""
    with listen(_LOOPBACK, 0) as unused:
        bootstrap_port = unused.getsockname()[1]
    bootstrap = join_address(_LOOPBACK, bootstrap_port)
    workers = _plan_workers(options, bootstrap)
    router_options = replace(options, port=http_port, bootstrap=bootstrap, min_workers=len(workers))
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
    host, port = _reachable_host(options.host), reserved.getsockname()[1]
    children = _plan_processes(options, port)
    router = children[0]
    terminated = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    reserved.close()
    try:
        for child in children:
            child.start()
        while not _is_healthy(host, port):
            if terminated.wait(0.1):
                return 0
            for child in children:
                if (status := child.exit_status()) is not None:
                    if status != EXIT_REFUSED:
                        log.error("the %s exited with status %d while starting", child.name, status)
                    return EXIT_REFUSED
        log.setLevel(logging.INFO)  # whatever --log-level says, since this line has the address
        log.info("ready in %.1f s: http://%s", time.monotonic() - began, join_address(host, port))
        while not terminated.wait(0.25):
            for child in children:
                child.keep_alive()
        if router.process:  # the others serve until it has drained
            router.process.terminate()
            router.process.wait()
        return 0
    finally:
        for child in children:
            child.stop()
