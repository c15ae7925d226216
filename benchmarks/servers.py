"""What the benchmarks share: a running `kvbaton serve`, rounds of measurements, and a table of figures."""

import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple, TypeVar

import psutil

from kvbaton.engine.config import EngineConfig
from kvbaton.engine.hardware import num_cores
from kvbaton.engine.options import EngineOptions
from kvbaton.tools.clients.client import Client

KVBATON = [sys.executable, "-m", "kvbaton"]
T, R = TypeVar("T"), TypeVar("R")
_TURN = 0.4  # seconds


class Peers(NamedTuple):
    default_model: list[Client]
    q8: list[Client]
    ub32: Client | None
    slices: dict[str, list[Client]]
    conversations: list[Client]
    ngram: list[Client]
    gguf_files: dict[str, Path]  # that both sides serve, by the name of the slice


class Server(NamedTuple):
    client: Client
    processes: list[psutil.Process]
    start_seconds: float


@contextmanager
def serve(*flags: str) -> Iterator[Server]:
    with tempfile.NamedTemporaryFile("r") as log, open(log.name, "w") as output:
        began, launcher = time.monotonic(), subprocess.Popen([*KVBATON, "serve", "--port=0", *flags], stderr=output)
        try:
            while not (ready := re.search(r"ready in .*(http://\S+)", Path(log.name).read_text())):
                if launcher.poll() is not None:
                    raise SystemExit(log.read())
                time.sleep(0.05)
            root = psutil.Process(launcher.pid)
            yield Server(Client(ready[1]), [root, *root.children(recursive=True)], time.monotonic() - began)
        finally:
            launcher.send_signal(signal.SIGINT)
            launcher.wait()


def cpu_seconds(processes: list[psutil.Process]) -> float:
    return float(sum(sum(process.cpu_times()[:2]) for process in processes))


def show(name: str, value: str) -> None:
    print(f"{name:80}{value}", flush=True)


def in_turn(measure: Callable[[T], R], contestants: dict[str, T | None], rounds: int) -> dict[str, list[R]]:
    """Each round measures every contestant that is present, so that a slow spell of the machine falls on all."""
    present = {name: contestant for name, contestant in contestants.items() if contestant is not None}
    figures: dict[str, list[R]] = {name: [] for name in present}
    for number in range(rounds):
        for name in list(present)[:: -1 if number % 2 else 1]:
            figures[name].append(measure(present[name]))
    return figures


def _freeze(servers: Iterable[Server], frozen: bool) -> None:
    for server in servers:
        for process in server.processes:
            process.send_signal(signal.SIGSTOP if frozen else signal.SIGCONT)


def side_by_side(job: Callable[[Client], object], servers: dict[str, Server], rounds: int) -> dict[str, list[float]]:
    """The seconds that a job takes on each server, for gaps that are smaller than the machine's drift.

    All do it at once, in short turns, while the others' processes are frozen. Each is charged for its own turns.
    """
    seconds: dict[str, list[float]] = {name: [] for name in servers}
    with ThreadPoolExecutor(len(servers)) as threads, ExitStack() as stack:
        stack.callback(_freeze, servers.values(), False)
        _freeze(servers.values(), True)
        for number in range(rounds):
            spent, jobs = dict.fromkeys(list(servers)[:: -1 if number % 2 else 1], 0.0), dict[str, Future[object]]()
            while spent:
                name, began = min(spent, key=spent.__getitem__), time.perf_counter()
                _freeze([servers[name]], False)
                jobs[name] = jobs.get(name) or threads.submit(job, servers[name].client)
                done = wait([jobs[name]], _TURN).done
                _freeze([servers[name]], True)
                spent[name] += time.perf_counter() - began
                if done:
                    jobs[name].result()
                    seconds[name].append(spent.pop(name))
    return seconds


def report(title: str, unit: str, figures: dict[str, list[float]], *pairs: tuple[str, str]) -> None:
    """Medians, and for each pair the median and range of the rounds' own ratios."""
    for name, values in figures.items():
        show(f"{title}: {name}", f"{median(values):.1f} {unit}")
    for ours, theirs in pairs:
        if theirs in figures:
            ratios = [a / b for a, b in zip(figures[ours], figures[theirs], strict=True)]
            show(f"{title}: {ours} / {theirs}", f"{median(ratios):.3g}x ({min(ratios):.3g} to {max(ratios):.3g})")


def by_url(peers: list[Client]) -> dict[str, Client | None]:
    return {f"peer {client.url}": client for client in peers}


def against_peers(title: str, rates: dict[str, list[float]]) -> None:
    """Each of our servers against each peer, starting with the fastest in this row."""
    peers = sorted((name for name in rates if name.startswith("peer")), key=lambda name: -median(rates[name]))
    report(title, "tokens/s", rates, *((name, peer) for peer in peers for name in rates if name not in peers))


def show_memory(title: str, server: Server, model: Path, num_tokens: int) -> None:
    """A pool takes memory only as it fills, so only the pages of that many tokens, which it has held, are left out."""
    config = EngineConfig(EngineOptions(str(model)))
    explained = config.weight_bytes + num_tokens // config.page_size * config.layout.page_bytes
    for worker in server.client.call("/workers")["workers"]:
        rest = psutil.Process(worker["pid"]).memory_info().rss - explained
        show(f"{title}, {worker['role']} worker: resident beyond weights and pool", f"{rest / 1e6:.0f} MB")


def show_machine() -> None:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    show("Machine", f"{named[1] if named else platform.machine()}, {num_cores()} cores")
