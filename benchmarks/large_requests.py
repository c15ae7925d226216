"""What the largest requests cost a short one that arrives beside them, with the router capped at 1 GB."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import NamedTuple

from benchmarks.capped_router import CONTEXT, Router, capped_router
from benchmarks.servers import Peers, show
from benchmarks.slice_model import CHUNK, random_tokens
from kvbaton.tools.clients.client import Json

_MEMORY_CAP = 10**9
_TARGET_CHUNKS = 3
_ROUNDS = 3
# With the slice's own indexer and top-k, the prompt of 100,000 tokens alone would take half an hour.
_LIGHT_INDEXER = {"index_n_heads": 1, "index_head_dim": 64, "index_topk": 64}
_COMPLETE = "/v1/completions"
_PAUSE_BETWEEN_PROBES_S = 0.05


class Load(NamedTuple):
    """Requests that are sent at the same moment."""

    path: str
    bodies: list[Json]
    status: int = 200


def _loads(cached_prompt: list[int]) -> dict[str, Load]:
    many = {"n": 128, "max_tokens": 4, "ignore_eos": True}
    masked = many | {"allowed_token_ids": list(range(16_384)), "logit_bias": dict.fromkeys(range(4096), 1)}
    scored = {"n": 8, "max_tokens": 4, "prompt_logprobs": 1}
    stream = {"input_ids": random_tokens(20), "stream": True, "return_logprob": True, "top_logprobs_num": 5}
    stream["sampling_params"] = {"max_new_tokens": 1000, "ignore_eos": True}
    return {
        "4 x a cached prompt of 100,000 tokens, n=128": Load(_COMPLETE, [many | {"prompt": cached_prompt}] * 4),
        "4,000 tokens with prompt_logprobs, n=8": Load(_COMPLETE, [scored | {"prompt": random_tokens(4000)}]),
        "8 prompts, n=128, with the largest mask and bias": Load(
            _COMPLETE, [masked | {"prompt": [random_tokens(20) for _ in range(8)]}]
        ),
        "A /generate stream of 1,000 tokens with logprobs": Load("/generate", [stream]),
        "4 x 8 MB of spaces": Load(_COMPLETE, [{"prompt": " " * 8_000_000 + "The end. " * 12_000}] * 4, status=400),
    }


def _seconds_to_first_token(router: Router, prompt: list[int]) -> float:
    began = time.perf_counter()
    router.http.post(_COMPLETE, json={"prompt": prompt, "max_tokens": 1}).raise_for_status()
    return time.perf_counter() - began


def _send(router: Router, load: Load, content: bytes) -> None:
    with router.http.stream("POST", load.path, content=content) as response:
        if response.status_code != load.status:
            raise SystemExit(f"{load.path} answered {response.status_code}: {response.read()[:200]!r}")
        for _ in response.iter_raw():
            pass


def _probe_beside(router: Router, load: Load) -> list[float]:
    """Sends one short request after another for as long as the load lasts, and returns the seconds of each."""
    contents = [json.dumps(body).encode() for body in load.bodies]
    seconds: list[float] = []
    with ThreadPoolExecutor(len(contents)) as threads:
        running = [threads.submit(_send, router, load, content) for content in contents]
        while not seconds or not all(request.done() for request in running):
            time.sleep(_PAUSE_BETWEEN_PROBES_S)
            seconds.append(_seconds_to_first_token(router, random_tokens(20)))
        for request in running:
            request.result()
    return seconds


def _longest_extra_wait(router: Router, load: Load) -> float:
    """Returns it in chunks. The machine's speed drifts, so a chunk is timed just before each load."""
    alone_s = median(_seconds_to_first_token(router, random_tokens(20)) for _ in range(9))
    chunk_s = median(_seconds_to_first_token(router, random_tokens(4 * CHUNK)) for _ in range(3)) / 4
    return (max(_probe_beside(router, load)) - alone_s) / chunk_s


def large_requests(peers: Peers) -> None:
    # The pool and the queue have room for every load, so that a short request is never simply refused.
    flags = (f"--max-total-tokens={CONTEXT + 65_536}", "--max-queued-requests=2048")
    with capped_router(_MEMORY_CAP, _LIGHT_INDEXER, *flags) as router:
        cached_prompt = random_tokens(100_000)
        show("Caching the prompt of 100,000 tokens", f"{_seconds_to_first_token(router, cached_prompt):.0f} s")
        router.reset_peak()
        waits: dict[str, list[float]] = {}
        for _ in range(_ROUNDS):
            for name, load in _loads(cached_prompt).items():
                waits.setdefault(name, []).append(_longest_extra_wait(router, load))
        show("A short request's longest extra wait", f"in chunks (target: at most {_TARGET_CHUNKS})")
        for name, chunks in waits.items():
            show(name, f"{median(chunks):.2f} ({min(chunks):.2f} to {max(chunks):.2f})")
        show("The router's peak memory", f"{router.peak_mb():.0f} MB")
