"""The scheduler and the runner with no server: under `LLM`, for making training data, and as the tests' reference."""

import itertools
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from torch import Tensor

from kvbaton.engine.checkpoint.checkpoint import Checkpoint
from kvbaton.engine.checkpoint.loader import weights_digest
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.fingerprint import weights_id
from kvbaton.engine.options import EngineOptions
from kvbaton.engine.preflight import check_before_download
from kvbaton.engine.runner.runner import ModelRunner
from kvbaton.engine.runner.weight_sets import return_freed_memory
from kvbaton.engine.sampling.grammar import ConvertVocabulary
from kvbaton.engine.scheduler.scheduler import Scheduler, StepOutcome
from kvbaton.engine.scheduler.sequence import Counts, LogprobEntry, Sequence, SequenceParams
from kvbaton.refusals import InputError

log = logging.getLogger(__name__)

Requests = Iterable[tuple[list[int], SequenceParams]]


@dataclass
class Answer:
    index: int
    counts: Counts
    tokens: list[int] = field(default_factory=list)
    logprobs: list[LogprobEntry] = field(default_factory=list)  # the prompt's first, if they were asked for
    drafts: list[list[int]] = field(default_factory=list)  # one run per step
    hidden: list[Tensor] = field(default_factory=list)  # one piece per step, if they were asked for
    finish_reason: str | None = None
    error: str | None = None  # why, if the finish reason is "error"


class Engine:
    def __init__(self, options: EngineOptions, convert_vocabulary: ConvertVocabulary = dict) -> None:
        check_before_download([options])
        config = EngineConfig(options)
        self.eos_token_ids = config.checkpoints["target"].eos_token_ids
        self.runner = ModelRunner(config, convert_vocabulary=convert_vocabulary)
        self.scheduler = Scheduler(self.runner.scheduler_config)
        self._ids = map(str, itertools.count())

    def warm_up(self) -> None:
        """Does now all that a first request would wait for. No sequence may have been added."""
        self.runner.warm_up()

    def generate(self, requests: Requests, keep_going: bool = False) -> list[Answer]:
        return sorted(self.stream(requests, keep_going=keep_going), key=lambda answer: answer.index)

    def stream(
        self,
        requests: Requests,
        hidden: bool = False,
        keep_going: bool = False,
        on_tokens: Callable[[int], None] | None = None,
    ) -> Iterator[Answer]:
        """Answers, as they finish. No page holds hidden states, so requests for those share no pages.

        A request that fails raises InputError, or with `keep_going` ends its own answer with that error.
        `on_tokens` is told how many tokens each step has added to an answer.
        """
        answers = {}
        for index, (prompt, params) in enumerate(requests):
            if len(prompt) + params.max_tokens > self.runner.context_length:
                raise InputError(f"request {index} does not fit in {self.runner.context_length} tokens")
            seq = self.add(prompt, params, private=hidden)
            answers[seq] = Answer(index, seq.counts)
        while answers:
            for seq, result in self.step().advanced:
                if result.error and not keep_going:
                    raise InputError(result.error.message)
                answer = answers[seq]
                answer.tokens += result.tokens
                answer.logprobs += result.prompt_logprobs + result.logprobs
                if on_tokens:
                    on_tokens(len(result.tokens))
                if result.tokens:
                    answer.drafts.append(result.drafts)
                if hidden:
                    answer.hidden.append(result.hidden.clone())
                if result.error and not answer.tokens:
                    answer.logprobs.clear()  # how much of the prompt was scored first depends on the chunks
                answer.error = result.error.message if result.error else None
                answer.finish_reason = "error" if result.error else seq.finish_reason
                if answer.finish_reason:
                    self.scheduler.remove(seq)
                    yield answers.pop(seq)
        while self.scheduler.in_flight:  # a step that was planned ahead still holds their pages
            self.step()

    def add(
        self, prompt: list[int], params: SequenceParams, salt: str = "", group: str = "", private: bool = False
    ) -> Sequence:
        """The caller steps until it has finished, and then removes it from the scheduler."""
        key = weights_id(self.runner.newest.fingerprint)
        seq = self.scheduler.new_sequence(next(self._ids), list(prompt), len(prompt), params, key, salt, private)
        seq.group = group
        self.scheduler.add(seq)
        return seq

    def reset(self) -> None:
        """Forget every sequence and every cached page."""
        self.runner.finish_steps()
        self.scheduler = Scheduler(self.runner.scheduler_config)

    def update_weights(self, checkpoint: Checkpoint, in_place: bool) -> bool:
        """Returns whether the new weights differ from the old. No sequence may be running.

        Weights that are refused change nothing. In place, a later failure leaves the engine without weights.
        """
        runner = self.runner
        while self.scheduler.in_flight:
            self.step()
        for notice in checkpoint.file_notices:
            log.warning("update: %s", notice)
        old_keys = list(runner.weights)
        if old_keys and (in_place or not runner.has_room_for(checkpoint, num_kept=1)):
            runner.load(checkpoint, only_read=True)
            runner.drop_weights(*old_keys)
        loaded = runner.load(checkpoint)
        if runner.weights:
            runner.drop_weights(*old_keys)
        runner.add_weights(loaded.model, weights_digest(loaded.read_digests))
        return_freed_memory()
        return list(runner.weights) != old_keys

    def step(self) -> StepOutcome:
        for admission in self.scheduler.admit():
            self.scheduler.start(admission.seq)  # there is nowhere to copy pages from
        plan = self.scheduler.schedule()
        began = time.perf_counter()
        results = self.runner.step(plan.sequences) if self.scheduler.in_flight else []
        return self.scheduler.update(results, time.perf_counter() - began)
