"""Stops the router gently: refuses new requests, and gives the others `--drain-timeout` to finish."""

import asyncio
import logging
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvbaton.server.api.http.errors import shutting_down_error

log = logging.getLogger(__name__)

_SERVED_TO_THE_END = re.compile(r"/(metrics|page/.*)?")  # a liveness probe asks for the page


class Drain:
    """Knows the requests in progress, and gives them all one deadline when the drain begins."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._timeouts: set[asyncio.Timeout] = set()  # one for each request in progress
        self.deadline: float | None = None  # on the event loop's clock

    @property
    def has_begun(self) -> bool:
        return self.deadline is not None

    @property
    def is_over(self) -> bool:
        return self.has_begun and not self._timeouts

    def begin(self) -> None:
        """Begins the drain, unless it has begun already."""
        if self.has_begun:
            return
        log.info("shutting down; requests in progress: %d", len(self._timeouts))
        self.deadline = asyncio.get_running_loop().time() + self._timeout_s
        for timeout in self._timeouts:
            timeout.reschedule(self.deadline)

    @asynccontextmanager
    async def request(self) -> AsyncIterator[None]:
        """Tracks one request. Its block is cancelled at the deadline, and ends without an error."""
        timeout = asyncio.timeout_at(self.deadline)
        try:
            async with timeout:
                self._timeouts.add(timeout)
                yield
        except TimeoutError:
            if not timeout.expired():
                raise
        finally:
            self._timeouts.discard(timeout)


class DrainMiddleware:
    """Answers with a 503 during a drain.

    The port stays open, so that a client can tell a server that is stopping from one that is down.
    """

    def __init__(self, app: ASGIApp, drain: Drain) -> None:
        self._app = app
        self._drain = drain

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_answered = False

        async def send_and_note(message: Message) -> None:
            nonlocal has_answered
            has_answered = True
            await send(message)

        if not self._drain.has_begun or _SERVED_TO_THE_END.fullmatch(scope["path"]):
            async with self._drain.request():
                await self._app(scope, receive, send_and_note)
        if self._drain.has_begun and not has_answered:
            refusal = shutting_down_error().response(scope)
            # A new connection lets the client's retry reach another router.
            refusal.headers["Connection"] = "close"
            async with self._drain.request():  # a refusal waits for the rest of its request's body
                await refusal(scope, receive, send)
