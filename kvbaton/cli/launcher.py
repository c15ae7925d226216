"""`kvbaton serve`: starts each role as a process of its own, restarts those that die, and leaves none behind."""

import logging
import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field, replace
from http.client import HTTPConnection, HTTPException
from itertools import cycle, islice

from kvbaton.cli.flags import Options, command_line
from kvbaton.engine.config import Blueprint, cores, free_host_memory, gpus
from kvbaton.server.protocol.addresses import join_address, listen, resolve

log = logging.getLogger(__name__)

_TETHER = "KVBATON_EXIT_WITH_STDIN"
_LONGEST_BACK_OFF, _HEALTHY_AFTER = 30.0, 10.0


def follow_launcher() -> None:
    """In a child: exit when the launcher does, however it dies. The pipe on standard input closes then."""

    def wait() -> None:
        os.read(0, 1)
        os._exit(1)

    if os.environ.pop(_TETHER, None):
        threading.Thread(target=wait, name="tether", daemon=True).start()


@dataclass
class Child:
    name: str
    command: str
    options: Options
    environment: dict[str, str] = field(default_factory=dict)
    process: "subprocess.Popen[bytes] | None" = None
    started: float = 0.0
    back_off: float = 0.0

    def start(self) -> None:
        arguments, secrets = command_line(self.command, self.options)
        # A group of its own keeps the terminal's Ctrl-C for the launcher alone.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "kvbaton", *arguments],
            stdin=subprocess.PIPE,
            env=os.environ | secrets | self.environment | {_TETHER: "1"},
            process_group=0,
        )
        self.started = time.monotonic()

    def status(self) -> int | None:
        return None if self.process is None else self.process.poll()

    def keep_alive(self) -> None:
        now = time.monotonic()
        if self.process is None and now >= self.started:
            self.start()
        elif self.process and (status := self.status()) is not None:
            lasted = now - self.started > _HEALTHY_AFTER + self.back_off
            self.back_off = 0.25 if lasted else min(max(2 * self.back_off, 0.25), _LONGEST_BACK_OFF)
            log.warning("the %s exited with status %d; restarting it in %.2g s", self.name, status, self.back_off)
            self.stop()
            self.started = now + self.back_off

    def stop(self) -> None:
        if self.process:
            with self.process:
                self.process.kill()
        self.process = None


def _places(device: str, count: int) -> list[tuple[str | None, int]]:
    """Each rank's GPU and its share of memory. GPUs are dealt out in turn, and shared if there are too few."""
    if device == "cpu":
        return [(None, free_host_memory() // count)] * count
    memory = gpus()
    dealt = list(islice(cycle(memory), count))
    return [(gpu, memory[gpu] // dealt.count(gpu)) for gpu in dealt]


def _children(options: Options, port: int) -> list[Child]:
    """The router comes first. Only it listens on `--host`."""
    degrees = {
        "decode": options.decode_tp_size or options.tp_size,
        "prefill": options.prefill_tp_size or options.tp_size,
    }
    roles = ["decode"] * options.decode_workers + ["prefill"] * options.prefill_workers
    sizes = [degrees[role] for role in roles]
    options = replace(options, tp_slices=options.tp_slices or math.lcm(*sizes))
    places = _places(options.device, sum(sizes))
    memory = min(share for _, share in places)
    pages = {size: Blueprint(replace(options, tp_size=size)).pool_pages(memory) for size in sorted(set(sizes))[::-1]}
    with listen("127.0.0.1", 0) as probe:
        inner = replace(options, host="127.0.0.1", port=probe.getsockname()[1])
    address = join_address(inner.host, inner.port or 0)
    children = [
        Child("router", "router", replace(options, port=port, bootstrap=address, min_workers=len(roles))),
        Child("bootstrap service", "bootstrap", inner),
    ]
    worker, dealt = replace(inner, port=None, bootstrap=address, mem_fraction_static=None), iter(places)
    each, spare = divmod(cores(), sum(sizes))
    for role, size in zip(roles, sizes, strict=True):
        spare -= size
        own = replace(worker, disaggregation_mode=role, tp_size=size, max_total_tokens=pages[size] * options.page_size)
        own = replace(own, threads=options.threads or max(1, each + (spare >= 0)))
        visible = [gpu for gpu, _ in islice(dealt, size) if gpu]
        if len(set(visible)) < len(visible):
            raise ValueError(f"a worker of {size} ranks needs {size} GPUs, and this host has {len(set(visible))}")
        environment = {"CUDA_VISIBLE_DEVICES": ",".join(visible)} if visible else {}
        children.append(Child(f"{role} worker", "worker", own, environment))
    return children


def _healthy(host: str, port: int) -> bool:
    connection = HTTPConnection(host, port, timeout=1)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except (OSError, HTTPException):
        return False
    finally:
        connection.close()


def serve(options: Options, reserved: socket.socket) -> int:
    """`reserved` has the HTTP port until the router can take it."""
    began, port = time.monotonic(), reserved.getsockname()[1]
    children = _children(options, port)
    router, *others = children
    host = options.host if not resolve(options.host).is_unspecified else "::1" if ":" in options.host else "127.0.0.1"
    terminated = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    reserved.close()
    try:
        for child in children:
            child.start()
        while not _healthy(host, port):
            if terminated.wait(0.1):
                return 0
            for child in children:
                if (status := child.status()) is not None:
                    if status != 2:  # which means that it has said why
                        log.error("the %s exited with status %d while starting", child.name, status)
                    return 2
        log.info("ready in %.1f s: http://%s", time.monotonic() - began, join_address(host, port))
        while not terminated.wait(0.25):
            if (status := router.status()) is not None:
                log.error("the router exited with status %d", status)
                return 1
            for child in others:
                child.keep_alive()
        if router.process:  # the others serve until it has drained
            router.process.terminate()
            router.process.wait()
        return 0
    finally:
        for child in children:
            child.stop()
