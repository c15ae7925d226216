"""`--auto-roles` against every fixed split of eight workers, and against eight colocated ones.

The load turns from long prompts to long answers.
"""

import random
import time
from itertools import accumulate
from statistics import median

from benchmarks.scale.simulated_fleet import MAX_RUNNING, Fleet, Request, Times
from benchmarks.servers import report, serve, show
from kvbaton.tools.clients.client import Client

_WORKERS, _REQUESTS_PER_PHASE, _SEEDS = 8, 200, 3
_LONG_PROMPT, _SHORT_PROMPT, _SHORT_ANSWER = 1000, 50, 8
_BUSY_WORKERS = 5  # that each phase's long part would keep busy
_FIRST_TOKEN_TARGET = 3.0  # times a long prompt's, on an idle fleet
_TOKEN_TARGET = 1.25  # times a step of a full batch


def _measure_times() -> Times:
    """Of the default model, on real workers with a thread each."""
    rng = random.Random(0)

    def stats(client: Client, prompt_tokens: int, max_tokens: int, n: int = 1) -> dict[str, float]:
        body = {"prompt": rng.choices(range(1000, 20000), k=prompt_tokens), "max_tokens": max_tokens, "n": n}
        return dict(client.call("/v1/completions", body | {"ignore_eos": True})["stats"])

    def step_seconds(client: Client, batch: int) -> float:
        stats(client, _SHORT_PROMPT, 8, batch)  # a batch size is recorded at its first step
        return stats(client, _SHORT_PROMPT, 65, batch)["decode_ms"] / 64_000

    def switch_seconds(client: Client, id: str, role: str) -> float:
        began = time.perf_counter()
        client.call(f"/workers/{id}/role", {"role": role})
        return time.perf_counter() - began

    with serve("--decode-workers=1", "--threads=1", "--speculative-num-steps=0", "--open-admin-routes") as server:
        client = server.client
        one, full = step_seconds(client, 1), step_seconds(client, MAX_RUNNING)
        long = stats(client, _LONG_PROMPT, 1)
        (id,) = (worker["id"] for worker in client.call("/workers")["workers"] if worker["role"] == "prefill")
        switch = median(switch_seconds(client, id, role) for role in ("decode", "prefill") * 3)
    decode_row = (full - one) / (MAX_RUNNING - 1)
    prompt_row, transfer = (long[name] / 1000 / _LONG_PROMPT for name in ("prefill_ms", "transfer_ms"))
    return Times(one - decode_row, decode_row, prompt_row, transfer, switch)


def _requests(times: Times, seed: int) -> list[Request]:
    """Poisson arrivals at one rate. A long answer is as much work as a long prompt."""
    rng, long_s = random.Random(seed), times.prompt_row * _LONG_PROMPT
    long_answer = round(long_s / (times.of_step(MAX_RUNNING, 0) / MAX_RUNNING))
    shapes = [(_LONG_PROMPT, _SHORT_ANSWER)] * _REQUESTS_PER_PHASE + [
        (_SHORT_PROMPT, long_answer)
    ] * _REQUESTS_PER_PHASE
    arrivals = accumulate((rng.expovariate(_BUSY_WORKERS / long_s) for _ in shapes), initial=5.0)
    return [Request(arrival, *shape) for arrival, shape in zip(arrivals, shapes, strict=False)]


def _goodput(fleet: Fleet, requests: list[Request], times: Times) -> float:
    """Requests a minute that met both targets."""
    first_token_s = _FIRST_TOKEN_TARGET * times.prompt_row * _LONG_PROMPT
    token_s = _TOKEN_TARGET * times.of_step(MAX_RUNNING, 0)
    num_good = sum(
        len(came) == request.answer_tokens
        and came[0] - request.arrival <= first_token_s
        and came[-1] - came[0] <= token_s * (len(came) - 1)
        for request, came in zip(requests, fleet.serve(requests), strict=True)
    )
    return 60 * num_good / (requests[-1].arrival - requests[0].arrival)


def compare(times: Times) -> None:
    goodputs: dict[str, list[float]] = {}
    for seed in range(_SEEDS):
        requests = _requests(times, seed)
        fleets = {
            f"{n} + {_WORKERS - n}": Fleet(["prefill"] * n + ["decode"] * (_WORKERS - n), times, auto_roles=False)
            for n in range(1, _WORKERS)
        }
        splits = list(fleets)
        fleets["colocated"] = Fleet(["decode"] * _WORKERS, times, auto_roles=False)
        fleets["--auto-roles"] = Fleet(["prefill", "decode"] * (_WORKERS // 2), times, auto_roles=True)
        measured = {name: _goodput(fleet, requests, times) for name, fleet in fleets.items()}
        measured["best fixed split"] = max(measured[name] for name in splits)
        for name, value in measured.items():
            goodputs.setdefault(name, []).append(value)
        show(
            f"Seed {seed}, answers of {requests[-1].answer_tokens}: switches", str(fleets["--auto-roles"].num_switches)
        )
    pairs = [("--auto-roles", other) for other in ("best fixed split", "colocated")]
    report("Goodput", "requests a minute", goodputs, *pairs)


def goodput_of_switching() -> None:
    times = _measure_times()
    for name, seconds in times._asdict().items():
        show(f"Measured on real workers: {name}", f"{1000 * seconds:.3g} ms")
    compare(times)
