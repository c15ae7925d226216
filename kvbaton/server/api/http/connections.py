"""The router's HTTP connections: how many it keeps, how long one may be idle, and what happens when one is lost."""

import asyncio
import logging
import math
import resource
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from kvbaton.server.api.http.errors import ApiError

log = logging.getLogger(__name__)

HEADERS_TIMEOUT_S = 20.0
_CLIENTS_SHARE = 0.75  # of the file descriptors; the rest are for the workers' connections, pipes and files
_MIN_IDLE_S = 1.0  # a connection that is newer than this is probably about to send its request
_WARNING_INTERVAL_S = 60.0
_MAX_READ_AHEAD = 16  # pipelined requests


class ConnectionLimit:
    """Keeps clients from taking every file descriptor. An idle connection gives way to a new one."""

    def __init__(self, on_refusal: Callable[[], None]) -> None:
        max_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self.max_connections = int(_CLIENTS_SHARE * max_files)
        self._on_refusal = on_refusal
        self._open: set[asyncio.Transport] = set()
        self._idle_since: dict[asyncio.Transport, float] = {}  # the longest idle comes first
        self._warned_at = -math.inf

    def admit(self, transport: asyncio.Transport) -> None:
        """Counts a new connection, or answers it with a 503 and closes it."""
        if len(self._open) >= self.max_connections and not self._close_the_longest_idle():
            return self._refuse(transport)
        self._open.add(transport)
        self.mark_idle(transport)

    def mark_idle(self, transport: asyncio.Transport) -> None:
        if transport in self._open:
            self._idle_since[transport] = time.monotonic()

    def mark_busy(self, transport: asyncio.Transport) -> None:
        self._idle_since.pop(transport, None)

    def forget(self, transport: asyncio.Transport) -> None:
        self._open.discard(transport)
        self._idle_since.pop(transport, None)

    def _close_the_longest_idle(self) -> bool:
        for transport, since in self._idle_since.items():
            if time.monotonic() - since < _MIN_IDLE_S:
                break
            if not transport.get_write_buffer_size():  # or its client is still reading the last reply
                self.forget(transport)
                transport.close()
                return True
        return False

    def _refuse(self, transport: asyncio.Transport) -> None:
        """It does not wait for the request, since that would hold a descriptor."""
        reason = f"the server can keep at most {self.max_connections} connections; raise its `ulimit -Hn`"
        response = ApiError(503, reason, code="too_many_connections").response(scope={})
        headers = b"".join(b"%s: %s\r\n" % header for header in response.raw_headers)
        transport.write(b"HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\n%s\r\n%s" % (headers, response.body))
        transport.close()
        self._on_refusal()
        if time.monotonic() - self._warned_at > _WARNING_INTERVAL_S:
            self._warned_at = time.monotonic()
            log.warning("refusing connections: %s", reason)


class Connection(HttpToolsProtocol):
    """uvicorn's HTTP/1.1, with what it leaves to a proxy: a limit on connections, and a timeout for headers.

    uvicorn also tells only the newest of several pipelined requests that their connection is lost. This tells them all.
    """

    def __init__(self, limit: ConnectionLimit, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._limit = limit
        self._unanswered: deque[RequestResponseCycle] = deque()
        self._close_timer: asyncio.TimerHandle | None = None  # it runs only while there is no request to answer

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._close_after(self.timeout_keep_alive)
        self._limit.admit(transport)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        if not self._unanswered:
            self._close_after(HEADERS_TIMEOUT_S)

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._cancel_close_timer()
        self._limit.mark_busy(self.transport)
        self._unanswered.append(self.cycle)
        if 1 < len(self._unanswered) <= _MAX_READ_AHEAD:
            self.flow.resume_reading()  # uvicorn has paused it, and would not see the client leave

    def on_response_complete(self) -> None:
        self._unanswered.popleft()
        super().on_response_complete()
        if not self._unanswered:
            self._limit.mark_idle(self.transport)
            self._close_after(self.timeout_keep_alive)  # uvicorn's own timer stops for good at the next byte

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._cancel_close_timer()
        self._limit.forget(self.transport)
        for cycle in self._unanswered:
            cycle.disconnected = True
            cycle.message_event.set()

    def _close_after(self, seconds: float) -> None:
        self._cancel_close_timer()
        self._close_timer = self.loop.call_later(seconds, self.transport.close)

    def _cancel_close_timer(self) -> None:
        if self._close_timer:
            self._close_timer.cancel()
            self._close_timer = None
