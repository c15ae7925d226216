"""Two pipeline stages and two data-parallel groups against one rank, with a core for each rank."""

import random
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.servers import Peers, in_turn, report, serve
from benchmarks.slices import SLICES
from kvbaton.tools.clients.bench import measure
from kvbaton.tools.clients.client import Client

_VOCABULARY = range(100, 40000)
_PROMPT, _DEPTH, _STREAMS, _DECODED = 8192, 4096, 8, 96


def _prefill_rate(client: Client) -> float:
    return _PROMPT / measure(client, random.choices(_VOCABULARY, k=_PROMPT), 1).ttft


def _decode_rate(client: Client) -> float:
    """The streams share no page. Their prompts are cached after the first call."""
    prompts = [random.Random(seed).choices(_VOCABULARY, k=_DEPTH + 1) for seed in range(_STREAMS)]
    with ThreadPoolExecutor(_STREAMS) as threads:
        timings = list(threads.map(lambda prompt: measure(client, prompt, _DECODED), prompts))
    seconds = max(timing.arrivals[-1] for timing in timings) - min(timing.sent for timing in timings)
    return _STREAMS * _DECODED / seconds


def degrees(peers: Peers) -> None:
    with tempfile.TemporaryDirectory() as folder:
        SLICES["slice"].write(Path(folder))
        flags = [f"--model-path={folder}", "--prefill-workers=0", "--speculative-algorithm=none", "--threads=1"]
        flags.append(f"--max-total-tokens={2 * _STREAMS * _DEPTH}")
        with serve(*flags) as one, serve(*flags, "--pp-size=2") as stages, serve(*flags, "--dp-size=2") as groups:
            clients: dict[str, Client | None] = {"one rank": one.client, "two stages": stages.client}
            report("8k prompt", "tokens/s", in_turn(_prefill_rate, clients, 3), ("two stages", "one rank"))
            clients["two groups"] = groups.client
            in_turn(_decode_rate, clients, 1)
            pairs = ("two groups", "one rank"), ("two stages", "one rank")
            report("Eight streams at 4k", "tokens/s", in_turn(_decode_rate, clients, 5), *pairs)
