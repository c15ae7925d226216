"""Runs prepared requests to their end on an engine, doing what the router and a worker would."""

import asyncio
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tqdm.auto import tqdm

from kvbaton.engine.offline import Engine
from kvbaton.engine.scheduler.sequence import Sequence
from kvbaton.engine.scheduler.step import StepResult
from kvbaton.server.api.generation.choice import Choice, Delta
from kvbaton.server.api.generation.grammar_checker import GrammarChecker
from kvbaton.server.api.generation.request import GenerationRequest
from kvbaton.server.protocol.messages import Output


class Answered(NamedTuple):
    choice: Choice
    total: Delta

    def take(self, output: Output) -> None:
        for delta in self.choice.take(output):
            self.total.extend(delta)


class _OtherChoices(NamedTuple):
    answers: list[Answered]
    salt: str


def check_grammars(requests: list[GenerationRequest]) -> None:
    """Compiles the grammars in a process of their own, since a bad one could end the caller's."""

    async def check() -> None:
        checker = GrammarChecker()
        try:
            for request in requests:
                if request.grammar:
                    await checker.check(request.tokenizer, request.grammar, request.grammar_field)
        finally:
            await checker.close()

    if any(request.grammar for request in requests):
        with ThreadPoolExecutor(1) as thread:  # a notebook's own thread has an event loop already
            thread.submit(asyncio.run, check()).result()


class _Run:
    """Tracks the choices that are in the engine.

    The first choice of a prompt computes the prompt's logprobs, and the other choices wait for those.
    """

    def __init__(self, engine: Engine, on_finished: Callable[[], object]) -> None:
        self._engine = engine
        self._on_finished = on_finished
        self._running: dict[Sequence, Answered] = {}
        self._waiting: dict[Sequence, _OtherChoices] = {}  # by the first choice, which they wait for

    def add(self, request: GenerationRequest, answers: list[Answered]) -> None:
        group = uuid.uuid4().hex
        size = request.choices_per_prompt
        for start in range(0, len(answers), size):
            first, *others = answers[start : start + size]
            seq = self._engine.add(first.choice.prompt, first.choice.params, request.cache_salt, group)
            self._waiting[seq] = _OtherChoices(others, request.cache_salt)
            self._begin(seq, first)

    def run_to_the_end(self) -> None:
        while self._running:
            for seq, result in self._engine.step().advanced:
                self._take(seq, result)

    def _begin(self, seq: Sequence, answered: Answered) -> None:
        self._running[seq] = answered
        self._take(seq, StepResult())  # it may ask for nothing that needs computing

    def _take(self, seq: Sequence, result: StepResult) -> None:
        if result.error:
            raise RuntimeError(result.error.message)
        answered = self._running[seq]
        output = Output(
            id=seq.id,
            serial=0,
            tokens=result.tokens,
            logprobs=result.logprobs,
            counts=seq.take_counts(),
            finish_reason=seq.finish_reason,
            routed_experts=result.routed_experts,
            prompt_logprobs=result.prompt_logprobs,
        )
        answered.take(output)
        if seq in self._waiting:
            self._share_scores(seq, result)
        if answered.choice.finish_reason:
            self._engine.scheduler.remove(seq)
            del self._running[seq]
            self._on_finished()

    def _share_scores(self, first: Sequence, result: StepResult) -> None:
        others, salt = self._waiting[first]
        for other in others:
            other.take(Output(first.id, serial=0, prompt_logprobs=result.prompt_logprobs))
        if first.needs_prompt_logprobs:
            return
        del self._waiting[first]
        for other in others:
            choice = other.choice
            seq = self._engine.scheduler.new_sequence(
                id=f"{first.id}/{choice.index}",
                tokens=choice.prompt,
                prompt_length=len(choice.prompt),
                params=choice.params,
                weights_id=first.weights_id,
                salt=salt,
                sibling=first,
            )
            seq.group = first.group
            seq.num_scored = first.num_scored
            self._engine.scheduler.add(seq)
            self._begin(seq, other)


def run_requests(
    engine: Engine,
    requests: list[GenerationRequest],
    use_tqdm: bool,
) -> list[list[Answered]]:
    """Returns each request's choices. If it raises, as on Ctrl-C, none is left in the engine."""
    answers = []
    for request in requests:
        indices = range(len(request.choices))
        answers.append([Answered(Choice(request, index), Delta()) for index in indices])
    with tqdm(total=sum(map(len, answers)), unit="answer", disable=not use_tqdm) as progress:
        run = _Run(engine, on_finished=progress.update)
        try:
            for request, choices in zip(requests, answers, strict=True):
                run.add(request, choices)
            run.run_to_the_end()
        except BaseException:
            engine.reset()  # an interrupt may have come anywhere in the scheduler
            raise
    return answers
