"""The Python entry point. A call becomes the HTTP body that means the same, so it has HTTP's defaults and bits."""

import logging
import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from contextlib import closing
from dataclasses import fields, replace
from operator import attrgetter
from typing import Any, TypeVar

from tqdm.auto import tqdm

from kvbaton.cli.flags import OptionReader
from kvbaton.engine.checkpoint.source import WeightSource
from kvbaton.engine.checkpoint.updates import open_update
from kvbaton.engine.fingerprint import weights_id
from kvbaton.engine.offline import Engine
from kvbaton.llm.draft_copy import DraftCopy
from kvbaton.llm.inputs import Messages, Params, Priorities, Prompt, as_batch, chat_bodies, completion_bodies
from kvbaton.llm.jobs import JobMaker
from kvbaton.llm.outputs import RequestOutput, ScoreOutput, to_score
from kvbaton.llm.params import SamplingParams
from kvbaton.llm.request_loop import Job, RequestLoop
from kvbaton.refusals import InputError
from kvbaton.server.api.http.json_object import Json
from kvbaton.server.options import ServerOptions
from kvbaton.server.protocol.description import describe_model
from kvbaton.server.protocol.generations import WeightGeneration
from kvbaton.text.formats.jinja import read_template
from kvbaton.text.options import TextOptions
from kvbaton.text.tiktoken_vocabulary import with_tokenizer_json
from kvbaton.text.tokenizer import make_tokenizer
from kvbaton.tools.convert import default_model

log = logging.getLogger(__name__)

Result = TypeVar("Result", RequestOutput, ScoreOutput)

# The flags that mean something without a server.
_LLM_FLAGS = {field.name for field in fields(TextOptions)} | {"weight_version", "update_weights_in_place"}
_DRY_RUN_INPUTS = {"device_memory", "prompt_rate"}  # a config file may have these, and they change nothing
_BATCHES_AHEAD = 2  # so that a finished choice's place is taken at once


def _read_options(keywords: dict[str, Any]) -> ServerOptions:
    options = OptionReader("serve").read_keywords(keywords)
    for field in fields(options):
        if field.name not in _LLM_FLAGS | _DRY_RUN_INPUTS and getattr(options, field.name) != field.default:
            raise InputError(f"{field.name} is for `kvbaton serve`, and LLM runs in this process alone")
    sizes = options.parallel_sizes
    if sizes.num_ranks > 1:
        raise InputError(f"LLM has one rank; tp_slices={sizes.tp} gives the bits of {sizes.num_ranks}")
    if options.model_path is None:
        default_model.prepare()
        return replace(options, model_path=str(default_model.folder()))
    return options


def _pop_replies(jobs: list[Job]) -> Iterator[RequestOutput]:
    """Takes the finished jobs out of the list, each only as its reply is yielded."""
    for job in list(jobs):
        if job.reply:
            jobs.remove(job)
            yield job.reply


