"""Writes a generation to its client, whole or streamed. However that ends, the generation ends with it."""

import asyncio
import time
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kvbaton.server.api.generation.choice import Delta
from kvbaton.server.api.generation.generation import Generation
from kvbaton.server.api.generation.logprobs import check_kept_logprobs
from kvbaton.server.api.http.errors import ApiError, shutting_down_error

_UNREAD_TIMEOUT_S = 60.0  # for which a client may leave its socket full
KEEP_ALIVE_S = 10.0  # proxies and agents give up on a silent stream, and a long prompt takes minutes
_LAST_WORDS_TIMEOUT_S = 1.0  # for telling a client that the server is shutting down
_CHUNK_BYTES = 64 << 10
_WHOLE_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Formatter(Protocol):
    """A dialect's way to write one generation. It gives pieces, each of which takes little time to make."""

    def whole(self, totals: list[Delta]) -> Iterator[bytes]:
        """A whole reply, from each choice's total."""

    def events(self, index: int, delta: Delta) -> Iterable[bytes]:
        """Server-sent events for one delta. Once the generation is finished, they end the stream."""

    def keep_alive(self) -> bytes:
        """What this dialect's clients take as a sign of life, and as no part of the answer."""

    def error_events(self, error: ApiError) -> bytes: ...


def _take_chunk(pieces: Iterator[bytes]) -> bytes:
    """Only the last is shorter than `_CHUNK_BYTES`."""
    chunk = bytearray()
    for piece in pieces:
        chunk += piece
        if len(chunk) >= _CHUNK_BYTES:
            break
    return bytes(chunk)


class _Body:
    """Makes a chunk only when the client has room for it, and gives other requests a turn after each."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._last_active = time.monotonic()
        self._is_sending = False

    @property
    def silent_s(self) -> float:
        return time.monotonic() - self._last_active

    @property
    def is_unread(self) -> bool:
        return self._is_sending and self.silent_s >= _UNREAD_TIMEOUT_S

    async def write(self, pieces: Iterator[bytes]) -> None:
        while chunk := _take_chunk(pieces):  # a token that the parser holds back makes no event
            self._last_active, self._is_sending = time.monotonic(), True
            await self._send({"type": "http.response.body", "body": chunk, "more_body": True})
            self._is_sending = False
            if len(chunk) < _CHUNK_BYTES:
                return
            await asyncio.sleep(0)

    async def end(self) -> None:
        """Nothing may be awaited after it, since the end of the response looks like a disconnect."""
        self._is_sending = True
        await self._send({"type": "http.response.body"})


class Reply(Response):
    """One task writes. Another watches for silence and for a lost client, so that a token costs no timer."""

    def __init__(self, generation: Generation, formatter: Formatter) -> None:
        super().__init__()
        self._generation = generation
        self._formatter = formatter
        self._has_failed = False
        self._is_cut_short = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._generation.begin()
        body = _Body(send)
        is_stream = self._generation.request.stream
        writing = asyncio.create_task(
            self._write_stream(body, send) if is_stream else self._write_whole(body, scope, receive, send)
        )
        disconnect = asyncio.ensure_future(receive())  # the body has been read, so nothing else can come
        outcome = "disconnected"
        try:
            while not (writing.done() or disconnect.done() or body.is_unread):
                until_keep_alive = KEEP_ALIVE_S - body.silent_s % KEEP_ALIVE_S
                await asyncio.wait([writing, disconnect], timeout=until_keep_alive, return_when=asyncio.FIRST_COMPLETED)
                self._generation.wake()
            if writing.done():
                outcome = "error" if writing.exception() or self._has_failed else "ok"
                writing.result()  # raises a fault of ours, for the server to log
        except asyncio.CancelledError:  # the server is shutting down, and --drain-timeout has passed
            outcome = "error"
            self._is_cut_short = True
            self._generation.wake()
            await asyncio.wait([writing], timeout=_LAST_WORDS_TIMEOUT_S)
            raise
        finally:
            writing.cancel()
            disconnect.cancel()
            self._generation.end(outcome)

    async def _write_whole(self, body: _Body, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            totals = await self._gather()
        except ApiError as error:
            self._has_failed = True
            return await error.response(scope)(scope, receive, send)
        pieces = self._formatter.whole(totals)
        first = _take_chunk(pieces)
        length = [(b"content-length", b"%d" % len(first))] if len(first) < _CHUNK_BYTES else []
        await send({"type": "http.response.start", "status": 200, "headers": length + _WHOLE_HEADERS})
        await body.write(chain([first], pieces))
        await body.end()

    async def _gather(self) -> list[Delta]:
        """Each choice's total."""
        generation = self._generation
        totals = [Delta() for _ in generation.request.choices]
        num_logprobs = 0
        await generation.submit()
        while not generation.finished:
            await generation.wait()
            for index, delta in self._take_deltas():
                num_logprobs += delta.logprobs.num_logprobs
                check_kept_logprobs(num_logprobs)  # without `max_tokens`, nobody could tell beforehand
                totals[index].extend(delta)
        return totals

    async def _write_stream(self, body: _Body, send: Send) -> None:
        generation = self._generation
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await generation.submit()
        while not (generation.finished or self._has_failed):
            await generation.wait()
            await body.write(self._events(body))
        await body.end()

    def _events(self, body: _Body) -> Iterator[bytes]:
        """For all that has come. A stream that has fallen behind catches up in one write."""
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
