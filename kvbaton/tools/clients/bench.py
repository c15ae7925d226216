"""Sends load to any OpenAI-compatible server, and times its replies."""

import random
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import numpy as np
from tqdm import tqdm

from kvbaton.tools.clients.client import Client, Json, StatusError
from kvbaton.tools.sample_text import sample_text

# None stands for a figure that the server does not report, or for which no request was answered.
Figures = dict[str, float | None]

_REFUSALS = (429, 503)


@dataclass(frozen=True)
class Workload:
    requests: int  # or conversations, with `turns`
    prompt_chars: int  # of each prompt or question
    new_tokens: int
    ttft_target: float  # seconds; a request that meets both targets counts towards goodput
    tpot_target: float
    turns: int | None = None  # None sends completions
    shared_prefix_chars: int = 0


@dataclass
class Timing:
    sent: float
    arrivals: list[float] = field(default_factory=list)  # of the chunks that carry a token
    prompt_tokens: int = 0
    new_tokens: int = 0
    cached_tokens: int | None = None
    drafted_tokens: int | None = None
    accepted_tokens: int | None = None
    history_tokens: int = 0  # the prompt and the answer of the conversation's previous turn
    text: str = ""
    reasoning: str = ""

    @property
    def ttft(self) -> float:
        return self.arrivals[0] - self.sent

    @property
    def tpot(self) -> float:
        return (self.arrivals[-1] - self.arrivals[0]) / max(self.new_tokens - 1, 1)

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.arrivals)]


@dataclass
class Run:
    """Collects what became of the requests at one load."""

    timings: list[Timing] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)  # by a server that was full or unavailable
    failures: list[str] = field(default_factory=list)

    def add_error(self, error: OSError) -> None:
        is_refusal = isinstance(error, StatusError) and error.status in _REFUSALS
        (self.refusals if is_refusal else self.failures).append(str(error))


