"""The default model over HTTP: colocated, disaggregated, in int8, and against peers."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count, pairwise
from statistics import median

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.limits import Work, measure_limits, show_limits
from benchmarks.servers import (
    Peers,
    against_peers,
    by_url,
    cpu_seconds,
    in_turn,
    report,
    serve,
    show,
    show_memory,
    side_by_side,
)
from benchmarks.slices import mla_work
from kvbaton.engine.checkpoint.checkpoint import open_checkpoint
from kvbaton.engine.models.registry import parse_config
from kvbaton.kernels.cpu.words import HAS_BFLOAT16_PAIRS
from kvbaton.tools.clients.bench import Workload, measure, passage, run_load
from kvbaton.tools.clients.client import Client
from kvbaton.tools.convert import default_model
from kvbaton.tools.sample_text import sample_text

COLOCATED, PLAIN = "--prefill-workers=0", "--speculative-algorithm=none"
BFLOAT16, INT8 = "--cpu-products=bfloat16", "--quantization=int8"
NEW_TOKENS, EIGHT_TOKENS = 128, 96
SHORT_PROMPT_CHARS, LONG_PROMPT_CHARS = 500, 7000


class Prompts:
    """Every server's nth prompt is the same passage, behind a first word of its own."""

    def __init__(self, chars: int) -> None:
        self._chars, self._seeds = chars, dict[object, count]()

    def next(self, server: object) -> str:
        return passage(self._chars, random.Random(next(self._seeds.setdefault(server, count()))))


def one_stream(clients: dict[str, Client | None], rounds: int = 9) -> dict[str, list[float]]:
    prompts = Prompts(SHORT_PROMPT_CHARS)
    return in_turn(lambda client: 1 / measure(client, prompts.next(client), NEW_TOKENS).tpot, clients, rounds)


def eight_streams(client: Client) -> float:
    workload = Workload(8, SHORT_PROMPT_CHARS, EIGHT_TOKENS, 1, 1)
    return run_load(client, workload, 8, poisson=False)["output_tokens_per_s"]


def prefill_rate(client: Client, prompt: str) -> float:
    timing = measure(client, prompt, 1)
    return timing.prompt_tokens / timing.ttft


def longest_pause(client: Client, prompt: str) -> float:
    """In two streams, from before the prompt is sent until after it is answered. Milliseconds."""
    answered, running = threading.Event(), threading.Barrier(3, timeout=60)

    def stream(seed: int) -> float:
        body = {"prompt": passage(50, random.Random(seed)), "max_tokens": 2000, "temperature": 0, "ignore_eos": True}
        arrivals = []
        for _ in client.events("/v1/completions", body | {"model": client.model["id"]}):
            arrivals.append(time.perf_counter())
            if len(arrivals) == 8:
                running.wait()
            if answered.is_set():
                return max(later - earlier for earlier, later in pairwise(arrivals[7:]))
        raise SystemExit("a stream ended before the long prompt was answered")

    with ThreadPoolExecutor(2) as threads:
        pauses = threads.map(stream, (0, 1))
        running.wait()
        measure(client, prompt, 1)
        answered.set()
        return 1000 * max(pauses)


def _work(prompt: str, new_tokens: int) -> Work:
    """Halfway through the answer, or through the prompt if there is none. Weights of zero are not counted."""
    folder = default_model.folder()
    weights = (load_file(file) for file in folder.glob("*.safetensors"))
    sizes = {name: int(tensor.count_nonzero()) for file in weights for name, tensor in file.items()}
    length = len(AutoTokenizer.from_pretrained(folder)(prompt).input_ids)
    context = length + new_tokens // 2 if new_tokens else length // 2
    return mla_work(open_checkpoint(str(folder), parse_config).config, context, sizes)


