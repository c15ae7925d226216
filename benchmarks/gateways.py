"""Puts two deployments behind vllm-router or SMG, on loopback, and streams conversations through it."""

import json
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import httpx

from benchmarks.servers import show
from kvbaton.server.protocol.addresses import listen
from kvbaton.tools.clients.client import Json

_TOPICS = ("the sea", "bees", "trains", "the moon")
_START_S = 60
_LOAD_S = 30  # a gateway may read its backends' load only now and then


class Turn(NamedTuple):
    request: Json
    text: str
    num_chunks: int
    decode_worker: str


@contextmanager
def running_gateway(command: list[str], backends: list[str], folder: Path) -> Iterator[str]:
    """Gives the gateway's URL, once it has found all the backends healthy."""
    with listen("127.0.0.1", 0) as one, listen("127.0.0.1", 0) as other:
        port, metrics_port = one.getsockname()[1], other.getsockname()[1]
    addresses = f"--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {metrics_port}"
    log = folder / "gateway.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, *addresses.split(), "--worker-urls", *backends], stdout=output, stderr=output, cwd=folder
        )
    try:
        url = f"http://127.0.0.1:{port}"
        deadline = time.monotonic() + _START_S
        while _num_backends(url) < len(backends):
            if process.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"{command[0]} did not start:\n{log.read_text()[-3000:]}")
            time.sleep(0.1)
        yield url
    finally:
        process.kill()
        process.wait()


def _num_backends(url: str) -> int:
    with suppress(httpx.TransportError):
        return sum(worker["is_healthy"] for worker in httpx.get(f"{url}/workers").json()["workers"])
    return 0


def _ask(url: str, request: Json) -> Turn:
    with httpx.stream("POST", f"{url}/v1/chat/completions", json=request, timeout=120) as response:
        if response.status_code != 200:
            raise SystemExit(f"{url} answered {response.status_code}: {response.read()!r}")
        chunks = [json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")]
    text = "".join(choice["delta"].get("content") or "" for chunk in chunks for choice in chunk["choices"])
    return Turn(request, text, len(chunks), chunks[-1]["stats"]["decode_worker"])


def _converse(url: str, model: str, topic: str) -> list[Turn]:
    turns = []
    messages: list[Json] = []
    for question in f"Tell me about {topic}.", "Say more.":
        messages.append({"role": "user", "content": question})
        request = {"model": model, "messages": list(messages), "max_tokens": 12, "temperature": 0, "stream": True}
        turns.append(_ask(url, request))
        messages.append({"role": "assistant", "content": turns[-1].text})
    return turns


def check_chats(name: str, gateway: str, backends: list[str]) -> None:
    """Both deployments must answer, in streams, and just as one does when it is asked directly."""
    model = httpx.get(f"{backends[0]}/v1/models").json()["data"][0]["id"]
    with ThreadPoolExecutor(len(_TOPICS)) as threads:
        turns = [turn for each in threads.map(partial(_converse, gateway, model), _TOPICS) for turn in each]
        direct = list(threads.map(partial(_ask, backends[0]), (turn.request for turn in turns)))
    for turn, wanted in zip(turns, direct, strict=True):
        if not turn.text or (turn.text, turn.num_chunks) != (wanted.text, wanted.num_chunks):
            raise SystemExit(f"{name} gave {turn}, and the deployment itself {wanted}")
    if len({turn.decode_worker for turn in turns}) != len(backends):
        raise SystemExit(f"{name} left a deployment idle")
    show(f"{name}: {len(turns)} streamed turns from {len(backends)} deployments", "as when asked directly")


def _num_requests_seen(gateway: str) -> int:
    loads = httpx.get(f"{gateway}/get_loads").json()
    if "workers" in loads:  # vllm-router's form
        return sum(worker["load"] for worker in loads["workers"])
    return sum(worker["num_running_reqs"] for worker in loads["loads"])


def check_load(name: str, gateway: str, backend: str) -> None:
    """The request goes around the gateway, which can so learn of it only from the deployment."""
    request = {"prompt": "Once", "max_tokens": 4000, "ignore_eos": True, "stream": True}
    deadline = time.monotonic() + _LOAD_S
    with httpx.stream("POST", f"{backend}/v1/completions", json=request, timeout=120) as response:
        lines = response.iter_lines()
        next(lines)
        while (num_seen := _num_requests_seen(gateway)) != 1:
            if time.monotonic() > deadline:
                raise SystemExit(f"{name} sees {num_seen} requests on its backends, and there is one")
            time.sleep(0.2)
    show(f"{name}: a request that went straight to a deployment", "is in the load that it reads")
