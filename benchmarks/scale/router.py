"""What a token costs the router, with 64 simulated workers and 1,000 streams, beside release e9b7f7f's."""

import json
import resource
import selectors
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import psutil

from benchmarks.scale.simulated_workers import ReleasedWorker, SimulatedWorker
from benchmarks.servers import KVBATON, cpu_seconds, in_turn, report
from kvbaton.server.protocol.addresses import listen
from kvbaton.server.protocol.timeouts import POLL_INTERVAL_S

_WORKERS, _STREAMS, _SECONDS, _ROUNDS = 64, 1000, 5, 3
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

    def start_streams(self) -> None:
        deadline = time.monotonic() + 120
        while not self._is_healthy():
            self._turn(deadline)
        for _ in range(_STREAMS):
            client = socket.create_connection(("127.0.0.1", self._port))
            client.sendall(_REQUEST)
            self._readers.register(client, selectors.EVENT_READ)
            self._turn(deadline)
        while self.num_streams < _STREAMS:
            self._turn(deadline)

    def carry(self, rate: int | None) -> Load:
        """Offers each stream `rate` tokens a second, or as many as the router takes, and waits for them all."""
        began, cpu_before, self._num_events, num_steps = time.monotonic(), cpu_seconds([self._router]), 0, 0
        while (elapsed := time.monotonic() - began) < _SECONDS or self._num_events < num_steps * _STREAMS:
            steps_due = elapsed * rate if rate else self._num_events / _STREAMS + _STEPS_AHEAD - 1
            if elapsed < _SECONDS and num_steps <= steps_due:
                num_steps += 1
                for worker in self._workers:
                    worker.step()
            self._turn(began + 10 * _SECONDS)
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
def _fleet(command: list[str], kind: type[SimulatedWorker]) -> Iterator[Fleet]:
    with listen("127.0.0.1", 0) as one, listen("127.0.0.1", 0) as other:
        port, inner = one.getsockname()[1], other.getsockname()[1]
    bootstrap = f"127.0.0.1:{inner}"

    def start(*words: str) -> psutil.Process:
        process = psutil.Popen([*command, *words], stderr=subprocess.DEVNULL)
        stack.callback(process.kill)
        return process

    with ExitStack() as stack:
        start("bootstrap", f"--port={inner}")
        router = start("router", f"--port={port}", f"--bootstrap={bootstrap}", f"--min-workers={_WORKERS}")
        fleet = Fleet(router, port, [kind(str(n), ("prefill", "decode")[n % 2], bootstrap) for n in range(_WORKERS)])
        stack.callback(fleet.close)
        fleet.start_streams()
        yield fleet
        if fleet.num_streams != _STREAMS:
            raise SystemExit("the router moved streams, as if a worker had been lost")


def _measure(rates: tuple[int | None, ...], contestant: tuple[list[str], type[SimulatedWorker]]) -> list[Load]:
    with _fleet(*contestant) as fleet:
        return [fleet.carry(rate) for rate in rates]


def cost_of_a_token(release: str | None) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    contestants = {"this tree": (KVBATON, SimulatedWorker), "e9b7f7f": ([release], ReleasedWorker) if release else None}
    rates = (3, None)
    rounds = in_turn(partial(_measure, rates), contestants, _ROUNDS)
    for index, rate in enumerate(rates):
        title = f"Router, {_STREAMS} streams " + (f"at {rate} tokens/s" if rate else "saturated")
        speeds = {name: [loads[index].tokens_per_s for loads in each] for name, each in rounds.items()}
        costs = {name: [loads[index].microseconds for loads in each] for name, each in rounds.items()}
        report(title, "tokens/s", speeds)
        report(title, "us of CPU a token", costs, *[("e9b7f7f", "this tree")] * bool(release))