def throughput(peers: Peers) -> None:
    with serve() as default, serve(PLAIN) as plain, serve(COLOCATED) as colocated, serve(BFLOAT16) as rounded:
        clients = {"default": default.client, "no drafts": plain.client, "colocated": colocated.client}
        clients |= ({"bfloat16": rounded.client} if HAS_BFLOAT16_PAIRS else {}) | by_url(peers.default_model)
        one, eight, prompts = one_stream(clients), in_turn(eight_streams, clients, 7), Prompts(LONG_PROMPT_CHARS)
        del clients["no drafts"]
        prefill = in_turn(lambda client: prefill_rate(client, prompts.next(client)), clients, 5)
    limits, short = measure_limits(), Prompts(SHORT_PROMPT_CHARS).next(None)
    show_limits(limits)
    against_peers("One stream", one)
    limits.show_share("One stream, no drafts", _work(short, NEW_TOKENS), median(one["no drafts"]), "float32", True)
    against_peers("Eight streams", eight)
    length = len(AutoTokenizer.from_pretrained(default_model.folder())(short).input_ids)
    rows = median(eight["no drafts"]) * (length + EIGHT_TOKENS) / EIGHT_TOKENS  # the prompts are in that time too
    limits.show_share("Eight streams, no drafts", _work(short, EIGHT_TOKENS), rows, "float32", False)
    against_peers("Prefill", prefill)
    limits.show_share("Prefill, default", _work(prompts.next(None), 0), median(prefill["default"]), "float32", False)


def time_warm_starts(title: str, *flags: str, rounds: int) -> None:
    seconds = []
    for _ in range(1 + rounds):
        with serve(*flags) as server:
            seconds.append(server.start_seconds + measure(server.client, "Hello", 1).ttft)
    del seconds[0]  # which fills the caches
    show(title, f"{median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})")


def start(peers: Peers) -> None:
    time_warm_starts("Warm start to a token", rounds=7)


def pauses(peers: Peers) -> None:
    with serve(COLOCATED) as colocated, serve() as split:
        clients = {"disaggregated": split.client, "peer -ub 32": peers.ub32} | by_url(peers.default_model)
        prompts = Prompts(LONG_PROMPT_CHARS)
        clients["colocated"] = colocated.client
        figures = in_turn(lambda client: longest_pause(client, prompts.next(client)), clients, 5)
        report("Longest pause", "ms", figures, *((name, "disaggregated") for name in figures if "peer" in name))
        # Small steps shorten a peer's pauses at the cost of its prefill, so that cost is shown beside them.
        against_peers("Prefill", in_turn(lambda client: prefill_rate(client, prompts.next(client)), clients, 3))
        num_tokens = sum(worker["prefill_tokens_total"] for worker in split.client.call("/workers")["workers"])
        show_memory("Default model", split, default_model.folder(), int(num_tokens))
        before = cpu_seconds(split.processes)
        time.sleep(10)
        show("Disaggregated: idle, all processes", f"{(cpu_seconds(split.processes) - before) / 10:.1%} of a core")


def handoff(peers: Peers) -> None:
    tokens = AutoTokenizer.from_pretrained(default_model.folder())(sample_text()[:9000]).input_ids[:1500]

    def first_token(client: Client) -> None:
        reply = client.call("/v1/completions", {"prompt": tokens, "max_tokens": 1, "cache_salt": str(time.time())})
        if client is split.client and reply["stats"]["transferred_tokens"] != len(tokens) - 1:
            raise SystemExit("the hand-off failed")

    with serve(COLOCATED, "--threads=1") as colocated, serve("--threads=1") as split:
        seconds = side_by_side(first_token, {"disaggregated": split, "colocated": colocated}, 7)
        report("First token of 1,500", "s", seconds, ("disaggregated", "colocated"))


def int8(peers: Peers) -> None:
    with serve(INT8) as server:
        against_peers("One stream", one_stream({"int8": server.client} | by_url(peers.q8)))


def against_transformers(peers: Peers) -> None:
    """`generate` on the same checkpoint, timed after the first token as the servers are."""
    prompt = Prompts(SHORT_PROMPT_CHARS).next(None)
    ids = AutoTokenizer.from_pretrained(default_model.folder())(prompt, return_tensors="pt")
    with serve(COLOCATED) as server:
        figures = one_stream({"colocated": server.client}, 1)
    for dtype in (torch.float32, torch.bfloat16):
        model, seconds = AutoModelForCausalLM.from_pretrained(default_model.folder(), dtype=dtype), []
        for tokens in (2, 1, NEW_TOKENS):
            began = time.perf_counter()
            model.generate(**ids, max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False)
            seconds.append(time.perf_counter() - began)
        figures[f"transformers, {dtype}"] = [(NEW_TOKENS - 1) / (seconds[2] - seconds[1])]
    report("One stream", "tokens/s", figures, *(("colocated", name) for name in list(figures)[1:]))
