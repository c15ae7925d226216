"""Takes bodies in: so many bytes at a time, and parsed off the event loop."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request

from kvbaton.server.api.body import Body, parse_body
from kvbaton.server.api.errors import ApiError

MAX_BODY_BYTES = 8 << 20
MAX_PENDING_BYTES = 256 << 20
_ORDINARY_RESERVE_BYTES = 64 << 20  # on top of that, for bodies that are not large
_LARGE_BODY_BYTES = 64 << 10
_UPLOAD_TIMEOUT_S = 60.0

B = TypeVar("B", bound=Body)
T = TypeVar("T")


class Intake:
    """Large bodies cannot crowd out ordinary ones: they take turns on one thread, and leave some of the room free."""

    def __init__(self) -> None:
        self._ordinary_slots = asyncio.Semaphore(4)
        self._large_slot = asyncio.Semaphore(1)
        self._pending_bytes = 0

    @asynccontextmanager
    async def body_of(self, request: Request) -> AsyncIterator[bytearray]:
        """Its bytes count as pending from their arrival to the end of the block. Announcing them takes no room."""
        content = bytearray()
        try:
            await self._read(request, content)
            yield content
        finally:
            self._pending_bytes -= len(content)
            content.clear()  # an error's traceback would keep them until the next garbage collection

    async def parse(self, content: bytearray, kind: type[B], prepare: Callable[[B], T]) -> T:
        """`prepare` runs on the same thread, straight after."""
        async with self._large_slot if len(content) > _LARGE_BODY_BYTES else self._ordinary_slots:
            return await asyncio.to_thread(lambda: prepare(parse_body(kind, bytes(content))))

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
            raise ApiError(408, f"the body did not arrive whole within {_UPLOAD_TIMEOUT_S:g} s") from None

    def _check_room(self, body_bytes: int, new_bytes: int) -> None:
        if body_bytes > MAX_BODY_BYTES:
            raise ApiError(413, f"the body may have at most {MAX_BODY_BYTES} bytes")
        limit = MAX_PENDING_BYTES if body_bytes > _LARGE_BODY_BYTES else MAX_PENDING_BYTES + _ORDINARY_RESERVE_BYTES
        if new_bytes and self._pending_bytes + new_bytes > limit:
            raise ApiError(429, f"at most {limit} bytes of bodies may be waiting at once", code="queue_full")
