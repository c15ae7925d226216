"""Drives the scheduler and the runner with no server: for `LLM`, and for the converter."""

import itertools
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from torch import Tensor

from kvbaton.engine.checkpoint.checkpoint import Checkpoint
from kvbaton.engine.checkpoint.digests import weights_digest
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.models.family import ModelConfig
from kvbaton.engine.options import EngineOptions
from kvbaton.engine.preflight import check_before_download
from kvbaton.engine.runner.runner import ModelRunner
from kvbaton.engine.runner.warm_up import warm_up, warm_up_update
from kvbaton.engine.runner.weight_sets import return_freed_memory
from kvbaton.engine.sampling.grammar import ConvertVocabulary
from kvbaton.engine.scheduler.scheduler import Scheduler, StepOutcome
from kvbaton.engine.scheduler.sequence import Counts, LogprobEntry, Sequence, SequenceParams
from kvbaton.engine.scheduler.step import StepResult
from kvbaton.refusals import InputError

log = logging.getLogger(__name__)

Requests = Iterable[tuple[list[int], SequenceParams]]  # each is a prompt with its parameters


@dataclass
class Answer:
    index: int  # of its request
    counts: Counts
    tokens: list[int] = field(default_factory=list)
    logprobs: list[LogprobEntry] = field(default_factory=list)  # the prompt's, then the answer's
    drafts: list[list[int]] = field(default_factory=list)  # one run for each step
    hidden: list[Tensor] = field(default_factory=list)  # one piece for each step, if asked for
    finish_reason: str | None = None

    def extend(self, result: StepResult) -> None:
        self.tokens += result.tokens
        self.logprobs += result.prompt_logprobs + result.logprobs
        if result.tokens:
            self.drafts.append(result.drafts)


class Engine:
    def __init__(
        self,
        options: EngineOptions,
        convert_vocabulary: ConvertVocabulary | None = None,
    ) -> None:
        check_before_download([options])
        config = EngineConfig(options)
        self.eos_token_ids = config.checkpoints["target"].eos_token_ids
        self.runner = ModelRunner(config, convert_vocabulary)
        self.scheduler = Scheduler(self.runner.scheduler_config)
        self._ids = map(str, itertools.count())

    def warm_up(self) -> None:
        """Does now all that a first request would wait for. No sequence may have been added."""
        warm_up(self.runner)

    def generate(self, requests: Requests) -> list[Answer]:
        return sorted(self.stream(requests), key=lambda answer: answer.index)

    def stream(
        self,
        requests: Requests,
        hidden: bool = False,
        on_tokens: Callable[[int], None] | None = None,
    ) -> Iterator[Answer]:
        """Yields the answers as they finish. If a request fails, it drops all and raises InputError.

        With `hidden`, answers have their hidden states. No page holds those, so such requests share
        no pages. `on_tokens` is told how many tokens each step has added to an answer.
        """
        answers = {}
        for index, (prompt, params) in enumerate(requests):
            if len(prompt) + params.max_tokens > self.runner.context_length:
                raise InputError(f"request {index} does not fit in {self.runner.context_length} tokens")
            seq = self.add(prompt, params, private=hidden)
            answers[seq] = Answer(index, seq.counts)
        while answers:
            for seq, result in self.step().advanced:
                if result.error:
                    self.reset()
                    raise InputError(result.error.message)
                answer = answers[seq]
                answer.extend(result)
                if hidden:
                    answer.hidden.append(result.hidden.clone())
                if on_tokens:
                    on_tokens(len(result.tokens))
                answer.finish_reason = seq.finish_reason
                if answer.finish_reason:
                    self.scheduler.remove(seq)
                    yield answers.pop(seq)
        self._finish_steps()

    def add(
        self,
        prompt: list[int],
        params: SequenceParams,
        salt: str = "",
        group: str = "",
        private: bool = False,
    ) -> Sequence:
        """Adds a sequence. The caller steps until it has finished, and removes it from the scheduler."""
        seq = self.scheduler.new_sequence(
            id=next(self._ids),
            tokens=list(prompt),
            prompt_length=len(prompt),
            params=params,
            weights_id=self.runner.weights.newest_id,
            salt=salt,
            private=private,
        )
        seq.group = group
        self.scheduler.add(seq)
        return seq

    def step(self) -> StepOutcome:
        for admission in self.scheduler.admit():
            self.scheduler.start(admission.seq)  # there is nowhere to copy pages from
        plan = self.scheduler.schedule().plan
        began = time.perf_counter()
        results = self.runner.step(plan).results if self.scheduler.in_flight else []
        outcome = self.scheduler.update(results, time.perf_counter() - began)
        for page, num_tokens in outcome.untrimmed:
            self.runner.pool.trim(page, num_tokens)
            self.scheduler.ends.on_trimmed(page)
        return outcome

    def reset(self) -> None:
        """Forgets every sequence and every cached page."""
        self.runner.reset()
        self.scheduler = Scheduler(self.runner.scheduler_config)

    def update_weights(self, checkpoint: Checkpoint[ModelConfig], in_place: bool) -> bool:
        """Returns whether the new weights differ from the old. No sequence may be running.

        Weights that are refused change nothing. In place, a later failure leaves the engine without
        weights.
        """
        self._finish_steps()
        for notice in checkpoint.file_notices:
            log.warning("update: %s", notice)
        weights = self.runner.weights
        old_ids = list(weights)
        if old_ids and (in_place or not weights.has_room_for(checkpoint, num_kept=1)):
            weights.digest(checkpoint)  # so that bad weights are refused while the old ones are there
            weights.drop(*old_ids)
        loaded = weights.load(checkpoint)
        if weights:
            weights.drop(*old_ids)
        if added := weights.add(loaded.model, weights_digest(loaded.read_digests)):
            warm_up_update(self.runner, added)
        return_freed_memory()
        return list(weights) != old_ids

    def _finish_steps(self) -> None:
        """Ends any step that was planned ahead, which still holds pages and uses the weights."""
        while self.scheduler.in_flight:
            self.step()
