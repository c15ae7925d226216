"""Declares the flags of `kvbaton run-batch`, which takes those of `serve` too."""

from dataclasses import dataclass

from kvbaton.engine.options import flag
from kvbaton.server.options import ServerOptions


@dataclass(frozen=True)
class BatchOptions(ServerOptions):
    input_file: str | None = flag(None, "batch", "or -i: requests, in OpenAI's batch format", metavar="FILE")
    output_file: str | None = flag(None, "batch", "or -o: the results; a run adds those that it lacks", metavar="FILE")
    base_url: str | None = flag(None, "batch", "use this running server, and start none", metavar="URL")
    max_concurrency: int | None = flag(
        None, "batch", "rows in flight (default: twice the decode workers' batches)", low=1, high=4096
    )

    # Nobody waits for a first token, and a colocated worker leaves no device idle.
    prefill_workers: int = flag(0, "workers", "with 0, decode workers prefill for themselves", low=0, high=256)
    port: int | None = flag(None, "network", "the router's, for /metrics (default: any)", low=0, high=65535)
    log_level: str = flag(
        "warning", "network", "the least that is logged", choices=("debug", "info", "warning", "error", "critical")
    )
