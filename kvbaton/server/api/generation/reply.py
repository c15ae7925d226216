"""Writes a generation to its client, whole or streamed, and ends the generation whatever happens."""

import asyncio
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kvbaton.server.api.generation.choice import Delta
from kvbaton.server.api.generation.generation import Generation
from kvbaton.server.api.generation.logprobs import check_kept_logprobs
from kvbaton.server.api.http.body_writer import CHUNK_BYTES, BodyWriter, take_chunk
from kvbaton.server.api.http.errors import ApiError, shutting_down_error

KEEP_ALIVE_S = 10.0  # proxies and agents give up on a silent stream, and a long prompt takes minutes
_SHUTDOWN_NOTICE_TIMEOUT_S = 1.0  # for telling a client that the server is shutting down
_WHOLE_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]


class Formatter(Protocol):
    """Writes one generation in a dialect. It runs on the event loop, so each piece must be quick."""

    def whole(self, totals: list[Delta]) -> Iterator[bytes]:
        """Yields a reply that is not streamed, given the sum of each choice's deltas."""

    def events(self, index: int, delta: Delta) -> Iterable[bytes]:
        """Gives the events for a delta of that choice. They end the stream if the generation is finished."""

    def keep_alive(self) -> bytes:
        """Returns what this dialect's clients take as a sign of life, and as no part of the answer."""

    def error_events(self, error: ApiError) -> bytes:
        """Returns the events that end a stream that has failed."""


class Reply(Response):
    """Writes in one task, and watches for silence and a lost client in another, so a token costs no timer."""

    def __init__(self, generation: Generation, formatter: Formatter) -> None:
        super().__init__()
        self._generation = generation
        self._formatter = formatter
        self._has_failed = False
        self._is_cut_short = False
        self._has_ended = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._generation.begin()
        body = BodyWriter(send)
        writing = asyncio.create_task(self._write(body, scope, receive, send))
        # The request's body has been read, so a disconnect is all that can still be received.
        disconnect = asyncio.ensure_future(receive())
        outcome = "disconnected"
        try:
            while not (writing.done() or disconnect.done() or body.client_stopped_reading):
                await asyncio.wait(
                    [writing, disconnect],
                    timeout=KEEP_ALIVE_S - body.silent_s % KEEP_ALIVE_S,
                    return_when=asyncio.FIRST_COMPLETED,
                )
                self._generation.wake()  # so that a silent stream writes a keep-alive
            if writing.done():
                outcome = "error"  # unless `_write` has ended the generation already
                writing.result()  # raises a fault of ours, for the server to log
        except asyncio.CancelledError:
            # The server is shutting down, and --drain-timeout has passed.
            outcome = "error"
            self._is_cut_short = True
            self._generation.wake()
            await asyncio.wait([writing], timeout=_SHUTDOWN_NOTICE_TIMEOUT_S)
            raise
        finally:
            writing.cancel()
            disconnect.cancel()
            self._end(outcome)

    def _end(self, outcome: str) -> None:
        if not self._has_ended:
            self._has_ended = True
            self._generation.end(outcome)

    async def _write(self, body: BodyWriter, scope: Scope, receive: Receive, send: Send) -> None:
        if self._generation.request.stream:
            await self._write_stream(body, send)
        else:
            await self._write_whole(body, scope, receive, send)
        # The client has all of the reply, and in the loop's next turn it may read the metrics.
        self._end("error" if self._has_failed or self._is_cut_short else "ok")

    async def _write_whole(
        self,
        body: BodyWriter,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        try:
            totals = await self._gather()
        except ApiError as error:
            self._has_failed = True
            response = error.response(scope)
            await response(scope, receive, send)
            return
        pieces = self._formatter.whole(totals)
        first_chunk = take_chunk(pieces)
        headers = _WHOLE_HEADERS
        if len(first_chunk) < CHUNK_BYTES:  # then it is the whole reply
            headers = [(b"content-length", b"%d" % len(first_chunk)), *headers]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await body.write(chain([first_chunk], pieces))
        await body.end()

    async def _gather(self) -> list[Delta]:
        """Runs the generation to its end, and returns the sum of each choice's deltas."""
        generation = self._generation
        totals = [Delta() for _ in generation.request.choices]
        num_logprobs = 0
        await generation.submit()
        while not generation.finished:
            await generation.wait()
            for index, delta in self._take_deltas():
                # A request without `max_tokens` could not be checked beforehand.
                num_logprobs += delta.logprobs.num_logprobs
                check_kept_logprobs(num_logprobs)
                totals[index].extend(delta)
        return totals

    async def _write_stream(self, body: BodyWriter, send: Send) -> None:
        generation = self._generation
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await generation.submit()
        while not (generation.finished or self._has_failed):
            await generation.wait()
            await body.write(self._events(body))
        await body.end()

    def _events(self, body: BodyWriter) -> Iterator[bytes]:
        """Yields the events of all the deltas that have come, so a stream catches up in one write."""
        if body.silent_s >= KEEP_ALIVE_S:
            yield self._formatter.keep_alive()
        try:
            for index, delta in self._take_deltas():
                yield from self._formatter.events(index, delta)
        except ApiError as error:
            self._has_failed = True
            yield self._formatter.error_events(error)

    def _take_deltas(self) -> Iterator[tuple[int, Delta]]:
        if self._is_cut_short:
            raise shutting_down_error()
        return self._generation.take_deltas()
