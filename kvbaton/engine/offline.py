"""The scheduler and the runner in one loop, with no server: for making training data, and as the tests' reference."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from torch import Tensor

from kvbaton.engine.config import Blueprint
from kvbaton.engine.options import EngineOptions
from kvbaton.engine.runner import Runner
from kvbaton.engine.scheduler import Scheduler
from kvbaton.engine.sequence import Counts, Logprob, SamplingParams, Sequence, chain
from kvbaton.engine.speculative.tuner import Depth


@dataclass
class Answer:
    index: int
    counts: Counts
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)  # the prompt's first, if they were asked for
    drafts: list[list[int]] = field(default_factory=list)  # one run per step
    hidden: list[Tensor] = field(default_factory=list)  # one piece per step, if they were asked for
    finish_reason: str | None = None


class Engine:
    def __init__(self, options: EngineOptions) -> None:
        self.options = options
        blueprint = Blueprint(options)
        self.eos_token_ids = blueprint.checkpoints["target"].eos_token_ids
        self.runner = Runner(blueprint)
        self.scheduler = Scheduler(self.runner.pages, options.chunked_prefill_size, options.max_running_requests)
        self.depth = Depth(self.runner.fixed_depth)
        self._requests = 0

    def generate(self, requests: Iterable[tuple[list[int], SamplingParams]]) -> list[Answer]:
        return sorted(self.stream(requests), key=lambda answer: answer.index)

    def stream(self, requests: Iterable[tuple[list[int], SamplingParams]], hidden: bool = False) -> Iterator[Answer]:
        """Answers, as they finish."""
        scheduler, answers = self.scheduler, {}
        shared = not (hidden or self.options.disable_radix_cache)  # no page holds hidden states
        for index, (prompt, params) in enumerate(requests):
            if len(prompt) + params.max_tokens > self.runner.context:
                raise ValueError(f"request {index} does not fit in {self.runner.context} tokens")
            self._requests += 1
            id = str(self._requests)
            root = chain(b"", b"" if shared else id.encode())
            seq = Sequence(id, list(prompt), len(prompt), params, root, self.runner.page_size, shared)
            answers[seq] = Answer(index, seq.counts)
            scheduler.add(seq)
        while answers:
            for seq in scheduler.admit():
                scheduler.start(seq)
            works, began = scheduler.plan(self.depth.choose(len(scheduler.running))), time.perf_counter()
            results = self.runner.step(works) if works else []
            self.depth.observe(works, results, time.perf_counter() - began)
            for seq, result in scheduler.advance(results):
                if result.error:
                    raise ValueError(result.error)
                answer = answers[seq]
                answer.tokens += result.tokens
                answer.logprobs += result.logprobs
                answer.drafts += [result.drafts] if result.tokens else []
                answer.hidden += [result.hidden.clone()] if hidden else []
                answer.finish_reason = seq.finish_reason
                if answer.finish_reason:
                    scheduler.remove(seq)
                    yield answers.pop(seq)
            for taken in (scheduler.published, scheduler.retracted, scheduler.pages.evicted):
                taken.clear()
