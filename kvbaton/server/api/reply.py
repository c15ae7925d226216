"""Writes a generation to its client, whole or streamed. However that ends, the generation ends with it."""

import asyncio
from typing import Any, Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kvbaton.server.api.choice import Delta
from kvbaton.server.api.errors import ApiError
from kvbaton.server.api.generation import Generation

_UNREAD_TIMEOUT_S = 60.0  # for which a client may leave its socket full
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Formatter(Protocol):
    """A dialect's way to write one generation."""

    def choice(self, index: int, total: Delta) -> Any:
        """One choice of a whole reply."""

    def whole(self, choices: list[Any]) -> bytes: ...

    def events(self, index: int, delta: Delta) -> bytes:
        """Server-sent events for one delta. Once the generation is finished, they end the stream."""

    def error_events(self, error: ApiError) -> bytes: ...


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
        try:
            async for index, delta in self._generation.deltas():
                totals[index].extend(delta)
        except ApiError as error:
            await error.response()(scope, receive, send)
            return "error"
        choices = []
        for index, total in enumerate(totals):
            choices.append(self._formatter.choice(index, total))
            await asyncio.sleep(0)  # other streams get a turn
        await Response(self._formatter.whole(choices), media_type="application/json")(scope, receive, send)
        return "ok"

    async def _write_stream(self, scope: Scope, receive: Receive, send: Send) -> str:
        async def write(body: bytes, last: bool) -> None:
            async with asyncio.timeout(_UNREAD_TIMEOUT_S):
                await send({"type": "http.response.body", "body": body, "more_body": not last})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            async for index, delta in self._generation.deltas():
                await write(self._formatter.events(index, delta), last=self._generation.finished)
                if self._generation.finished:
                    break  # without another await, at which the end of the response would look like a disconnect
        except ApiError as error:
            await write(self._formatter.error_events(error), last=True)
            return "error"
        return "ok"
