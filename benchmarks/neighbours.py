"""What requests cost one another: behind a long prompt, with a shared prefix, and beside the copies of large pages."""

import json
import random
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

import httpx
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.servers import Peers, serve, show
from benchmarks.slice_model import CHUNK, SLICE
from kvbaton.tools.clients.client import Client, Json

_SLICE = (f"--model-path={SLICE}", "--load-format=dummy", "--speculative-algorithm=none")


class Pause(NamedTuple):
    longest_s: float
    usual_step_s: float


def token_request(length: int, seed: int, max_tokens: int = 1) -> Json:
    prompt = random.Random(seed).choices(range(60), k=length)
    return {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True}


def metric(client: Client, name: str) -> float:
    families = text_string_to_metric_families(httpx.get(f"{client.url}/metrics?refresh=true").text)
    return sum(sample.value for family in families for sample in family.samples if sample.name == f"kvbaton:{name}")


def _seconds_for_a_chunk(client: Client) -> float:
    """From the end of one step to the end of the third after it."""
    ends, last = [], metric(client, "prefill_tokens_total")
    while len(ends) < 4:
        time.sleep(0.02)
        if (now := metric(client, "prefill_tokens_total")) > last:
            ends.append((time.perf_counter(), last := now))
    return (ends[-1][0] - ends[0][0]) / (ends[-1][1] - ends[0][1]) * CHUNK


def short_behind_long(peers: Peers) -> None:
    for deployment, flags in ("Disaggregated", ()), ("Colocated", ("--prefill-workers=0",)):
        with serve(*_SLICE, *flags) as server:
            client, ratios = server.client, []
            with httpx.stream("POST", f"{client.url}/v1/completions", json=token_request(30_000, 0) | {"stream": True}):
                for seed in range(1, 10):
                    chunk_s = _seconds_for_a_chunk(client)
                    time.sleep(random.random() * chunk_s)  # so that it arrives at any point of a step
                    began = time.perf_counter()
                    client.call("/v1/completions", token_request(20, seed))
                    ratios.append((time.perf_counter() - began) / chunk_s)
            figure = f"{median(ratios):.2f} chunks ({min(ratios):.2f} to {max(ratios):.2f})"
            show(f"{deployment}: first token of 20, behind 30,000", figure)


def spread(peers: Peers) -> None:
    """Only the placement matters, so the model has next to no weights."""
    small = {"hidden_size": 16, "vocab_size": 64, "q_lora_rank": 16, "kv_lora_rank": 16, "num_hidden_layers": 1}
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(32) as threads:
        Path(folder, "config.json").write_text(json.dumps(json.loads((SLICE / "config.json").read_text()) | small))
        with serve(f"--model-path={folder}", "--load-format=dummy", "--decode-workers=4") as server:
            prefix = token_request(8192, 0, max_tokens=32)
            bodies = [prefix | {"prompt": [*prefix["prompt"], n]} for n in range(32)]
            stats = [reply["stats"] for reply in threads.map(partial(server.client.call, "/v1/completions"), bodies)]
            computed = metric(server.client, "prefill_tokens_total")
    placed = sorted(Counter(each["decode_worker"] for each in stats).values())
    show("32 requests with one 8k prefix, on four decode workers", str(placed))
    sent = sum(each["transferred_tokens"] for each in stats)
    show("That prefix was computed, and sent", f"{computed / 8192:g} and {sent / 8192:g} times")


def longest_pause(client: Client, event: Callable[[], object], max_tokens: int = 8000) -> Pause:
    """Measures a running stream from the event's start to its end."""
    arrivals = []
    with ThreadPoolExecutor(1) as thread:
        happening = None
        for _ in client.events("/v1/completions", token_request(4, 0, max_tokens)):
            arrivals.append(time.perf_counter())
            if len(arrivals) == 20:
                happening = thread.submit(event)
            if happening and happening.done():
                happening.result()
                break
    gaps = [later - earlier for earlier, later in pairwise(arrivals)]
    return Pause(longest_s=max(gaps[19:]), usual_step_s=median(gaps))


def large_pages(peers: Peers) -> None:
    """The slice model with 4,096 tokens a page, which is 23 MB. Each prompt is one page.

    The newcomer's own first step is long, since it attends to all that. So each prompt is sent again, to find its page
    in the pool, and that pause is shown beside the first.
    """
    bodies = [token_request(4097, seed) for seed in range(6)]
    with tempfile.TemporaryDirectory() as store:
        flags = (*_SLICE, "--page-size=4096", "--threads=1", f"--hicache-storage={store}")
        for name, more, figure in ("hand-off", (), "transferred"), ("store hit", ("--prefill-workers=0",), "cached"):
            with serve(*flags, *more) as server:

                def send(body: Json, client: Client = server.client, figure: str = "cached") -> None:
                    reply = client.call("/v1/completions", body)
                    if (reply["stats"] | reply["usage"]["prompt_tokens_details"])[f"{figure}_tokens"] != 4096:
                        raise SystemExit(f"the page was not {figure}")

                pause = partial(longest_pause, server.client)
                rounds = [(pause(partial(send, body, figure=figure)), pause(partial(send, body))) for body in bodies]
            del rounds[0]  # which records the passes
            copied, found = zip(*rounds, strict=True)
            for case, measured in (name, copied), (f"pool hit after a {name}", found):
                steps = [each.longest_s / each.usual_step_s for each in measured]
                figures = f"{median(steps):.1f} steps ({min(steps):.1f} to {max(steps):.1f})"
                milliseconds = 1000 * median(each.longest_s for each in measured)
                show(f"23 MB pages: a stream's longest pause during a {case}", f"{milliseconds:.0f} ms, or {figures}")