class LLM:
    """Runs a model in this process. `flags` are those of `kvbaton serve`, as keywords. Calls from threads take turns.

    `seed` decides the seeds of the requests that have none, so that a whole run can be repeated.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, *, seed: int | None = None, **flags: Any) -> None:
        seed = flags.pop("random_seed", seed)  # SGLang's name for it
        options = _read_options({"model_path": model} | flags)
        self._options = options
        self._engine = Engine(options, with_tokenizer_json)
        self._engine.warm_up()
        description = describe_model(self._engine.runner.config, served_name=None)
        tokenizer = make_tokenizer(description, options, read_template(options.chat_template))
        self._job_maker = JobMaker(tokenizer, self._engine.runner.context_length, seed)
        self._loop = RequestLoop(self._engine, self._newest_weights(options.weight_version or ""))
        self._num_updates = 0
        self._draft_copy = DraftCopy()
        self._draft_copy.keep(self._engine.runner.config.checkpoints["target"], path=None)
        self._lock = threading.RLock()
        # What had finished when `generate`, `chat` or `score` was last interrupted.
        self.partial_results: list[Any] = []

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        priority: Priorities = None,
        **more: Any,
    ) -> list[RequestOutput]:
        """Does what `/v1/completions` does. `more` has its other fields. Every prompt is checked before any is run."""
        bodies = completion_bodies(list(as_batch(prompts)), sampling_params, priority, more)
        return self._run_all(bodies, use_tqdm, to_result=lambda reply: reply)

    def chat(
        self,
        messages: Messages | Iterable[Messages],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        priority: Priorities = None,
        **more: Any,
    ) -> list[RequestOutput]:
        """Does what `/v1/chat/completions` does, for one conversation or several.

        `more` has that route's other fields, such as `tools`.
        """
        bodies = chat_bodies(list(as_batch(messages)), sampling_params, priority, more)
        return self._run_all(bodies, use_tqdm, to_result=lambda reply: reply)

    def iter_generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        priority: Priorities = None,
        **more: Any,
    ) -> Generator[RequestOutput, None, None]:
        """Yields `generate`'s replies as they finish, and reads the prompts only as the batch has room for them."""
        batch = as_batch(prompts)
        return self._run_lazily(completion_bodies(batch, sampling_params, priority, more), batch, use_tqdm)

    def iter_chat(
        self,
        messages: Messages | Iterable[Messages],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        priority: Priorities = None,
        **more: Any,
    ) -> Generator[RequestOutput, None, None]:
        """Yields `chat`'s replies as they finish, and reads the conversations only as the batch has room for them."""
        batch = as_batch(messages)
        return self._run_lazily(chat_bodies(batch, sampling_params, priority, more), batch, use_tqdm)

    def score(
        self,
        prompts: Prompt | Messages | Iterable[Prompt | Messages],
        continuations: Prompt | Iterable[Prompt],
        *,
        use_tqdm: bool = True,
        priority: Priorities = None,
        **chat_fields: Any,
    ) -> list[ScoreOutput]:
        """Returns the logprobs of each continuation after its prompt, or after a single prompt, computed once.

        A text is tokenised by itself, so a continuation should start with its space. A prompt may be a conversation,
        whose answer the continuation then begins. It is rendered with `chat_fields`, such as `tools`.
        """
        heads = [self._job_maker.prompt_ids(prompt, chat_fields) for prompt in as_batch(prompts)]
        tails = [self._job_maker.continuation_ids(continuation) for continuation in as_batch(continuations)]
        if len(heads) == 1:
            heads *= len(tails)
        if len(heads) != len(tails):
            raise InputError(f"there are {len(heads)} prompts for {len(tails)} continuations")
        if not all(heads):
            raise InputError("a prompt has no tokens, and nothing predicts a sequence's first")
        params = [SamplingParams(max_tokens=0, prompt_logprobs=0, logprob_start_len=len(head) - 1) for head in heads]
        sequences = [head + tail for head, tail in zip(heads, tails, strict=True)]
        bodies = completion_bodies(sequences, params, priority, more={})
        return self._run_all(bodies, use_tqdm, to_result=lambda reply: to_score(reply, tails[reply.index]))

    def update_weights(self, model_path: str | os.PathLike[str], weight_version: str | None = None) -> bool:
        """Does what `/update_weights_from_disk` does, and returns whether the weights differ from the last ones.

        A checkpoint that is missing, truncated or misshapen, or that has NaN or infinity, raises and changes nothing.
        """
        with self._lock:
            served = self._engine.runner.config.checkpoints["target"]
            checkpoint, source = open_update(served, WeightSource(os.fspath(model_path), self._draft_copy.path))
            self._loop.vacate()  # an iterator may be in the middle of its prompts
            changed = self._engine.update_weights(checkpoint, self._options.update_weights_in_place)
            self._num_updates += 1
            self._loop.weights = self._newest_weights(weight_version or f"update-{self._num_updates}")
            self._draft_copy.keep(checkpoint, source.draft_path)
        return changed

    def _newest_weights(self, version: str) -> WeightGeneration:
        return WeightGeneration(version, weights_id=weights_id(self._engine.runner.newest.fingerprint))

    def _run_all(
        self,
        bodies: Iterable[Json],
        use_tqdm: bool,
        to_result: Callable[[RequestOutput], Result],
    ) -> list[Result]:
        """Returns the results in the order of the bodies. If none has an answer, it raises the first error."""
        jobs = list(self._job_maker.jobs(bodies, raises_for_mistakes=True))
        if jobs and all(job.refusal for job in jobs):
            raise InputError(jobs[0].refusal)
        self.partial_results = []
        try:
            by_urgency = iter(sorted(jobs, key=attrgetter("priority")))
            with self._lock, closing(self._as_finished(by_urgency, len(jobs), use_tqdm)) as replies:
                results = [to_result(reply) for reply in replies]
        except BaseException as error:
            self.partial_results = [to_result(job.reply) for job in jobs if job.reply]
            error.add_note(f"The {len(self.partial_results)} finished results are in the LLM's `partial_results`.")
            raise
        results.sort(key=attrgetter("index"))
        if results and all(result.error for result in results):
            raise RuntimeError(results[0].error)
        return results

    def _run_lazily(
        self,
        bodies: Iterable[Json],
        batch: Iterable[Any],
        use_tqdm: bool,
    ) -> Generator[RequestOutput, None, None]:
        total = len(batch) if isinstance(batch, Sized) else None
        with closing(self._job_maker.jobs(bodies, raises_for_mistakes=False)) as jobs:
            yield from self._as_finished(jobs, total, use_tqdm)

    def _as_finished(
        self,
        jobs: Iterator[Job],
        total: int | None,
        use_tqdm: bool,
    ) -> Generator[RequestOutput, None, None]:
        """Holds the lock only during a step, so whoever takes a reply may make another call meanwhile."""
        active: list[Job] = []
        try:
            with tqdm(total=total, unit="prompt", disable=not use_tqdm) as progress:
                while self._top_up(active, jobs):
                    self._step()
                    for reply in _pop_replies(active):
                        if reply.error:
                            log.warning("%s", reply.error)
                        progress.update()
                        yield reply
        except (KeyboardInterrupt, Exception):
            yield from _pop_replies(active)  # these had finished before the interruption
            raise
        finally:
            for job in active:
                job.is_cancelled = True

    def _top_up(self, active: list[Job], jobs: Iterator[Job]) -> bool:
        """Takes further jobs, until there are enough to keep the batch full. Returns whether any is active."""
        room = _BATCHES_AHEAD * self._options.max_running_requests - sum(job.num_unfinished for job in active)
        while room > 0 and (job := next(jobs, None)):
            active.append(job)
            with self._lock:
                self._loop.add(job)
            room -= max(1, job.num_unfinished)
        return bool(active)

    def _step(self) -> None:
        with self._lock:
            if not self._engine.runner.weights:
                raise RuntimeError("an update failed in place, so there are no weights until another succeeds")
            self._loop.step()
