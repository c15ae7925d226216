"""What a token costs the router, with 64 simulated workers and 1,000 streams."""

import json
import resource
import selectors
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from statistics import median
from typing import NamedTuple

import psutil

from benchmarks.scale.simulated_workers import SimulatedWorker
from benchmarks.servers import KVBATON, cpu_seconds, show
from kvbaton.server.protocol.addresses import listen
from kvbaton.server.protocol.timeouts import POLL_INTERVAL_S

_WORKERS, _STREAMS, _SECONDS, _ROUNDS = 64, 1000, 5, 3
_PATIENCE_S = 120
_STEPS_AHEAD = 4  # of what the clients have read, when the router is given all that it takes
_BODY = json.dumps({"prompt": list(range(200)), "max_tokens": 10**5, "stream": True}).encode()
_REQUEST = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s" % (len(_BODY), _BODY)


class Load(NamedTuple):
    tokens_per_s: float
    core_share: float

    @property
    def microseconds(self) -> float:
        """For each token, with all else that the router does."""
        return 1e6 * self.core_share / self.tokens_per_s


class Fleet:
    """The workers and the clients of one router, all on this thread."""

    def __init__(self, router: psutil.Process, port: int, workers: list[SimulatedWorker]) -> None:
        self._router, self._port, self._workers = router, port, workers
        self._readers = selectors.DefaultSelector()
        self._num_events = 0
        self._next_heartbeat = 0.0

    @property
    def num_streams(self) -> int:
        return sum(len(worker.next_serials) for worker in self._workers)

    def start_streams(self, count: int) -> None:
        deadline = time.monotonic() + _PATIENCE_S
        while not self._is_healthy():
            self._turn(deadline)
        for _ in range(count):
            client = socket.create_connection(("127.0.0.1", self._port))
            client.sendall(_REQUEST)
            self._readers.register(client, selectors.EVENT_READ)
            self._turn(deadline)
        while self.num_streams < count:
            self._turn(deadline)

    def carry(self, rate: int | None, seconds: float) -> Load:
        """Offers each stream `rate` tokens a second, or as many as the router takes, and waits for them all."""
        began = time.monotonic()
        cpu_before = cpu_seconds([self._router])
        num_streams = self.num_streams
        num_steps = 0
        self._num_events = 0
        while (elapsed := time.monotonic() - began) < seconds or self._num_events < num_steps * num_streams:
            steps_due = elapsed * rate if rate else self._num_events / num_streams + _STEPS_AHEAD - 1
            if elapsed < seconds and num_steps <= steps_due:
                num_steps += 1
                for worker in self._workers:
                    worker.step()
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
            self._num_events += key.fileobj.recv(1 << 20).count(b"data: ")


@contextmanager
def running_fleet(num_workers: int, num_streams: int) -> Iterator[Fleet]:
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
        workers = [SimulatedWorker(str(n), ("prefill", "decode")[n % 2], bootstrap) for n in range(num_workers)]
        fleet = Fleet(router, port, workers)
        stack.callback(fleet.close)
        fleet.start_streams(num_streams)
        yield fleet
        if fleet.num_streams != num_streams:
            raise SystemExit("the router moved streams, as if a worker had been lost")


def cost_of_a_token() -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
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
