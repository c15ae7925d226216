"""The slices against a peer, and DeepSeek-V3.2's as its context grows."""

import random
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.limits import PRODUCTS, Work, measure_limits, show_limits
from benchmarks.servers import Peers, against_peers, by_url, in_turn, report, serve, show, show_memory
from benchmarks.slices import SLICES
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.options import DEFAULT_CHUNK_SIZES, EngineOptions
from kvbaton.engine.runner.runner import ModelRunner
from kvbaton.engine.runner.warm_up import warm_up
from kvbaton.engine.scheduler.step import PrefillChunk, plan_alone
from kvbaton.kernels.cpu.words import HAS_BFLOAT16_PAIRS
from kvbaton.tools.clients.bench import measure
from kvbaton.tools.clients.client import Client

SLICE = SLICES["slice"].folder
CHUNK = DEFAULT_CHUNK_SIZES["cpu"]
_VOCABULARY = range(100, 40000)
_PREFILLED, _DECODED = 256, 64


def random_tokens(count: int) -> list[int]:
    return random.choices(_VOCABULARY, k=count)


def at_depth(
    name: str, work_at: Callable[[int], Work], clients: dict[str, Client | None], depth: int, rounds: int
) -> None:
    """Each round adds new tokens to a cached prefix, and then decodes."""
    prefix = random.Random(0).choices(_VOCABULARY, k=depth)
    if prefix:  # a server with recurrent layers can go on only from where it has saved a state
        in_turn(lambda client: measure(client, prefix, 2), clients, 1)
    in_turn(lambda client: measure(client, prefix + random_tokens(_PREFILLED), 2), clients, 1)
    timings = in_turn(lambda client: measure(client, prefix + random_tokens(_PREFILLED), _DECODED), clients, rounds)
    prefill = {server: [_PREFILLED / t.ttft for t in timings[server]] for server in timings}
    decode = {server: [1 / t.tpot for t in timings[server]] for server in timings}
    limits = measure_limits()
    show_limits(limits)
    for phase, rates, context in ("prefill", prefill, _PREFILLED // 2), ("decode", decode, _PREFILLED + _DECODED // 2):
        title, work = f"{name} at {depth}, {phase}", work_at(depth + context)
        against_peers(title, rates)
        for products in filter(rates.__contains__, limits.flops):
            limits.show_share(f"{title}, {products}", work, median(rates[products]), products, phase == "decode")


def depths(name: str, peers: Peers) -> None:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        SLICES[name].write(Path(folder))
        flags = [f"--model-path={folder}", "--prefill-workers=0", "--speculative-algorithm=none"]
        pool_tokens = max(SLICES[name].depths) + 4096  # few enough that the rounds fill it
        flags.append(f"--max-total-tokens={pool_tokens}")
        servers = {products: stack.enter_context(serve(*flags, f"--cpu-products={products}")) for products in PRODUCTS}
        for depth in SLICES[name].depths:
            modes = PRODUCTS if HAS_BFLOAT16_PAIRS or not depth else PRODUCTS[:1]  # emulation is only slower
            clients = {products: servers[products].client for products in modes}
            work_at = partial(SLICES[name].work, SLICES[name].config)
            at_depth(name, work_at, clients | by_url(peers.slices[name]), depth, rounds=7 if depth else 15)
        for products in modes:
            show_memory(f"{name}, {products}", servers[products], Path(folder), pool_tokens)


def growth(peers: Peers) -> None:
    """One chunk at each depth, on pages of random numbers."""
    options = EngineOptions(str(SLICE), load_format="dummy", speculative_algorithm="none")
    runner, seconds = ModelRunner(EngineConfig(options)), Counter[str]()
    for field in runner.pool.fields.values():
        field.copy_(torch.randn(field.shape[1:]) + torch.randn(len(field), 1, field.shape[2]))
    warm_up(runner)

    def chunk(depth: int) -> None:
        stop = depth + CHUNK
        pages = list(range(runner.num_pages))
        runner.run_to_end(plan_alone(random_tokens(stop), pages, chunk=PrefillChunk(depth, stop)))

    def timed(name: str, op: Callable[..., Any], *args: Any) -> Any:
        began = time.perf_counter()
        result = op(*args)
        seconds[name] += time.perf_counter() - began
        return result

    contexts, grown = (3000, 10000, 30000), {}
    for depth in contexts:
        chunk(depth)
        grown[depth] = runner.ops.working_bytes()
    runner.newest.batch_runner.captures = False  # so that each op runs when it is called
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
