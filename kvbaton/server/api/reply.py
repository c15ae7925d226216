"""Runs a request's jobs and writes its reply, whole or streamed. However that ends, the jobs end with it."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from functools import partial

from msgspec.json import encode
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kvbaton.server.api.choice import Choice, Delta
from kvbaton.server.api.errors import ApiError
from kvbaton.server.api.openai import formatter as shapes
from kvbaton.server.api.openai.prepare import Order
from kvbaton.server.protocol import messages as wire
from kvbaton.server.router.dispatcher import Job
from kvbaton.server.router.process import Router

log = logging.getLogger(__name__)

_UNREAD_LIMIT = 60.0  # seconds that a client may leave its socket full
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


def _failure(error: str) -> ApiError:
    if error.startswith("the grammar"):
        return ApiError(400, error, "response_format")
    return ApiError(500 if error == wire.KILLER else 503, error)


class Reply(Response):
    def __init__(self, router: Router, order: Order, request_id: str, arrived: float) -> None:
        super().__init__()
        self._router, self._order, self._id, self._arrived = router, order, request_id, arrived
        self._shape = shapes.Shape(order)
        self._choices = [Choice(order, index) for index in range(len(order.choices))]
        self._jobs: list[Job] = []
        self._outputs: asyncio.Queue[tuple[Choice, wire.Output]] = asyncio.Queue()
        self._spoke: dict[Choice, float] = {}
        self._first_token = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        router, outcome = self._router, "disconnected"
        if not router.has_room(len(self._choices)):
            raise ApiError(429, "the queue is full (see --max-queued-requests)", code="queue_full")
        router.generations += len(self._choices)
        writing = asyncio.create_task(
            self._stream(send) if self._order.request.stream else self._whole(scope, receive, send)
        )
        listening = asyncio.ensure_future(receive())  # the body has been read, so what comes next is a disconnect
        try:
            await asyncio.wait([writing, listening], return_when=asyncio.FIRST_COMPLETED)
            if writing.done() and not isinstance(writing.exception(), TimeoutError):
                outcome = "error"
                outcome = writing.result()
        finally:
            writing.cancel()
            listening.cancel()
            router.generations -= len(self._choices)
            for job in self._jobs:
                router.dispatcher.abort(job)
            self._record(outcome)

    def _deliver(self, choice: Choice, output: wire.Output) -> None:
        if output.tokens:
            now, metrics = time.monotonic(), self._router.metrics
            histogram = metrics.between_tokens if choice in self._spoke else metrics.first_token
            histogram.observe(now - self._spoke.get(choice, self._arrived))
            self._spoke[choice], self._first_token = now, self._first_token or now
        self._outputs.put_nowait((choice, output))

    async def _deltas(self) -> AsyncIterator[tuple[Choice, Delta, bool]]:
        """Each with whether it is the last of all."""
        dispatcher, unfinished = self._router.dispatcher, len(self._choices)
        for choice in self._choices:
            job = Job(
                list(choice.prompt), choice.params, self._order.request.cache_salt, partial(self._deliver, choice)
            )
            self._jobs.append(job)
            dispatcher.submit(job)
            await asyncio.sleep(0)
        while unfinished:
            choice, output = await self._outputs.get()
            if choice.finish_reason:
                continue
            if output.error:
                raise _failure(output.error)
            for delta in choice.take(output):
                if delta.finish_reason:
                    unfinished -= 1
                    dispatcher.abort(self._jobs[choice.index])  # a worker does not see stop strings
                yield choice, delta, not unfinished
            if not self._outputs.empty():  # a backlog must not keep the loop from other streams
                await asyncio.sleep(0)

    def _usage(self) -> shapes.Json:
        return shapes.usage(self._choices, self._order.request.n)

    def _stats(self) -> shapes.Json:
        return shapes.stats(self._choices, self._order.seed, sum(job.migrations for job in self._jobs))

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> str:
        sums = [Delta() for _ in self._choices]
        try:
            async for choice, delta, _ in self._deltas():
                sums[choice.index].extend(delta)
        except ApiError as error:
            await error.response()(scope, receive, send)
            return "error"
        choices = []
        for index, delta in enumerate(sums):
            choices.append(self._shape.choice(index, delta))
            await asyncio.sleep(0)
        body = self._shape.envelope(choices) | {"usage": self._usage(), "stats": self._stats()}
        await Response(encode(body), media_type="application/json")(scope, receive, send)
        return "ok"

    async def _stream(self, send: Send) -> str:
        async def write(events: list[shapes.Json], last: bool) -> None:
            body = b"".join(b"data: %s\n\n" % encode(event) for event in events) + b"data: [DONE]\n\n" * last
            async with asyncio.timeout(_UNREAD_LIMIT):
                await send({"type": "http.response.body", "body": body, "more_body": not last})

        options = self._order.request.stream_options
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            async for choice, delta, last in self._deltas():
                events = [self._shape.envelope([self._shape.choice(choice.index, delta)])]
                if options.include_usage or options.continuous_usage_stats:
                    events[0]["usage"] = self._usage() if options.continuous_usage_stats else None
                if not last:
                    await write(events, False)
        except ApiError as error:
            await write([error.body()], True)
            return "error"
        if options.include_usage:
            events.append(self._shape.envelope([]) | {"usage": self._usage()})
        events[-1]["stats"] = self._stats()
        await write(events, True)
        return "ok"

    def _record(self, outcome: str) -> None:
        seconds, usage, stats = time.monotonic() - self._arrived, self._usage(), self._stats()
        self._router.metrics.requests[outcome].inc()
        if outcome == "ok":
            self._router.metrics.whole.observe(seconds)
        log.info(
            "request %s %s: %d prompt (%d cached) + %d new tokens, %d/%d drafts; ms: queue %.0f, prefill %.0f, "
            "transfer %.0f, first token %.0f, total %.0f%s",
            *(self._id, outcome, usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]),
            *(usage["completion_tokens"], stats["accepted_tokens"], stats["drafted_tokens"]),
            *(stats["queue_ms"], stats["prefill_ms"], stats["transfer_ms"]),
            *(1000 * max(0.0, self._first_token - self._arrived), 1000 * seconds),
            "".join(
                f"; {name} {stats[name]}" for name in ("recomputed_tokens", "retractions", "migrations") if stats[name]
            ),
        )
