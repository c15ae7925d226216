"""`kvbaton bench` measures the latency, throughput and goodput of any OpenAI-compatible server."""

import json
import random
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
from tqdm import tqdm

from kvbaton.tools.clients.client import Client, Json
from kvbaton.tools.sample_text import sample_text


@dataclass(frozen=True)
class Workload:
    requests: int
    prompt_chars: int
    new_tokens: int
    ttft_target: float  # seconds; a request that meets both targets counts towards goodput
    tpot_target: float


@dataclass
class Timing:
    sent: float
    arrivals: list[float]  # of the chunks that carry a token
    prompt_tokens: int
    new_tokens: int

    @property
    def ttft(self) -> float:
        return self.arrivals[0] - self.sent

    @property
    def tpot(self) -> float:
        return (self.arrivals[-1] - self.arrivals[0]) / max(self.new_tokens - 1, 1)

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.arrivals)]


def passage(chars: int, rng: random.Random) -> str:
    """Returns prose that starts with a random number, so that no server has it cached."""
    sample = sample_text()
    repeated = sample * (chars // len(sample) + 2)
    start = rng.randrange(len(sample))
    number = uuid.uuid4().int % 10**6
    return f"{number:06} {repeated[start:]}"[:chars]


def measure(client: Client, prompt: str | list[int], new_tokens: int) -> Timing:
    body = {"model": client.model["id"], "prompt": prompt, "max_tokens": new_tokens, "temperature": 0}
    body |= {"ignore_eos": True, "stream_options": {"include_usage": True}}
    arrivals: list[float] = []
    usage = None
    sent = time.perf_counter()
    for event in client.events("/v1/completions", body):
        usage = event.get("usage") or usage
        for choice in event["choices"]:
            only_finishes = choice.get("finish_reason") and not choice.get("text")
            if not only_finishes or not arrivals:
                arrivals.append(time.perf_counter())
    if not (usage and arrivals):
        raise OSError(f"{client.url} streamed no tokens or no usage")
    return Timing(sent, arrivals, usage["prompt_tokens"], usage["completion_tokens"])


def summarize(timings: list[Timing], workload: Workload) -> dict[str, float]:
    seconds = max(timing.arrivals[-1] for timing in timings) - min(timing.sent for timing in timings)
    good = sum(timing.ttft <= workload.ttft_target and timing.tpot <= workload.tpot_target for timing in timings)
    figures = {
        "requests_per_s": len(timings) / seconds,
        "goodput_per_s": good / seconds,
        "output_tokens_per_s": sum(timing.new_tokens for timing in timings) / seconds,
    }
    samples = {
        "ttft": [timing.ttft for timing in timings],
        "tpot": [timing.tpot for timing in timings],
        "itl": [gap for timing in timings for gap in timing.gaps] or [0.0],
    }
    for name, values in samples.items():
        for percentile in (50, 99):
            figures[f"{name}_p{percentile}_ms"] = 1000 * float(np.percentile(values, percentile))
    return figures


def drive(client: Client, workload: Workload, load: float, poisson: bool) -> list[Timing]:
    """`load` is requests per second with `poisson`, and the number of concurrent requests without."""
    rng = random.Random(0)
    prompts = [passage(workload.prompt_chars, rng) for _ in range(workload.requests)]
    starts = accumulate(rng.expovariate(load) if poisson else 0.0 for _ in prompts)
    futures = []
    began = time.perf_counter()
    with tqdm(desc=f"Load {load:g}", total=len(prompts), unit="request", leave=False, disable=None) as progress:
        threads = ThreadPoolExecutor(len(prompts) if poisson else int(load))
        for prompt, start in zip(prompts, starts, strict=True):
            time.sleep(max(0.0, began + start - time.perf_counter()))
            futures.append(threads.submit(measure, client, prompt, workload.new_tokens))
            futures[-1].add_done_callback(lambda _: progress.update())
        try:
            return [future.result() for future in futures]
        finally:
            threads.shutdown(wait=False, cancel_futures=True)


def run_load(client: Client, workload: Workload, load: float, poisson: bool) -> dict[str, float]:
    timings = drive(client, workload, load, poisson)
    load_name = "rate" if poisson else "concurrency"
    return {load_name: load} | summarize(timings, workload)


def plot(series: dict[str, list[Json]], workload: Workload, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.4), layout="constrained")
    targets = f"first token within {workload.ttft_target:g} s, then {1000 * workload.tpot_target:g} ms each"
    titles = {
        "goodput_per_s": f"Goodput, requests/s\n({targets})",
        "ttft_p50_ms": "First token, median ms",
        "itl_p99_ms": "Pause, p99 ms",
    }
    for axes, (name, title) in zip(figure.subplots(1, len(titles)), titles.items(), strict=True):
        for label, rows in series.items():
            load = "rate" if "rate" in rows[0] else "concurrency"
            axes.plot([row[load] for row in rows], [row[name] for row in rows], marker="o", label=label)
            axes.set(xlabel="arrivals per second" if load == "rate" else load)
        axes.set_title(title, fontsize=10)
        axes.set_ylim(bottom=0)
        axes.legend()
    figure.savefig(path, dpi=110)


def bench(
    client: Client, workload: Workload, loads: list[float], poisson: bool, output: Path | None, picture: Path | None
) -> None:
    measure(client, passage(workload.prompt_chars, random.Random(1)), 2)  # warms the server, and fails early
    rows = [run_load(client, workload, load, poisson) for load in loads]
    print(f"Goodput counts a first token within {workload.ttft_target:g} s, then {workload.tpot_target:g} s per token.")
    for name in rows[0]:
        print(f"{name:20}" + "".join(f"{row[name]:12.2f}" for row in rows))
    if output:
        report = {"version": 1, "model": client.model["id"], "workload": asdict(workload), "results": rows}
        output.write_text(json.dumps(report, indent=2) + "\n")
    if picture:
        plot({client.url: rows}, workload, picture)
