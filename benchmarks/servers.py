"""What the benchmarks share: a running `kvbaton serve`, and a table of figures."""

import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil

from kvbaton.engine.blueprint import cores
from kvbaton.tools.client import Client

KVBATON = [sys.executable, "-m", "kvbaton"]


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
    print(f"{name:56}{value}", flush=True)


def show_machine() -> None:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    show("Machine", f"{named[1] if named else platform.machine()}, {cores()} cores")
