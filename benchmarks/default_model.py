"""The default model over HTTP: against transformers' `generate`, and disaggregated against colocated.

Given the URL of another OpenAI-compatible server that has SmolLM2-135M-Instruct, it measures that one alike.
"""

import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.servers import cpu_seconds, serve, show, show_machine
from kvbaton.tools import default_model
from kvbaton.tools.bench import Workload, measure, passage, run_load
from kvbaton.tools.client import Client

RUNS, NEW_TOKENS = 3, 128
# Model-written, and not among the openings from which the MTP layer's training data grew.
QUESTIONS = (
    "Tomorrow I start learning the violin. Any advice for my first month?",
    "Briefly, the causes of ocean tides, please.",
    "Draft a polite note asking my neighbour to trim their hedge.",
    "Suppose a shop sells pens at 3 for $2. Work out the cost of 12 pens.",
    "Show me JavaScript that counts the vowels in a string.",
    "Recommend a simple dinner for someone who has only rice, eggs and peas.",
)


def prompts(chars: int, count: int = RUNS) -> list[str]:
    rng = random.Random(chars)
    return [passage(chars, rng) for _ in range(count)]


def transformers_rate(dtype: torch.dtype) -> float:
    """After the first token, as for the servers."""
    model = AutoModelForCausalLM.from_pretrained(default_model.folder(), dtype=dtype)
    ids = AutoTokenizer.from_pretrained(default_model.folder())(prompts(500)[0], return_tensors="pt")

    def seconds(tokens: int) -> float:
        began = time.perf_counter()
        model.generate(**ids, max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False)
        return time.perf_counter() - began

    seconds(2)
    return (NEW_TOKENS - 1) / (seconds(NEW_TOKENS) - seconds(1))


def one_stream(client: Client) -> float:
    return median(1 / measure(client, prompt, NEW_TOKENS).tpot for prompt in prompts(500))


def chat(client: Client) -> tuple[float, float]:
    """Tokens a second, and the share of drafts that were accepted."""
    tokens, seconds, accepted, drafted = 0, 0.0, 0, 0
    for question in QUESTIONS:
        body = {"messages": [{"role": "user", "content": question}], "temperature": 0, "max_tokens": 96}
        events = [(time.perf_counter(), event) for event in client.events("/v1/chat/completions", body)]
        stats = events[-1][1]["stats"]
        tokens, seconds = tokens + len(events) - 1, seconds + events[-1][0] - events[0][0]
        accepted, drafted = accepted + stats["accepted_tokens"], drafted + stats["drafted_tokens"]
    return tokens / seconds, accepted / max(drafted, 1)


def under_load(name: str, client: Client) -> None:
    eight = run_load(client, Workload(8, 500, 96, 1, 1), 8, poisson=False)["output_tokens_per_s"]
    show(f"{name}: eight streams, with their prompts", f"{eight:.1f} tokens/s")
    with ThreadPoolExecutor(2) as threads:
        streams = [threads.submit(measure, client, prompt, NEW_TOKENS) for prompt in prompts(50, 2)]
        time.sleep(1)
        measure(client, prompts(7000)[0], 1)
    pause = max(gap for stream in streams for gap in stream.result().gaps)
    show(f"{name}: longest pause as a long prompt arrives", f"{1000 * pause:.0f} ms")
    long = measure(client, prompts(7000)[0], 1)
    show(f"{name}: prefill of {long.prompt_tokens} tokens", f"{long.prompt_tokens / long.ttft:.0f} tokens/s")


def main() -> None:
    show_machine()
    default_model.prepare()
    with serve("--prefill-workers=0") as server:
        ours, speculating = one_stream(server.client), chat(server.client)[0]
        show("Colocated: one stream", f"{ours:.1f} tokens/s")
        under_load("Colocated", server.client)
    for dtype in (torch.float32, torch.bfloat16):
        theirs = transformers_rate(dtype)
        show(f"transformers, {dtype}: one stream", f"{theirs:.1f} tokens/s (colocated is {ours / theirs:.1f}x)")
    with serve("--prefill-workers=0", "--speculative-algorithm=none") as server:
        plain_stream, plain = one_stream(server.client), chat(server.client)[0]
        show("Colocated, no speculation: one stream", f"{plain_stream:.1f} tokens/s")
        show("Chat: auto depth against none", f"{speculating:.1f} / {plain:.1f} tokens/s = {speculating / plain:.2f}x")
    with serve("--prefill-workers=0", "--speculative-num-steps=1") as server:
        show("Chat: first draft accepted", f"{chat(server.client)[1]:.1%}")
    with serve() as server:
        show("Disaggregated: warm start", f"{server.start_seconds:.1f} s")
        show("Disaggregated: one stream", f"{one_stream(server.client):.1f} tokens/s")
        under_load("Disaggregated", server.client)
        time.sleep(1)
        before = cpu_seconds(server.processes)
        time.sleep(10)
        show(
            "Disaggregated: idle, all five processes", f"{(cpu_seconds(server.processes) - before) / 10:.1%} of a core"
        )
    for url in sys.argv[1:]:
        theirs = one_stream(Client(url))
        show("Peer: one stream", f"{theirs:.1f} tokens/s (colocated is {ours / theirs:.2f}x)")
        under_load("Peer", Client(url))


if __name__ == "__main__":
    main()
