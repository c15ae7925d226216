"""A deployment whose router runs under a cap on its memory, with a real tokenizer and a real model's context."""

import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil

from benchmarks.servers import serve
from benchmarks.slice_model import SLICE
from kvbaton.engine.checkpoint.checkpoint import TEXT_FILES
from kvbaton.tools.clients.client import Json
from kvbaton.tools.convert import default_model

CONTEXT = 131_072


class Router(NamedTuple):
    http: httpx.Client
    process: psutil.Process

    def reset_peak(self) -> None:
        Path(f"/proc/{self.process.pid}/clear_refs").write_text("5")

    def peak_mb(self) -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 / 1e6


@contextmanager
def capped_router(cap_bytes: int, config_changes: Json, *flags: str) -> Iterator[Router]:
    """Serves the DeepSeek-V3.2 slice with those changes to its config, and with the default model's tokenizer."""
    with tempfile.TemporaryDirectory() as folder:
        config = json.loads((SLICE / "config.json").read_text()) | {"max_position_embeddings": CONTEXT}
        Path(folder, "config.json").write_text(json.dumps(config | config_changes))
        for name in TEXT_FILES:
            if (default_model.folder() / name).exists():
                shutil.copy(default_model.folder() / name, folder)
        with serve(f"--model-path={folder}", "--load-format=dummy", "--speculative-algorithm=none", *flags) as server:
            (process,) = [process for process in server.processes if "router" in process.cmdline()]
            process.rlimit(psutil.RLIMIT_DATA, (cap_bytes, cap_bytes))  # its grammar probe inherits this
            yield Router(httpx.Client(base_url=server.client.url, timeout=600), process)
