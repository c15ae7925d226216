"""A request in progress: its sequences on the dispatcher, the deltas that they yield, and its figures."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from functools import partial
from typing import NamedTuple

from kvbaton.engine.sequence import Counts
from kvbaton.server.api.choice import Choice, Delta
from kvbaton.server.api.errors import ApiError
from kvbaton.server.api.request import GenerationRequest
from kvbaton.server.protocol.messages import WORKER_DEATHS_ERROR, Output
from kvbaton.server.router.dispatcher import RoutedSequence
from kvbaton.server.router.process import Router

log = logging.getLogger(__name__)


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


def _api_error(error: str) -> ApiError:
    if error.startswith("the grammar"):
        return ApiError(400, error, "response_format")
    return ApiError(500 if error == WORKER_DEATHS_ERROR else 503, error)


class Generation:
    """`begin` takes the request's place in the router's queue, and `end` must follow, whatever happens between."""

    def __init__(self, router: Router, request: GenerationRequest, request_id: str, arrived: float) -> None:
        self.request = request
        self._router = router
        self._request_id = request_id
        self._arrived = arrived
        self._choices = [Choice(request, index) for index in range(len(request.choices))]
        self._num_unfinished = len(self._choices)
        self._sequences: list[RoutedSequence] = []
        self._outputs: asyncio.Queue[tuple[Choice, Output]] = asyncio.Queue()
        self._last_token_at: dict[Choice, float] = {}
        self._first_token_at: float | None = None

    @property
    def finished(self) -> bool:
        return self._num_unfinished == 0

    def begin(self) -> None:
        if not self._router.has_room(len(self._choices)):
            raise ApiError(429, "the queue is full (see --max-queued-requests)", code="queue_full")
        self._router.num_sequences += len(self._choices)

    async def deltas(self) -> AsyncIterator[tuple[int, Delta]]:
        """With their choices' indices. `finished` is already true when the last one is yielded."""
        dispatcher = self._router.dispatcher
        for choice in self._choices:
            deliver = partial(self._on_output, choice)
            seq = RoutedSequence(list(choice.prompt), choice.params, self.request.cache_salt, deliver)
            self._sequences.append(seq)
            dispatcher.submit(seq)
            await asyncio.sleep(0)
        while not self.finished:
            choice, output = await self._outputs.get()
            if choice.finish_reason:
                continue
            if output.error:
                raise _api_error(output.error)
            for delta in choice.take(output):
                if delta.finish_reason:
                    self._num_unfinished -= 1
                    dispatcher.abort(self._sequences[choice.index])  # a worker does not see stop strings
                yield choice.index, delta
            if not self._outputs.empty():  # a backlog must not keep the loop from other streams
                await asyncio.sleep(0)

    def end(self, outcome: str) -> None:
        router = self._router
        router.num_sequences -= len(self._choices)
        for seq in self._sequences:
            router.dispatcher.abort(seq)
        seconds = time.monotonic() - self._arrived
        router.metrics.requests[outcome].inc()
        if outcome == "ok":
            router.metrics.request_latency.observe(seconds)
        log.info("request %s %s: %s", self._request_id, outcome, self._summary(seconds))

    def usage(self) -> Usage:
        """A prompt counts once, and as cached only so far as none of its choices had to compute it."""
        size = self.request.choices_per_prompt
        by_prompt = [self._choices[start : start + size] for start in range(0, len(self._choices), size)]
        return Usage(
            prompt_tokens=sum(len(choices[0].prompt) for choices in by_prompt),
            cached_tokens=sum(min(choice.num_cached for choice in choices) for choices in by_prompt),
            completion_tokens=sum(choice.num_generated for choice in self._choices),
        )

    def stats(self) -> dict[str, float]:
        total = Counts()
        for choice in self._choices:
            total.add(choice.counts)
        figures = {name: round(value, 2) for name, value in vars(total).items() if name != "cached_tokens"}
        migrations = sum(seq.num_migrations for seq in self._sequences)
        return {"seed": self.request.seed, **figures, "migrations": migrations}

    def _on_output(self, choice: Choice, output: Output) -> None:
        if output.tokens:
            now, metrics = time.monotonic(), self._router.metrics
            if choice in self._last_token_at:
                metrics.inter_token_latency.observe(now - self._last_token_at[choice])
            else:
                metrics.time_to_first_token.observe(now - self._arrived)
            self._last_token_at[choice] = now
            self._first_token_at = self._first_token_at or now
        self._outputs.put_nowait((choice, output))

    def _summary(self, seconds: float) -> str:
        usage, stats = self.usage(), self.stats()
        first_token_s = (self._first_token_at or self._arrived) - self._arrived
        parts = [
            f"{usage.prompt_tokens} prompt ({usage.cached_tokens} cached) + {usage.completion_tokens} new tokens, "
            f"{stats['accepted_tokens']}/{stats['drafted_tokens']} drafts",
            f"ms: queue {stats['queue_ms']:.0f}, prefill {stats['prefill_ms']:.0f}, "
            f"transfer {stats['transfer_ms']:.0f}, first token {1000 * first_token_s:.0f}, total {1000 * seconds:.0f}",
        ]
        parts += [f"{name} {stats[name]}" for name in ("recomputed_tokens", "retractions", "migrations") if stats[name]]
        return "; ".join(parts)
