"""How much longer an urgent short request waits for its first token when the batch and the queue are full."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from itertools import cycle, islice
from statistics import median
from typing import NamedTuple

import httpx

from benchmarks.servers import Peers, serve, show
from benchmarks.slice_model import CHUNK, SLICE, random_tokens

_TARGET_CHUNKS = 3
_NUM_PROBES = 10
_SHORT = 20
_MAX_RUNNING = 4
_MAX_QUEUED = 4
_POOL_TOKENS = _MAX_RUNNING * 8 * CHUNK
_COMPLETE = "/v1/completions"
_RETRY_S = 0.05


class Client(NamedTuple):
    """Sends one request of this shape after another."""

    prompt_tokens: int
    max_tokens: int


# A batch of long prompts fills both workers' pools too, but for each sequence's page to grow into.
_LONG_PROMPT = Client(_POOL_TOKENS // _MAX_RUNNING - 64, max_tokens=1)
_STREAM = Client(_SHORT, max_tokens=2000)
_LOADS = {
    "long prompts": [_LONG_PROMPT],
    "streams": [_STREAM],
    "one stream and long prompts": [_STREAM, *[_LONG_PROMPT] * (_MAX_RUNNING + _MAX_QUEUED - 1)],
}
_DEPLOYMENTS = {"Disaggregated": "--prefill-workers=1", "Colocated": "--prefill-workers=0"}


class Waits(NamedTuple):
    alone_s: float  # to the first token, on the idle server
    chunk_s: float
    extra_chunks: list[float]  # that each probe took longer on the full one


async def _seconds_to_first_token(http: httpx.AsyncClient, prompt_tokens: int) -> float:
    body = {"prompt": random_tokens(prompt_tokens), "max_tokens": 1, "priority": -1}
    began = time.perf_counter()
    response = await http.post(_COMPLETE, json=body)
    response.raise_for_status()
    return time.perf_counter() - began


async def _keep_sending(http: httpx.AsyncClient, client: Client) -> None:
    while True:
        body = {"prompt": random_tokens(client.prompt_tokens), "max_tokens": client.max_tokens, "ignore_eos": True}
        response = await http.post(_COMPLETE, json=body)
        if response.status_code == 429:
            await asyncio.sleep(_RETRY_S)
        else:
            response.raise_for_status()


async def _is_full(http: httpx.AsyncClient) -> bool:
    """A full queue refuses this request before it finds that the prompt is empty."""
    response = await http.post(_COMPLETE, json={"prompt": []})
    return response.status_code == 429


async def _is_idle(http: httpx.AsyncClient) -> bool:
    response = await http.get("/workers?refresh=true")
    return not any(worker["kv_pages_held"] for worker in response.json()["workers"])


async def _until(condition: Callable[[httpx.AsyncClient], Awaitable[bool]], http: httpx.AsyncClient) -> None:
    async with asyncio.timeout(60):
        while True:
            if await condition(http):
                return
            await asyncio.sleep(_RETRY_S)


async def _extra_waits(http: httpx.AsyncClient, load: list[Client]) -> Waits:
    """The machine's speed drifts, so a chunk is timed just before each load."""
    await _until(_is_idle, http)
    alone_s = median([await _seconds_to_first_token(http, _SHORT) for _ in range(9)])
    chunk_s = median([await _seconds_to_first_token(http, 4 * CHUNK) for _ in range(3)]) / 4
    waits = []
    async with asyncio.TaskGroup() as tasks:
        senders = []
        for client in islice(cycle(load), _MAX_RUNNING + _MAX_QUEUED):
            senders.append(tasks.create_task(_keep_sending(http, client)))
            await asyncio.sleep(_RETRY_S)  # so that they arrive in this order
        for _ in range(_NUM_PROBES):
            await asyncio.sleep(random.uniform(1, 2) * chunk_s)  # so that it arrives anywhere in a step
            await _until(_is_full, http)
            waits.append((await _seconds_to_first_token(http, _SHORT) - alone_s) / chunk_s)
        for sender in senders:
            sender.cancel()
    return Waits(alone_s, chunk_s, waits)


async def _measure(deployment: str, url: str) -> None:
    async with httpx.AsyncClient(base_url=url, timeout=600, trust_env=False) as http:
        for name, load in _LOADS.items():
            alone_s, chunk_s, chunks = await _extra_waits(http, load)
            idle = f"a chunk takes {1000 * chunk_s:.0f} ms, and the request alone {1000 * alone_s:.0f} ms"
            show(f"{deployment}, full of {name}", f"at most {max(chunks):.2f}, median {median(chunks):.2f} ({idle})")


def urgent(peers: Peers) -> None:
    flags = [f"--model-path={SLICE}", "--load-format=dummy", "--speculative-algorithm=none"]
    flags += [f"--max-running-requests={_MAX_RUNNING}", f"--max-queued-requests={_MAX_QUEUED}"]
    flags.append(f"--max-total-tokens={_POOL_TOKENS}")
    show("An urgent short request's extra wait", f"in chunks (target: at most {_TARGET_CHUNKS})")
    for deployment, workers in _DEPLOYMENTS.items():
        with serve(*flags, workers) as server:
            asyncio.run(_measure(deployment, server.client.url))
