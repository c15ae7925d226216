"""Takes bodies in: so many bytes at a time, and parsed off the event loop."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request

from kvbaton.server.api.http.body import Body, parse_body
from kvbaton.server.api.http.errors import ApiError

MAX_BODY_BYTES = 8 << 20
MAX_PENDING_BYTES = 256 << 20
_ORDINARY_RESERVE_BYTES = 64 << 20  # on top of that, for bodies that are not large
_LARGE_BODY_BYTES = 64 << 10
_UPLOAD_TIMEOUT_S = 60.0
# The largest body of each lane, and the lane's threads. Tokenising takes about 100 times a text's size in memory.
_LANES = {_LARGE_BODY_BYTES: 4, 256 << 10: 1, 1 << 20: 1, MAX_BODY_BYTES: 1}

B = TypeVar("B", bound=Body)
T = TypeVar("T")


class Intake:
    """Large bodies cannot crowd out smaller ones.

    A body waits for a thread only behind those of its own lane, which are of about its size. Large bodies also leave
    some of the room for pending bytes free.
    """

    def __init__(self) -> None:
        self._lanes = {size: ThreadPoolExecutor(num_threads, "intake") for size, num_threads in _LANES.items()}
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
        lane = next(lane for size, lane in self._lanes.items() if len(content) <= size)
        return await asyncio.wrap_future(lane.submit(lambda: prepare(parse_body(kind, bytes(content)))))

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