def passage(chars: int, rng: random.Random) -> str:
    """Returns prose that starts with a random number, so that no server has it cached."""
    sample = sample_text()
    repeated = sample * (chars // len(sample) + 2)
    start = rng.randrange(len(sample))
    number = uuid.uuid4().int % 10**6
    return f"{number:06} {repeated[start:]}"[:chars]


def measure(client: Client, prompt: str | list[int], new_tokens: int, more: Json | None = None) -> Timing:
    """Times a completion. `more` has further fields of its body."""
    body = {"prompt": prompt, "max_tokens": new_tokens, "ignore_eos": True}
    return _time_stream(client, "/v1/completions", body | (more or {}))


def measure_chat(client: Client, messages: list[Json], new_tokens: int) -> Timing:
    """Forbids an early end. `ignore_eos` would put tokens into the answer that no later prompt can have."""
    body = {"messages": messages, "max_tokens": new_tokens, "min_tokens": new_tokens}
    return _time_stream(client, "/v1/chat/completions", body)


def _time_stream(client: Client, path: str, body: Json) -> Timing:
    body = {"model": client.model["id"], "temperature": 0, "stream_options": {"include_usage": True}} | body
    reported: Json = {}
    timing = Timing(sent=time.perf_counter())
    for event in client.events(path, body):
        now = time.perf_counter()
        reported |= {name: event[name] for name in ("usage", "stats", "timings") if event.get(name)}
        for choice in event.get("choices", ()):
            delta = choice.get("delta") or {}
            text = choice.get("text") or delta.get("content") or ""
            reasoning = delta.get("reasoning_content") or delta.get("reasoning") or ""
            timing.text += text
            timing.reasoning += reasoning
            # A chunk without text may still be a token, such as half of a character.
            has_token = bool(text or reasoning or not (choice.get("finish_reason") or delta.get("role")))
            if has_token or (choice.get("finish_reason") and not timing.arrivals):
                timing.arrivals.append(now)
    if not ("usage" in reported and timing.arrivals):
        raise OSError(f"{client.url} streamed no tokens or no usage")
    _read_counts(timing, reported)
    return timing


def _read_counts(timing: Timing, reported: Json) -> None:
    """Reads OpenAI's `usage`, and what kvbaton adds in `stats` and llama.cpp in `timings`."""
    usage = reported["usage"]
    stats = reported.get("stats", {})
    llama_cpp = reported.get("timings", {})
    timing.prompt_tokens = usage["prompt_tokens"]
    timing.new_tokens = usage["completion_tokens"]
    timing.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    if timing.cached_tokens is None and "prompt_n" in llama_cpp:
        timing.cached_tokens = timing.prompt_tokens - llama_cpp["prompt_n"]
    timing.drafted_tokens = stats.get("drafted_tokens", llama_cpp.get("draft_n"))
    timing.accepted_tokens = stats.get("accepted_tokens", llama_cpp.get("draft_n_accepted"))


def _converse(client: Client, prefix: str, questions: list[str], new_tokens: int, run: Run) -> None:
    """Sends each question once the last has its answer, which goes into the history as it came."""
    messages = [{"role": "system", "content": prefix}] if prefix else []
    history_tokens = 0
    for question in questions:
        messages.append({"role": "user", "content": question})
        timing = measure_chat(client, messages, new_tokens)
        timing.history_tokens = history_tokens
        run.timings.append(timing)
        history_tokens = timing.prompt_tokens + timing.new_tokens
        reasoning = {"reasoning_content": timing.reasoning} if timing.reasoning else {}
        messages.append({"role": "assistant", "content": timing.text} | reasoning)


def _send(client: Client, workload: Workload, prefix: str, prompts: list[str], run: Run) -> None:
    """Sends one completion or one conversation. An error ends it, and is counted."""
    try:
        if workload.turns:
            _converse(client, prefix, prompts, workload.new_tokens, run)
        else:
            run.timings.append(measure(client, prefix + prompts[0], workload.new_tokens))
    except OSError as error:
        run.add_error(error)


def drive(client: Client, workload: Workload, load: float, poisson: bool) -> Run:
    """`load` is arrivals per second with `poisson`, and the number of requests or conversations at once without."""
    rng = random.Random(0)
    num_turns = workload.turns or 1
    scripts = [[passage(workload.prompt_chars, rng) for _ in range(num_turns)] for _ in range(workload.requests)]
    starts = list(accumulate(rng.expovariate(load) if poisson else 0.0 for _ in scripts))
    prefix = passage(workload.shared_prefix_chars, rng)
    run = Run()
    futures = []
    unit = "conversation" if workload.turns else "request"
    began = time.perf_counter()
    with tqdm(desc=f"Load {load:g}", total=len(scripts), unit=unit, leave=False, disable=None) as progress:
        threads = ThreadPoolExecutor(len(scripts) if poisson else int(load))
        try:
            for prompts, start in zip(scripts, starts, strict=True):
                time.sleep(max(0.0, began + start - time.perf_counter()))
                futures.append(threads.submit(_send, client, workload, prefix, prompts, run))
                futures[-1].add_done_callback(lambda _: progress.update())
            for future in futures:
                future.result()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
    return run


def _ratio(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole else None


def _total(counts: list[int | None]) -> int | None:
    """Adds up counts. Servers leave out one that is zero, so only a count that none gave is unknown."""
    given = [count for count in counts if count is not None]
    return sum(given) if given else None


def _percentiles(name: str, seconds: list[float]) -> Figures:
    figures: Figures = {}
    for percentile in (50, 99):
        value = 1000 * float(np.percentile(seconds, percentile)) if seconds else None
        figures[f"{name}_p{percentile}_ms"] = value
    return figures


def _rates(timings: list[Timing], workload: Workload) -> Figures:
    first_sent = min((timing.sent for timing in timings), default=0.0)
    seconds = max((timing.arrivals[-1] for timing in timings), default=np.inf) - first_sent
    good = sum(timing.ttft <= workload.ttft_target and timing.tpot <= workload.tpot_target for timing in timings)
    return {
        "requests_per_s": len(timings) / seconds,
        "goodput_per_s": good / seconds,
        "prompt_tokens_per_s": sum(timing.prompt_tokens for timing in timings) / seconds,
        "output_tokens_per_s": sum(timing.new_tokens for timing in timings) / seconds,
    }


def _token_counts(timings: list[Timing]) -> Figures:
    prompt_tokens = sum(timing.prompt_tokens for timing in timings)
    cached_tokens = _total([timing.cached_tokens for timing in timings])
    drafted_tokens = _total([timing.drafted_tokens for timing in timings])
    return {
        "prompt_tokens": prompt_tokens,
        "cached_tokens": cached_tokens,
        "output_tokens": sum(timing.new_tokens for timing in timings),
        "drafted_tokens": drafted_tokens,
        "cache_hit_rate": _ratio(cached_tokens, prompt_tokens),
        "draft_acceptance": _ratio(_total([timing.accepted_tokens for timing in timings]), drafted_tokens),
    }


def _later_turns(timings: list[Timing]) -> Figures:
    """Says how much of its own history a turn found cached. A shared prefix alone cannot make that 1."""
    later = [timing for timing in timings if timing.history_tokens]
    found = [min(timing.cached_tokens or 0, timing.history_tokens) for timing in later]
    is_reported = any(timing.cached_tokens is not None for timing in timings)
    hit_rate = _ratio(sum(found), sum(timing.history_tokens for timing in later))
    figures: Figures = {"history_hit_rate": hit_rate if is_reported else None}
    return figures | _percentiles("later_ttft", [timing.ttft for timing in later])


def summarize(run: Run, workload: Workload) -> Figures:
    timings = run.timings
    figures: Figures = {"completed": len(timings), "refused": len(run.refusals), "failed": len(run.failures)}
    figures |= _rates(timings, workload)
    figures |= _percentiles("ttft", [timing.ttft for timing in timings])
    figures |= _percentiles("tpot", [timing.tpot for timing in timings])
    gaps = [gap for timing in timings for gap in timing.gaps]
    figures |= _percentiles("itl", gaps or [0.0] * len(timings))
    figures |= _token_counts(timings)
    if workload.turns:
        figures |= _later_turns(timings)
    return figures


def run_load(client: Client, workload: Workload, load: float, poisson: bool) -> Figures:
    """Returns the figures of a run in which every request must be answered."""
    run = drive(client, workload, load, poisson)
    if errors := run.failures + run.refusals:
        raise OSError(errors[0])
    return summarize(run, workload)
