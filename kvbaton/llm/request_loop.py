"""Runs prepared requests on an engine, doing what the router and a worker would."""

import uuid
from dataclasses import dataclass, field
from typing import NamedTuple

from kvbaton.engine.offline import Engine
from kvbaton.engine.scheduler.sequence import Sequence
from kvbaton.engine.scheduler.step import StepResult
from kvbaton.llm.outputs import Answer, RequestOutput, failed_reply, to_reply
from kvbaton.server.api.generation.choice import Choice, Delta
from kvbaton.server.api.generation.request import GenerationRequest
from kvbaton.server.protocol.generations import WeightGeneration
from kvbaton.server.protocol.messages import Output


@dataclass(eq=False)
class Job:
    """Follows one prompt of a call, until it has a reply."""

    index: int  # among the call's prompts
    text: str | None  # the prompt, if it was given as text
    request: GenerationRequest | None = None  # None if it was refused
    refusal: str = ""
    reply: RequestOutput | None = None
    is_cancelled: bool = False  # any thread may set this, and the next step drops the job
    answers: list[Answer] = field(default_factory=list)  # one for each choice, while it runs

    @property
    def priority(self) -> int:
        return self.request.choices[0].params.priority if self.request else 0

    @property
    def num_unfinished(self) -> int:
        """Counts the choices that still need a place in the batch."""
        if self.reply or not self.request:
            return 0
        num_finished = sum(1 for answer in self.answers if answer.choice.finish_reason)
        return len(self.request.choices) - num_finished


class _Running(NamedTuple):
    job: Job
    answer: Answer


class RequestLoop:
    """Shares one engine among all the calls in progress. A step advances the jobs of every call.

    The first choice of a job computes the prompt's logprobs, and the other choices wait for those.
    """

    def __init__(self, engine: Engine, weights: WeightGeneration) -> None:
        self.weights = weights  # which the replies name
        self._engine = engine
        self._jobs: list[Job] = []  # in order of arrival
        self._started: set[Job] = set()
        self._running: dict[Sequence, _Running] = {}
        self._awaited: set[Sequence] = set()  # the first choices that others still wait for

    def add(self, job: Job) -> None:
        if job.request:
            self._jobs.append(job)
        else:
            job.reply = failed_reply(job.index, job.text, job.refusal, self.weights)

    def step(self) -> None:
        """Runs one step. If that raises, as on Ctrl-C, the unfinished jobs start again in the next."""
        try:
            self._update_jobs()
            if self._running:
                for seq, result in self._engine.step().advanced:
                    self._take(seq, result)
        except BaseException:
            self._restart()  # an interrupt may have come anywhere in the scheduler
            raise

    def vacate(self) -> None:
        """Leaves the engine without sequences. The unfinished jobs start again in the next step."""
        if self._running:
            self._restart()

    def _restart(self) -> None:
        self._engine.reset()
        self._started.clear()
        self._running.clear()
        self._awaited.clear()

    def _update_jobs(self) -> None:
        unfinished = []
        for job in self._jobs:
            if job.reply or job.is_cancelled:
                self._stop(job)
                continue
            unfinished.append(job)
            if job not in self._started:
                self._start(job)
        self._jobs = unfinished

    def _start(self, job: Job) -> None:
        request = job.request
        assert request is not None
        self._started.add(job)
        job.answers = [Answer(Choice(request, index), Delta()) for index in range(len(request.choices))]
        first = job.answers[0]
        seq = self._engine.add(first.choice.prompt, first.choice.params, request.cache_salt, uuid.uuid4().hex)
        self._awaited.add(seq)
        self._begin(seq, _Running(job, first))

    def _stop(self, job: Job) -> None:
        self._started.discard(job)
        job.answers = []
        for seq in [seq for seq, running in self._running.items() if running.job is job]:
            self._remove(seq)

    def _begin(self, seq: Sequence, running: _Running) -> None:
        self._running[seq] = running
        self._take(seq, StepResult())  # it may ask for nothing that needs computing

    def _remove(self, seq: Sequence) -> None:
        self._engine.scheduler.remove(seq)
        self._awaited.discard(seq)
        del self._running[seq]

    def _take(self, seq: Sequence, result: StepResult) -> None:
        if seq not in self._running:
            return  # another choice of its job has failed in this step
        job, answer = self._running[seq]
        if result.error:
            job.reply = failed_reply(job.index, job.text, f"prompt {job.index}: {result.error.message}", self.weights)
            self._stop(job)
            return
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
        answer.take(output)
        if seq in self._awaited:
            self._share_scores(seq, job, result)
        if not answer.choice.finish_reason:
            return
        self._remove(seq)
        if job.request and not job.reply and not job.num_unfinished:
            job.reply = to_reply(job.index, job.text, job.request, job.answers, self.weights)

    def _share_scores(self, first: Sequence, job: Job, result: StepResult) -> None:
        assert job.request is not None
        others = job.answers[1:]
        for other in others:
            other.take(Output(first.id, serial=0, prompt_logprobs=result.prompt_logprobs))
        if first.needs_prompt_logprobs:
            return
        self._awaited.remove(first)
        for other in others:
            choice = other.choice
            seq = self._engine.scheduler.new_sequence(
                id=f"{first.id}/{choice.index}",
                tokens=choice.prompt,
                prompt_length=len(choice.prompt),
                params=choice.params,
                weights_id=first.weights_id,
                salt=job.request.cache_salt,
                sibling=first,
            )
            seq.group = first.group
            seq.num_scored = first.num_scored
            self._engine.scheduler.add(seq)
            self._begin(seq, _Running(job, other))
