"""The slices against a peer, and DeepSeek-V3.2's as its context grows."""

import random
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.limits import Limits, measure_limits, show_limits
from benchmarks.servers import Peers, in_turn, report, serve, show, show_memory
from benchmarks.slices import SLICES
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.options import EngineOptions
from kvbaton.engine.runner import ModelRunner
from kvbaton.engine.step import ScheduledSequence
from kvbaton.tools.clients.bench import measure
from kvbaton.tools.clients.client import Client

SLICE = SLICES["slice"].folder
CHUNK = EngineOptions.chunked_prefill_size
_VOCABULARY = range(100, 40000)
_PREFILLED, _DECODED = 256, 64


def _tokens(count: int) -> list[int]:
    return random.choices(_VOCABULARY, k=count)


def _at_depth(name: str, clients: dict[str, Client | None], depth: int, rounds: int, limits: Limits) -> None:
    """Each round adds new tokens to a cached prefix, and then decodes."""
    prefix, pair = random.Random(0).choices(_VOCABULARY, k=depth), ("colocated", "peer")
    in_turn(lambda client: measure(client, prefix + _tokens(_PREFILLED), 2), clients, 1)
    timings = in_turn(lambda client: measure(client, prefix + _tokens(_PREFILLED), _DECODED), clients, rounds)
    prefill = {server: [_PREFILLED / t.ttft for t in timings[server]] for server in timings}
    decode = {server: [1 / t.tpot for t in timings[server]] for server in timings}
    title, model = f"{name} at {depth}", SLICES[name]
    flops = model.work(model.config, depth + _PREFILLED // 2).flops * median(prefill["colocated"])
    read = model.work(model.config, depth + _PREFILLED + _DECODED // 2).bytes * median(decode["colocated"])
    report(f"{title}, prefill", "tokens/s", prefill, pair)
    show(f"{title}, prefill: share of the arithmetic limit", f"{flops / median(limits.flops):.0%}")
    report(f"{title}, decode", "tokens/s", decode, pair)
    show(f"{title}, decode: share of the memory limit", f"{read / median(limits.bytes):.0%}")


def depths(name: str, peers: Peers) -> None:
    with tempfile.TemporaryDirectory() as folder:
        SLICES[name].write(Path(folder))
        with serve(f"--model-path={folder}", "--prefill-workers=0", "--speculative-algorithm=none") as server:
            limits = measure_limits()
            show_limits(limits)
            for depth, rounds in (8192, 5), (0, 9):
                _at_depth(name, {"colocated": server.client, "peer": peers.slices[name]}, depth, rounds, limits)
            show_memory(name, server, Path(folder))


def growth(peers: Peers) -> None:
    """One chunk at each depth, on pages of random numbers."""
    options = EngineOptions(str(SLICE), load_format="dummy", speculative_algorithm="none")
    runner, seconds = ModelRunner(EngineConfig(options)), Counter[str]()
    for field in runner.pool.fields.values():
        field.copy_(torch.randn(field.shape[1:]) + torch.randn(len(field), 1, field.shape[2]))
    runner.warm_up()

    def chunk(depth: int) -> None:
        stop = depth + CHUNK
        runner.step([ScheduledSequence("", _tokens(stop), list(range(runner.num_pages)), depth, stop)])

    def timed(name: str, op: Callable[..., Any], *args: Any) -> Any:
        began = time.perf_counter()
        result = op(*args)
        seconds[name] += time.perf_counter() - began
        return result

    contexts, grown = (3000, 10000, 30000), {}
    for depth in contexts:
        chunk(depth)
        grown[depth] = runner.ops.working_bytes()
    runner.newest.batch_runner.recording = False  # so that each op runs when it is called
    for name in ("attend", "select"):
        setattr(runner.ops, name, partial(timed, name, getattr(runner.ops, name)))

    def parts(depth: int) -> Counter[str]:
        seconds.clear()
        timed("rest", chunk, depth)
        seconds["rest"] -= seconds["attend"] + seconds["select"]
        return seconds.copy()

    rounds = in_turn(parts, {str(depth): depth for depth in contexts}, 19)
    for name in ("attend", "select", "rest"):
        figures = {depth: [1000 * taken[name] / CHUNK for taken in rounds[depth]] for depth in rounds}
        report(f"Slice, {name}", "ms a token", figures, ("30000", "3000"))
    for depth in contexts:
        show(f"Slice, working memory: {depth}", f"{grown[depth] / 1e6:.0f} MB")
