"""Writes a generation to its client, whole or streamed. However that ends, the generation ends with it."""

import asyncio
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Protocol

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from kvbaton.server.api.choice import Delta
from kvbaton.server.api.errors import ApiError
from kvbaton.server.api.generation import Generation
from kvbaton.server.api.logprobs import check_kept_logprobs

_UNREAD_TIMEOUT_S = 60.0  # for which a client may leave its socket full
KEEP_ALIVE_S = 10.0  # proxies and agents give up on a silent stream, and a long prompt takes minutes
_CHUNK_BYTES = 64 << 10
_WHOLE_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Formatter(Protocol):
    """A dialect's way to write one generation. It gives pieces, each of which takes little time to make."""

    def whole(self, totals: list[Delta]) -> Iterator[bytes]:
        """A whole reply, from each choice's total."""

    def events(self, index: int, delta: Delta) -> Iterator[bytes]:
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


async def _write(send: Send, pieces: Iterable[bytes], last: bool) -> None:
    """A chunk is made only when the client has room for it, and other requests get a turn after each."""
    remaining = iter(pieces)
    while True:
        chunk = _take_chunk(remaining)
        has_more = len(chunk) >= _CHUNK_BYTES
        async with asyncio.timeout(_UNREAD_TIMEOUT_S):
            await send({"type": "http.response.body", "body": chunk, "more_body": has_more or not last})
        if not has_more:
            return
        await asyncio.sleep(0)


class _EventStream:
    """The body of a streamed reply, which the answer and the keep-alives take turns to write to."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._turn = asyncio.Lock()  # one event may take several chunks
        self._last_written = time.monotonic()

    async def write(self, pieces: Iterable[bytes], last: bool = False) -> None:
        async with self._turn:
            await _write(self._send_and_note, pieces, last)

    async def keep_alive(self, formatter: Formatter) -> None:
        """Runs until it is cancelled, or the client has stopped reading. The answer's next write finds that out too."""
        with suppress(TimeoutError):
            while True:
                await asyncio.sleep(self._last_written + KEEP_ALIVE_S - time.monotonic())
                async with self._turn:
                    if time.monotonic() >= self._last_written + KEEP_ALIVE_S:
                        await _write(self._send_and_note, [formatter.keep_alive()], last=False)

    async def _send_and_note(self, message: Message) -> None:
        await self._send(message)
        if message["body"]:  # a token that the parser holds back makes no event
            self._last_written = time.monotonic()


class Reply(Response):
    def __init__(self, generation: Generation, formatter: Formatter) -> None:
        super().__init__()
        self._generation = generation
        self._formatter = formatter

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._generation.begin()
        write = self._write_stream if self._generation.request.stream else self._write_whole
        writing = asyncio.create_task(write(scope, receive, send))
        disconnect = asyncio.ensure_future(receive())  # the body has been read, so nothing else can come
        outcome = "disconnected"
        try:
            await asyncio.wait([writing, disconnect], return_when=asyncio.FIRST_COMPLETED)
            if writing.done() and not isinstance(writing.exception(), TimeoutError):
                outcome = "error" if writing.exception() else writing.result()
                writing.result()  # raises a fault of ours, for the server to log
        finally:
            writing.cancel()
            disconnect.cancel()
            self._generation.end(outcome)

    async def _write_whole(self, scope: Scope, receive: Receive, send: Send) -> str:
        totals = [Delta() for _ in self._generation.request.choices]
        num_logprobs = 0
        try:
            async for index, delta in self._generation.deltas():
                num_logprobs += delta.logprobs.num_logprobs
                check_kept_logprobs(num_logprobs)  # without `max_tokens`, nobody could tell beforehand
                totals[index].extend(delta)
        except ApiError as error:
            await error.response(scope["path"])(scope, receive, send)
            return "error"
        pieces = self._formatter.whole(totals)
        first = _take_chunk(pieces)
        length = [(b"content-length", b"%d" % len(first))] if len(first) < _CHUNK_BYTES else []
        await send({"type": "http.response.start", "status": 200, "headers": length + _WHOLE_HEADERS})
        await _write(send, chain([first], pieces), last=True)
        return "ok"

    async def _write_stream(self, scope: Scope, receive: Receive, send: Send) -> str:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        stream = _EventStream(send)
        keeping_alive = asyncio.create_task(stream.keep_alive(self._formatter))
        try:
            async for index, delta in self._generation.deltas():
                await stream.write(self._formatter.events(index, delta), last=self._generation.finished)
                if self._generation.finished:
                    break  # without another await, at which the end of the response would look like a disconnect
        except ApiError as error:
            await stream.write([self._formatter.error_events(error)], last=True)
            return "error"
        finally:
            keeping_alive.cancel()
        return "ok"
