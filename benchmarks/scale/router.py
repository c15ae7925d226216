"""What a token costs the router, with 64 simulated workers and 1,000 streams."""

import itertools
import json
import re
import resource
import selectors
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from statistics import median
from typing import NamedTuple

import httpx
import psutil

from benchmarks.scale.simulated_workers import TOKEN_EVENT, SimulatedWorker
from benchmarks.servers import KVBATON, cpu_seconds, show
from kvbaton.server.protocol.addresses import listen
from kvbaton.server.protocol.messages import Role
from kvbaton.server.protocol.timeouts import POLL_INTERVAL_S

_WORKERS, _STREAMS, _SECONDS, _ROUNDS = 64, 1000, 5, 3
_PATIENCE_S = 120
_SCRAPES = 100
_STEPS_AHEAD = 4  # of what the clients have read, when the router is given all that it takes
_ENDLESS = json.dumps({"prompt": list(range(200)), "max_tokens": 10**5, "stream": True})
_END_OF_REPLY = b"0\r\n\r\n"


def http_request(body: str) -> bytes:
    return f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


class Load(NamedTuple):
    tokens_per_s: float
    core_share: float

    @property
    def microseconds(self) -> float:
        """For each token, with all else that the router does."""
        return 1e6 * self.core_share / self.tokens_per_s


class Fleet:
    """The workers and the clients of one router, all on this thread.

    A client whose reply has ended sends the next of `requests`.
    """

    def __init__(
        self,
        router: psutil.Process,
        port: int,
        workers: list[SimulatedWorker],
        requests: Iterator[bytes],
    ) -> None:
        self._router, self._port, self._workers = router, port, workers
        self._requests = requests
        self._readers = selectors.DefaultSelector()
        self._num_events = 0
        self._next_heartbeat = 0.0

    @property
    def num_streams(self) -> int:
        return sum(len(worker.next_serials) for worker in self._workers)

    @property
    def router_mb(self) -> float:
        return float(self._router.memory_info().rss / 1e6)

    def milliseconds_for_a_scrape(self) -> float:
        """Gives the router's CPU time for a scrape that comes after every worker has sent new figures."""
        cpu_before = cpu_seconds([self._router])
        with httpx.Client() as client:
            for _ in range(_SCRAPES):
                for worker in self._workers:
                    worker.send_metrics()
                client.get(f"http://127.0.0.1:{self._port}/metrics").raise_for_status()
        return 1000 * (cpu_seconds([self._router]) - cpu_before) / _SCRAPES

    def metrics(self) -> str:
        return httpx.get(f"http://127.0.0.1:{self._port}/metrics").text

    def start_streams(self, count: int) -> None:
        deadline = time.monotonic() + _PATIENCE_S
        while not self._is_healthy():
            self._turn(deadline)
        for _ in range(count):
            client = socket.create_connection(("127.0.0.1", self._port))
            client.sendall(next(self._requests))
            self._readers.register(client, selectors.EVENT_READ)
            self._turn(deadline)
        while self.num_streams < count:
            self._turn(deadline)

    def carry(self, rate: int | None, seconds: float) -> Load:
        """Offers each stream `rate` tokens a second, or as many as the router takes, and waits for them all."""
        began = time.monotonic()
        cpu_before = cpu_seconds([self._router])
        max_unread = (_STEPS_AHEAD - 1) * len(self._readers.get_map())
        num_steps = 0
        num_sent = 0
        self._num_events = 0
        while (elapsed := time.monotonic() - began) < seconds or self._num_events < num_sent:
            is_due = num_steps <= elapsed * rate if rate else num_sent - self._num_events <= max_unread
            if elapsed < seconds and is_due:
                num_steps += 1
                num_sent += sum(worker.step() for worker in self._workers)
            self._turn(began + _PATIENCE_S)
        return Load(self._num_events / elapsed, (cpu_seconds([self._router]) - cpu_before) / elapsed)

    def close(self) -> None:
        for key in self._readers.get_map().values():
            key.fileobj.close()
        for worker in self._workers:
            worker.close()

    def _is_healthy(self) -> bool:
        try:
            with socket.create_connection(("127.0.0.1", self._port), timeout=0.2) as client:
                client.sendall(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n")
                return client.recv(12) == b"HTTP/1.1 200"
        except OSError:
            return False

    def _turn(self, deadline: float) -> None:
        if (now := time.monotonic()) > deadline:
            raise SystemExit(f"the router is stuck, with {self.num_streams} streams")
        if now > self._next_heartbeat:
            self._next_heartbeat = now + POLL_INTERVAL_S
            for worker in self._workers:
                worker.heartbeat()
        for worker in self._workers:
            worker.answer()
        time.sleep(0.002)
        for key, _ in self._readers.select(timeout=0):
            received = key.fileobj.recv(1 << 20)
            self._num_events += received.count(TOKEN_EVENT)
            if received.endswith(_END_OF_REPLY):
                key.fileobj.sendall(next(self._requests))


@contextmanager
def running_fleet(
    num_workers: int,
    num_streams: int,
    make_worker: Callable[[str, Role, str], SimulatedWorker] = SimulatedWorker,
    requests: Iterator[bytes] | None = None,
) -> Iterator[Fleet]:
    """By default the streams never end."""
    with listen("127.0.0.1", 0) as one, listen("127.0.0.1", 0) as other:
        port, inner = one.getsockname()[1], other.getsockname()[1]
    bootstrap = f"127.0.0.1:{inner}"

    def start(*words: str) -> psutil.Process:
        process = psutil.Popen([*KVBATON, *words], stderr=subprocess.DEVNULL)
        stack.callback(process.kill)
        return process

    with ExitStack() as stack:
        start("bootstrap", f"--port={inner}")
        router = start("router", f"--port={port}", f"--bootstrap={bootstrap}", f"--min-workers={num_workers}")
        workers = [make_worker(str(n), ("prefill", "decode")[n % 2], bootstrap) for n in range(num_workers)]
        fleet = Fleet(router, port, workers, requests or itertools.repeat(http_request(_ENDLESS)))
        stack.callback(fleet.close)
        fleet.start_streams(num_streams)
        yield fleet
        if not re.search(r"^kvbaton:num_migrations_total\S* 0.0$", fleet.metrics(), re.MULTILINE):
            raise SystemExit("the router moved streams, as if a worker had been lost")


def allow_many_files() -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))


def cost_of_a_token() -> None:
    allow_many_files()
    loads: dict[int | None, list[Load]] = {3: [], None: []}
    for _ in range(_ROUNDS):
        with running_fleet(_WORKERS, _STREAMS) as fleet:
            for rate, measured in loads.items():
                measured.append(fleet.carry(rate, _SECONDS))
    for rate, measured in loads.items():
        title = f"Router, {_STREAMS} streams " + (f"at {rate} tokens/s" if rate else "saturated")
        speeds = [load.tokens_per_s for load in measured]
        show(title, f"{median(speeds):.0f} tokens/s ({min(speeds):.0f} to {max(speeds):.0f})")
        show(f"{title}: CPU time a token", f"{median(load.microseconds for load in measured):.1f} us")
