"""`--health-port`: `GET /health` for the processes that have no other HTTP, so that an orchestrator can probe them."""

import asyncio
import socket
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress

_READ_TIMEOUT_S = 5.0
_MAX_CONNECTIONS = 64  # so that callers cannot take the file descriptors that the process needs


async def serve_health(listener: socket.socket, is_ready: Callable[[], bool]) -> None:
    """Answers from the process's own event loop, so an answer also shows that the loop is not stuck."""
    latest: deque[asyncio.StreamWriter] = deque()

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        latest.append(writer)
        if len(latest) > _MAX_CONNECTIONS:
            latest.popleft().close()
        with closing(writer), suppress(OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):
            await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), _READ_TIMEOUT_S)
            status = b"200 OK" if is_ready() else b"503 Service Unavailable"
            writer.write(b"HTTP/1.1 %s\r\nContent-Length: 0\r\nConnection: close\r\n\r\n" % status)

    await asyncio.start_server(answer, sock=listener)
