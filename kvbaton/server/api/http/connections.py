"""Limits how many HTTP connections the router keeps and how long they idle, and notices lost ones."""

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
# Clients get this share of the file descriptors. The rest are for workers, pipes and files.
_CLIENTS_SHARE = 0.75
_MIN_IDLE_S = 1.0  # a connection that is newer than this is probably about to send its request
_WARNING_INTERVAL_S = 60.0
_MAX_PIPELINED_REQUESTS = 16  # that are read ahead on one connection
_REFUSAL_START = b"HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\n"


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
            self._refuse(transport)
            return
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
            is_still_sending = transport.get_write_buffer_size() > 0  # the last reply
            if not is_still_sending:
                self.forget(transport)
                transport.close()
                return True
        return False

    def _refuse(self, transport: asyncio.Transport) -> None:
        """Answers without waiting for the request, since waiting would use up a descriptor."""
        reason = f"the server can keep at most {self.max_connections} connections; raise its `ulimit -Hn`"
        response = ApiError(503, reason, code="too_many_connections").response(scope={})
        headers = b"".join(b"%s: %s\r\n" % header for header in response.raw_headers)
        transport.write(_REFUSAL_START + headers + b"\r\n" + response.body)
        transport.close()
        self._on_refusal()
        if time.monotonic() - self._warned_at > _WARNING_INTERVAL_S:
            self._warned_at = time.monotonic()
            log.warning("refusing connections: %s", reason)


class Connection(HttpToolsProtocol):
    """Adds what uvicorn's HTTP/1.1 leaves to a proxy: a limit on connections, and a timeout for headers.

    Of several pipelined requests, uvicorn tells only the newest that the connection is lost. This
    class tells them all.
    """

    def __init__(self, limit: ConnectionLimit, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._limit = limit
        self._unanswered: deque[RequestResponseCycle] = deque()
        # The timer runs only while there is no request to answer.
        self._close_timer: asyncio.TimerHandle | None = None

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
        is_pipelined = len(self._unanswered) > 1
        if is_pipelined and len(self._unanswered) <= _MAX_PIPELINED_REQUESTS:
            # uvicorn has stopped reading, and so would not see the client leave.
            self.flow.resume_reading()

    def on_response_complete(self) -> None:
        self._unanswered.popleft()
        super().on_response_complete()
        if not self._unanswered:
            self._limit.mark_idle(self.transport)
            # uvicorn's own timer would stop for good at the next byte.
            self._close_after(self.timeout_keep_alive)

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
