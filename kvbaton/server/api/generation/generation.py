"""Follows a request in progress: submits its sequences, yields their deltas, and keeps its figures."""

import asyncio
import logging
import time
import uuid
from collections import Counter, defaultdict, deque
from collections.abc import Awaitable, Iterator, Mapping
from dataclasses import dataclass, fields
from functools import cached_property, partial

from kvbaton.engine.errors import ErrorKind, SequenceError
from kvbaton.engine.scheduler.sequence import Counts
from kvbaton.server.api.generation.cache_misses import MISS_CAUSES, count_misses
from kvbaton.server.api.generation.choice import Choice, Delta
from kvbaton.server.api.generation.logprobs import MAX_UNREAD_LOGPROBS
from kvbaton.server.api.generation.priority import displaced_error, queue_full_error
from kvbaton.server.api.generation.request import GenerationRequest
from kvbaton.server.api.generation.span_attributes import reply_attributes, request_attributes
from kvbaton.server.api.generation.timeline import Phases, Timeline
from kvbaton.server.api.generation.usage import Usage, count_usage
from kvbaton.server.api.http.errors import ApiError
from kvbaton.server.api.http.json_object import Json
from kvbaton.server.api.http.worker_pair import requested_pair
from kvbaton.server.protocol.generations import WeightGeneration
from kvbaton.server.protocol.messages import Output
from kvbaton.server.router.process import Router
from kvbaton.server.router.queue import QueuedRequest
from kvbaton.server.router.sequence import RoutedSequence, WeightsPin
from kvbaton.server.tracing import end_span

log = logging.getLogger(__name__)

_OUTPUTS_PER_TURN = 64  # a backlog must not keep the loop from other streams
# With more unread outputs than this, a request is suspended until its client catches up.
_MAX_UNREAD_OUTPUTS = 1024
_MAX_UNREAD_OUTPUTS_PER_CHOICE = 4  # in addition
_COUNTS_IN_STATS = [field.name for field in fields(Counts) if field.name not in ("cached_tokens", "computed_spans")]
# A request's line in the log has these fields of its `stats`, unless they are zero.
_LOGGED_STATS = (
    *("fetched_tokens", "host_tier_tokens", "store_tokens"),
    *MISS_CAUSES,
    *("recomputed_tokens", "retractions", "migrations"),
)


@dataclass
class WorkerShare:
    """Counts what one decode worker did for a request."""

    completion_tokens: int = 0
    transferred_tokens: int = 0


def _api_error(error: SequenceError, grammar_field: str) -> ApiError:
    match error.kind:
        case ErrorKind.GRAMMAR:
            return ApiError(400, error.message, grammar_field)
        case ErrorKind.NAN_LOGITS | ErrorKind.WORKER_DEATHS:
            return ApiError(500, error.message)
        case ErrorKind.NO_WORKER:
            return ApiError(503, error.message)


