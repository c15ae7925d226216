"""Quantized weights with integer products, in the default deployment and without drafts, against peers."""

import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import v4_slice
from benchmarks.default_model import (
    EIGHT_TOKENS,
    INT8,
    LONG_PROMPT_CHARS,
    NEW_TOKENS,
    PLAIN,
    SHORT_PROMPT_CHARS,
    Prompts,
    eight_streams,
    one_stream,
    prefill_rate,
    time_warm_starts,
)
from benchmarks.limits import Work, measure_limits, show_limits
from benchmarks.servers import Peers, Server, against_peers, by_url, in_turn, report, serve, show
from benchmarks.slice_model import at_depth, random_tokens
from benchmarks.slices import GGUF_SLICES, SLICES, gguf_work, int8_work
from kvbaton import LLM, SamplingParams
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.options import EngineOptions
from kvbaton.tools.clients.bench import measure
from kvbaton.tools.clients.client import Client
from kvbaton.tools.convert import default_model

INTEGERS = "--cpu-products=int8"
# Eight streams have peers of their own, since one with eight slots may prefill slowly, or cache no long prefix.
STREAM_PEERS = _MOE_STREAMS, _DEFAULT_STREAMS = "q4-moe-streams", "q8-streams"
_OURS = "int8"  # names our server, and the products whose limit it is held to
_DEPTH = 8192
_ROUNDS = 5
_ROUNDS_BY_STREAMS = {1: 5, 8: 3, 64: 3}
_STREAM_PROMPT, _STREAM_ANSWER = 23, 41  # tokens, which fill no tile or page evenly


def _file(name: str, peers: Peers) -> Path | None:
    if name not in peers.gguf_files:
        show(f"{name}: not measured", f"it needs --gguf-{name} FILE, of the checkpoint that --write-{name} makes")
    return peers.gguf_files.get(name)


def _with_peers(server: Server, peers: list[Client]) -> dict[str, Client | None]:
    return {_OURS: server.client} | by_url(peers)


def _prompt_tokens(server: Server, chars: int) -> int:
    return measure(server.client, Prompts(chars).next(None), 1).prompt_tokens


