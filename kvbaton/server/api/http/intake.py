"""Receives request bodies within a budget of memory, and parses them off the event loop."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request

from kvbaton.server.api.http.body import Body, parse_body
from kvbaton.server.api.http.errors import ApiError

MAX_BODY_BYTES = 8 << 20
MAX_PENDING_BYTES = 256 << 20  # of all the bodies that are being received or parsed
_SMALL_BODY_BYTES = 64 << 10
_SMALL_BODY_RESERVE_BYTES = 64 << 20  # small bodies may pass MAX_PENDING_BYTES by this much
_UPLOAD_TIMEOUT_S = 60.0
# The threads for the bodies up to each size. Large bodies get few, because tokenising takes about
# 100 times a text's size in memory.
_THREADS_BY_SIZE = {_SMALL_BODY_BYTES: 4, 256 << 10: 1, 1 << 20: 1, MAX_BODY_BYTES: 1}

B = TypeVar("B", bound=Body)
T = TypeVar("T")


class Intake:
    """Keeps large bodies from crowding out smaller ones.

    Each range of sizes has its own threads, so a body waits only behind others of about its size.
    Large bodies also cannot use all of the budget for pending bytes.
    """

    def __init__(self) -> None:
        self._executors = {size: ThreadPoolExecutor(threads, "intake") for size, threads in _THREADS_BY_SIZE.items()}
        self._pending_bytes = 0

    @asynccontextmanager
    async def body_of(self, request: Request) -> AsyncIterator[bytearray]:
        """Reads a body, whose bytes count as pending from their arrival to the end of the block.

        Bytes that `Content-Length` only announces do not count.
        """
        content = bytearray()
        try:
            await self._read(request, content)
            yield content
        finally:
            self._pending_bytes -= len(content)
            content.clear()  # or an error's traceback would keep it until the next garbage collection

    async def parse(self, content: bytearray, kind: type[B], prepare: Callable[[B], T]) -> T:
        """Parses the body on a thread, and passes it to `prepare` on the same thread."""

        def parse_and_prepare() -> T:
            return prepare(parse_body(kind, bytes(content)))

        size_range = min(max_bytes for max_bytes in self._executors if len(content) <= max_bytes)
        return await asyncio.wrap_future(self._executors[size_range].submit(parse_and_prepare))

    async def _read(self, request: Request, content: bytearray) -> None:
        announced = int(request.headers.get("content-length", 0))
        self._check_room(body_bytes=announced, new_bytes=announced)
        try:
            async with asyncio.timeout(_UPLOAD_TIMEOUT_S):
                async for piece in request.stream():
                    self._check_room(body_bytes=len(content) + len(piece), new_bytes=len(piece))
                    content += piece
                    self._pending_bytes += len(piece)
        except (TimeoutError, ClientDisconnect):
            message = f"the body did not arrive whole within {_UPLOAD_TIMEOUT_S:g} s"
            raise ApiError(408, message) from None

    def _check_room(self, body_bytes: int, new_bytes: int) -> None:
        if body_bytes > MAX_BODY_BYTES:
            raise ApiError(413, f"the body may have at most {MAX_BODY_BYTES} bytes")
        limit = MAX_PENDING_BYTES
        if body_bytes <= _SMALL_BODY_BYTES:
            limit += _SMALL_BODY_RESERVE_BYTES
        if new_bytes and self._pending_bytes + new_bytes > limit:
            message = f"at most {limit} bytes of bodies may be waiting at once"
            raise ApiError(429, message, code="queue_full")