def _max_unread_outputs(request: GenerationRequest) -> int:
    num_outputs = _MAX_UNREAD_OUTPUTS + _MAX_UNREAD_OUTPUTS_PER_CHOICE * len(request.choices)
    logprobs_per_token = 1 + (request.choices[0].params.logprobs or 0)
    return min(num_outputs, MAX_UNREAD_LOGPROBS // logprobs_per_token)


class Generation:
    """Runs one request on the router.

    `begin` takes the request's place in the router's queue, and `submit` starts its sequences. The
    caller then alternates `wait` and `take_deltas` until `finished`. `end` must follow `begin`,
    whatever happens in between.
    """

    def __init__(
        self,
        router: Router,
        request: GenerationRequest,
        pin: WeightsPin,
        *,
        request_id: str,
        headers: Mapping[str, str],
        arrived: float,
        id_prefix: str,
    ) -> None:
        self.id = id_prefix + uuid.uuid4().hex  # of the reply
        self.request = request
        self._router = router
        self._pin = pin
        self._request_id = request_id
        self._timeline = Timeline(arrived)
        self._pair = requested_pair(headers, router.dispatcher)
        self._span = None
        self._trace_context = ""
        if router.tracer:
            age_s = time.monotonic() - arrived
            self._span = router.tracer.start("llm_request", headers, age_s, is_server=True)
            if self._span:
                self._trace_context = router.tracer.context_of(self._span)
        self._choices = [Choice(request, index) for index in range(len(request.choices))]
        self._num_unfinished = len(self._choices)
        self._sequences: list[RoutedSequence] = []
        # Each unread output waits with its choice and its decode worker's id. There is one for every
        # step of every sequence, and a plain tuple is the cheapest to make.
        self._outputs: deque[tuple[Choice, Output, str | None]] = deque()
        self._shares: defaultdict[str | None, WorkerShare] = defaultdict(WorkerShare)
        self._max_unread = _max_unread_outputs(request)
        self._place = QueuedRequest(request.priority, len(self._choices), self._on_displaced)
        self._is_displaced = False
        self._suspended: list[RoutedSequence] = []
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None
        self._last_token_at: dict[Choice, float] = {}
        self._last_token_choice = 0

    @property
    def finished(self) -> bool:
        return self._num_unfinished == 0

    @property
    def weights(self) -> WeightGeneration:
        """Is the generation of weights that answers. That may change until the first delta."""
        assert self._pin.generation is not None
        return self._pin.generation

    def begin(self) -> None:
        if not self._router.queue.enter(self._place, self._router.max_running):
            raise queue_full_error()

    async def submit(self) -> None:
        """Submits each prompt's choices together, and gives other requests a turn between prompts."""
        if self._is_displaced:
            return
        self._timeline.submitted = time.monotonic()
        per_prompt = self.request.choices_per_prompt
        for choice in self._choices:
            starts_a_prompt = choice.index % per_prompt == 0
            sibling = None if starts_a_prompt else self._sequences[-1]
            self._sequences.append(self._new_sequence(choice, sibling))
        # All start suspended, so that an abort also finds those that are still to be submitted.
        dispatcher = self._router.dispatcher
        dispatcher.suspend(*self._sequences)
        for start in range(0, len(self._sequences), per_prompt):
            dispatcher.resume(*self._sequences[start : start + per_prompt])
            await asyncio.sleep(0)

    def wait(self) -> Awaitable[None]:
        """Waits for outputs or for `wake`. Other requests get a turn even if outputs are waiting."""
        if self._outputs or self._is_displaced:
            return asyncio.sleep(0)
        if self._suspended:
            suspended = self._suspended
            self._suspended = []
            self._router.dispatcher.resume(*suspended)
        self._waiter = self._loop.create_future()
        if self._outputs:  # a sequence may end on being resumed
            self.wake()
        return self._waiter

    def wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def take_deltas(self) -> Iterator[tuple[int, Delta]]:
        """Yields the deltas that have come, each after its choice's index.

        `finished` is already true when the last delta is yielded.
        """
        if self._is_displaced:
            raise displaced_error()
        for _ in range(min(len(self._outputs), _OUTPUTS_PER_TURN)):
            choice, output, worker_id = self._outputs.popleft()
            if choice.finish_reason:
                continue
            if output.error:
                raise _api_error(output.error, self.request.grammar_field)
            share = self._shares[worker_id]
            share.transferred_tokens += output.counts.transferred_tokens
            for delta in choice.take(output):
                share.completion_tokens += len(delta.tokens)
                if delta.finish_reason:
                    self._num_unfinished -= 1
                    # A worker does not see stop strings, so the sequence may still be running.
                    self._router.dispatcher.abort(self._sequences[choice.index])
                yield choice.index, delta

    def end(self, outcome: str) -> None:
        """Aborts what still runs, and reports the request to the metrics, the log and the trace."""
        self._router.queue.leave(self._place)
        self._router.dispatcher.abort(*self._sequences)
        if self._is_displaced:
            outcome = "rejected"
        if outcome == "ok" and any(seq.abort_reason for seq in self._sequences):
            outcome = "aborted"
        phases = self._timeline.phases(time.monotonic())
        self._update_metrics(outcome, phases)
        log.info("request %s (%s) %s: %s", self._request_id, self.id, outcome, self._summary(phases))
        if self._span:
            attributes = request_attributes(self.request, self._request_id)
            attributes |= reply_attributes(
                reply_id=self.id,
                outcome=outcome,
                choices=self._choices,
                usage=self.usage(),
                phases=phases,
                stats=self.stats(),
            )
            end_span(self._span, attributes, failed=outcome == "error")

    def prompt_id(self, index: int) -> str:
        """Returns the client's id for that choice's prompt, or else the reply's id."""
        ids = self.request.prompt_ids
        return ids[index // self.request.choices_per_prompt] if ids else self.id

    def choice(self, index: int) -> Choice:
        return self._choices[index]

    def abort_reason(self, index: int) -> str | None:
        return self._sequences[index].abort_reason

    def usage(self) -> Usage:
        return count_usage(self._choices, self.request.choices_per_prompt)

    def stats(self) -> Json:
        """Returns the reply's `stats`, once the request has finished or failed.

        Counts are sums over the choices. `decode_worker` is the worker that made the last token.
        """
        total = Counts()
        for choice in self._choices:
            total.add(choice.counts)
        counts = {name: round(getattr(total, name), 2) for name in _COUNTS_IN_STATS}
        prefill_ids = (seq.last_prefill_id for seq in self._sequences if seq.last_prefill_id)
        decode_id = None
        if self._sequences:
            decode_id = self._sequences[self._last_token_choice].last_decode_id
        shares = [{"id": id, **vars(share)} for id, share in self._shares.items() if id]
        return {
            "seed": self.request.seed,
            **counts,
            **{cause: self._misses[cause] for cause in MISS_CAUSES},
            "decode_ms": round(1000 * self._timeline.decode_s, 2),
            "migrations": sum(seq.num_migrations for seq in self._sequences),
            "prefill_worker": next(prefill_ids, None),
            "decode_worker": decode_id,
            "decode_workers": shares,
            "weight_version": self.weights.name,
            "ignored_fields": list(self.request.ignored_fields),
        }

    @cached_property
    def _misses(self) -> Counter[str]:
        return count_misses(self._sequences, self.request.tokenizer)

    def _new_sequence(self, choice: Choice, sibling: RoutedSequence | None) -> RoutedSequence:
        return RoutedSequence(
            choice.prompt,
            choice.params,
            self.request.cache_salt,
            deliver=partial(self._on_output, choice),
            group=self.id,
            pin=self._pin,
            sibling=sibling,
            ids=(self.id, self._request_id),
            rid=self.prompt_id(choice.index) if self.request.prompt_ids else "",
            trace_context=self._trace_context,
            pair=self._pair,
        )

    def _on_output(self, choice: Choice, output: Output) -> None:
        now = time.monotonic()
        seq = self._sequences[choice.index]
        self._timeline.on_output(output, now)
        if output.tokens or output.prompt_logprobs or output.finish_reason:
            self._place.has_results = True
        if self._span and output.serial == 0 and seq.worker:
            placement: Json = {"kvbaton.choice": choice.index, "kvbaton.worker": seq.worker.info.id}
            self._span.add_event("placed", placement)
        if output.tokens:
            metrics = self._router.metrics
            if choice in self._last_token_at:
                metrics.inter_token_latency.observe(now - self._last_token_at[choice])
            else:
                metrics.time_to_first_token.observe(now - self._timeline.arrived)
            self._last_token_at[choice] = now
            self._last_token_choice = choice.index
            if len(self._outputs) >= self._max_unread and not output.finish_reason:
                self._suspend_for_slow_reader(seq)
        self._outputs.append((choice, output, seq.last_decode_id))
        self.wake()

    def _on_displaced(self) -> None:
        self._is_displaced = True
        self._router.dispatcher.abort(*self._sequences)
        self._router.dispatcher.counters["num_displaced_total"] += 1
        self.wake()

    def _suspend_for_slow_reader(self, seq: RoutedSequence) -> None:
        self._suspended.append(seq)
        self._router.dispatcher.suspend(seq)
        self._router.dispatcher.counters["num_held_for_reader_total"] += 1

    def _update_metrics(self, outcome: str, phases: Phases) -> None:
        metrics = self._router.metrics
        metrics.requests[outcome].inc()
        for cause, num_tokens in self._misses.items():
            self._router.dispatcher.counters[f"{cause}_total"] += num_tokens
        if outcome == "ok":
            transfer_ms = sum(choice.counts.transfer_ms for choice in self._choices)
            metrics.request_latency.observe(sum(phases))
            metrics.queue_time.observe(phases.queue)
            metrics.prefill_time.observe(phases.prefill)
            metrics.decode_time.observe(phases.decode)
            metrics.transfer_time.observe(transfer_ms / 1000)
            for choice in self._choices[:: self.request.choices_per_prompt]:
                metrics.prompt_tokens.observe(len(choice.prompt))
            for choice in self._choices:
                metrics.generation_tokens.observe(choice.num_generated)

    def _summary(self, phases: Phases) -> str:
        """Returns the log's line about the request, which has none of the user's text."""
        usage = self.usage()
        stats = self.stats()
        times = [f"{name} {1000 * seconds:.0f}" for name, seconds in phases._asdict().items()]
        worker_ids: set[str] = set()
        for seq in self._sequences:
            worker_ids.update(filter(None, (seq.last_prefill_id, seq.last_decode_id)))
        parts = [
            f"{usage.prompt_tokens} prompt ({usage.cached_tokens} cached) "
            f"+ {usage.completion_tokens} new tokens, "
            f"{stats['accepted_tokens']}/{stats['drafted_tokens']} drafts",
            f"ms: {' + '.join(times)} = total {1000 * sum(phases):.0f} (transfer {stats['transfer_ms']:.0f})",
            f"on {', '.join(sorted(worker_ids, reverse=True)) or 'no worker'}",  # prefill first
        ]
        for name in _LOGGED_STATS:
            if stats[name]:
                parts.append(f"{name} {stats[name]}")
        parts += {f"aborted: {seq.abort_reason}" for seq in self._sequences if seq.abort_reason}
        return "; ".join(parts)
