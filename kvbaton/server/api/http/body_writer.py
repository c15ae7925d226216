"""Sends a response's body in chunks, no faster than its client reads."""

import asyncio
import time
from collections.abc import Iterator

from starlette.types import Send

CHUNK_BYTES = 64 << 10
_UNREAD_TIMEOUT_S = 60.0  # a client may leave its socket full for this long


def take_chunk(pieces: Iterator[bytes]) -> bytes:
    """Joins the next pieces. The result is shorter than `CHUNK_BYTES` only if they have run out."""
    chunk = bytearray()
    for piece in pieces:
        chunk += piece
        if len(chunk) >= CHUNK_BYTES:
            break
    return bytes(chunk)


class BodyWriter:
    """Makes a chunk only when the client has room for it, and gives other requests a turn after each."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._last_active = time.monotonic()
        self._is_sending = False

    @property
    def silent_s(self) -> float:
        return time.monotonic() - self._last_active

    @property
    def client_stopped_reading(self) -> bool:
        return self._is_sending and self.silent_s >= _UNREAD_TIMEOUT_S

    async def write(self, pieces: Iterator[bytes]) -> None:
        # There may be no bytes at all, as for a token that the chat parser holds back.
        while chunk := take_chunk(pieces):
            self._last_active = time.monotonic()
            self._is_sending = True
            await self._send({"type": "http.response.body", "body": chunk, "more_body": True})
            self._is_sending = False
            if len(chunk) < CHUNK_BYTES:
                return
            await asyncio.sleep(0)

    async def end(self) -> None:
        """Ends the response. That looks like a disconnect, so the caller must await nothing more."""
        self._is_sending = True
        await self._send({"type": "http.response.body"})