def _eight_streams(name: str, server: Server, peers: list[Client], work_at: Callable[[int, int], Work]) -> None:
    """The prompts are in the time too. So the limit is that of their arithmetic, and then of the steps' reads."""
    clients = _with_peers(server, peers)
    in_turn(eight_streams, clients, 1)
    rates = in_turn(eight_streams, clients, _ROUNDS)
    title = f"{name}, eight streams"
    against_peers(title, rates)
    limits, length = measure_limits(), _prompt_tokens(server, SHORT_PROMPT_CHARS)
    prefill_s = length / EIGHT_TOKENS * limits.seconds_to_multiply(work_at(length // 2, 1), _OURS)
    decode_s = limits.seconds_to_read(work_at(length + EIGHT_TOKENS // 2, 8))
    show(f"{title}: share of the two limits", f"{(prefill_s + decode_s) * median(rates[_OURS]):.0%}")


def _show_memory(title: str, server: Server, file: Path) -> None:
    page_bytes = EngineConfig(EngineOptions(str(file))).layout.page_bytes
    pools = page_bytes * sum(worker["kv_pages"] for worker in server.client.call("/workers")["workers"])
    total = sum(process.memory_full_info().pss for process in server.processes)
    sizes = f"the file has {file.stat().st_size / 1e9:.2f}, and the pools {pools / 1e9:.2f} when full"
    show(f"{title}: summed PSS of {len(server.processes)} processes", f"{total / 1e9:.2f} GB; {sizes}")


def gguf_slice(name: str, depth: int, peers: Peers) -> None:
    if file := _file(name, peers):
        work_at = partial(gguf_work, GGUF_SLICES[name].config, file)
        with serve(f"--model-path={file}", PLAIN) as server:
            at_depth(name, work_at, _with_peers(server, peers.slices[name]), depth, _ROUNDS)
            if name == "q4-moe" and not depth:
                _eight_streams(name, server, peers.slices[_MOE_STREAMS], work_at)
            _show_memory(f"{name} at {depth}", server, file)


def published_slice(family: str, depths: tuple[int, ...], peers: Peers) -> None:
    """Serves a slice whose checkpoint has FP8 and MXFP4 weights."""
    model = SLICES[f"{family}-slice"]
    with tempfile.TemporaryDirectory() as folder:
        model.write(Path(folder))
        with serve(f"--model-path={folder}", PLAIN, INTEGERS) as server:
            clients = _with_peers(server, peers.slices[f"{family}-slice"])
            for depth in depths:
                at_depth(f"int8-{family}", partial(v4_slice.int8_work, model.config), clients, depth, _ROUNDS)


def _fill_pools(server: Server, page_size: int, prompts: Prompts) -> None:
    def have_room() -> bool:
        workers = server.client.call("/workers")["workers"]
        num_computed = sum(worker["prefill_tokens_total"] for worker in workers)
        return any(num_computed < worker["kv_pages"] * page_size for worker in workers)

    while have_room():
        measure(server.client, prompts.next(None), 1)


def _prefill_and_one_stream(
    name: str, server: Server, peers: list[Client], prompts: Prompts, work_at: Callable[[int], Work]
) -> None:
    clients = _with_peers(server, peers)
    one_stream(clients, 1)
    prefill = in_turn(lambda client: prefill_rate(client, prompts.next(client)), clients, _ROUNDS)
    one = one_stream(clients, _ROUNDS)
    limits = measure_limits()
    show_limits(limits)
    long, short = (_prompt_tokens(server, chars) for chars in (LONG_PROMPT_CHARS, SHORT_PROMPT_CHARS))
    for phase, rates, context in ("prefill", prefill, long // 2), ("one stream", one, short + NEW_TOKENS // 2):
        title = f"{name}, {phase}"
        against_peers(title, rates)
        limits.show_share(title, work_at(context), median(rates[_OURS]), _OURS, of_memory=rates is one)


def default(peers: Peers) -> None:
    """Measures a new server, and then some rows again once its pools are full.

    A pool takes its memory as it fills, which can be slow in a virtual machine, and this model's pages are large.
    """
    config = EngineConfig(EngineOptions(str(default_model.folder())))
    work_at = partial(int8_work, config.model)
    prompts = Prompts(LONG_PROMPT_CHARS)
    with serve(INT8, INTEGERS, PLAIN) as server:
        _prefill_and_one_stream("int8-default", server, peers.q8, prompts, work_at)
        _eight_streams("int8-default", server, peers.slices[_DEFAULT_STREAMS], work_at)
        _fill_pools(server, config.page_size, prompts)
        _prefill_and_one_stream("int8-default with full pools", server, peers.q8, prompts, work_at)


def moe_start(peers: Peers) -> None:
    if file := _file("q4-moe", peers):
        time_warm_starts("q4-moe: warm start to a token", f"--model-path={file}", rounds=3)


def _stream_rate(streams: int, way: Client | LLM) -> float:
    """Counts the new tokens of that many requests, which start at once, over the whole time."""
    prompts = [random_tokens(_STREAM_PROMPT) for _ in range(streams)]
    began = time.perf_counter()
    if isinstance(way, Client):
        with ThreadPoolExecutor(streams) as threads:
            list(threads.map(lambda prompt: measure(way, prompt, _STREAM_ANSWER), prompts))
    else:
        way.generate(prompts, SamplingParams(max_tokens=_STREAM_ANSWER, temperature=0, ignore_eos=True), use_tqdm=False)
    return streams * _STREAM_ANSWER / (time.perf_counter() - began)


def _http_and_llm(title: str, model: Path, **options: Any) -> None:
    options["speculative_algorithm"] = "none"
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    with serve(f"--model-path={model}", *flags) as server:
        ways: dict[str, Client | LLM | None] = {"HTTP": server.client, "LLM": LLM(model, **options)}
        for streams, rounds in _ROUNDS_BY_STREAMS.items():
            rates = in_turn(partial(_stream_rate, streams), ways, rounds)
            report(f"{title}, {streams} at once", "tokens/s", rates, ("HTTP", "LLM"))


def moe_in_llm(peers: Peers) -> None:
    if file := _file("q4-moe", peers):
        _http_and_llm("q4-moe", file)


def default_in_llm(peers: Peers) -> None:
    _http_and_llm("int8-default", default_model.folder(), quantization="int8", cpu_products="int8")


PARTS = {
    "q4-moe": partial(gguf_slice, "q4-moe", 0),
    "q4-moe-8k": partial(gguf_slice, "q4-moe", _DEPTH),
    "q4-sparse-8k": partial(gguf_slice, "q4-sparse", _DEPTH),
    "q4-glm-flash": partial(gguf_slice, "q4-glm-flash", 0),
    "q4-glm-flash-8k": partial(gguf_slice, "q4-glm-flash", _DEPTH),
    "int8-v4": partial(published_slice, "v4", (_DEPTH,)),
    "int8-v41": partial(published_slice, "v41", (0, _DEPTH)),
    "int8-default": default,
    "q4-moe-start": moe_start,
    "q4-moe-llm": moe_in_llm,
    "int8-default-llm": default_in_llm,
}
