"""Runs prepared requests to their end on an engine, doing what the router and a worker would."""

import asyncio
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tqdm.auto import tqdm

from kvbaton.engine.offline import Engine
from kvbaton.engine.sequence import Sequence
from kvbaton.engine.step import StepResult
from kvbaton.server.api.choice import Choice, Delta
from kvbaton.server.api.grammar_checker import GrammarChecker
from kvbaton.server.api.request import GenerationRequest
from kvbaton.server.protocol.messages import Output


class Answered(NamedTuple):
    choice: Choice
    total: Delta


def check_grammars(requests: list[GenerationRequest]) -> None:
    """In a process of their own, since a bad one could end the caller's."""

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


def run_requests(engine: Engine, requests: list[GenerationRequest], use_tqdm: bool) -> list[list[Answered]]:
    """For each request, its choices. If it raises, as on Ctrl-C, none of them is left in the engine."""
    answers = [[Answered(Choice(each, index), Delta()) for index in range(len(each.choices))] for each in requests]
    running: dict[Sequence, Answered] = {}

    def take(seq: Sequence, result: StepResult) -> None:
        if result.error:
            raise RuntimeError(result.error)
        choice, total = running[seq]
        counts, experts = seq.take_counts(), result.routed_experts
        output = Output(seq.id, 0, result.tokens, result.logprobs, counts, seq.finish_reason, routed_experts=experts)
        for delta in choice.take(output):
            total.extend(delta)
        if choice.finish_reason:
            engine.scheduler.remove(seq)
            del running[seq]
            progress.update()

    with tqdm(total=sum(map(len, answers)), unit="answer", disable=not use_tqdm) as progress:
        try:
            for request, choices in zip(requests, answers, strict=True):
                group = uuid.uuid4().hex
                for answered in choices:
                    seq = engine.add(answered.choice.prompt, answered.choice.params, request.cache_salt, group)
                    running[seq] = answered
                    take(seq, StepResult())  # it may ask for nothing that needs computing
            while running:
                for seq, result in engine.step().advanced:
                    take(seq, result)
        except BaseException:
            engine.reset()  # an interrupt may have come anywhere in the scheduler
            raise
    return answers
