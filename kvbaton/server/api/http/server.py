"""Runs uvicorn's server with our connections and our way to stop."""

import asyncio
import math
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import uvicorn
from starlette.types import ASGIApp

from kvbaton.server.api.http.connections import Connection, ConnectionLimit
from kvbaton.server.api.http.drain import Drain

_FLUSH_TIMEOUT_S = 2  # past the drain's deadline, for the bytes that clients have not read yet


class HttpServer(uvicorn.Server):
    """SIGTERM or Ctrl-C begins the drain. Ctrl-C during a drain stops the server at once."""

    def __init__(
        self,
        app: ASGIApp,
        drain: Drain,
        limit: ConnectionLimit,
        keep_alive_s: float,
    ) -> None:
        config = uvicorn.Config(
            app,
            http=partial(Connection, limit),  # type: ignore[arg-type]
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_keep_alive=keep_alive_s,  # type: ignore[arg-type]
        )
        super().__init__(config)
        self._drain = drain
        self.was_interrupted = False

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Replaces uvicorn's signal handlers, which would close the port at once."""
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._drain.begin)
        loop.add_signal_handler(signal.SIGINT, self._on_ctrl_c)
        yield

    def _on_ctrl_c(self) -> None:
        if self._drain.has_begun:
            os._exit(128 + signal.SIGINT)
        self.was_interrupted = True
        self._drain.begin()

    async def on_tick(self, counter: int) -> bool:
        """Returns whether to close the port now. uvicorn asks ten times a second."""
        if self._drain.deadline is not None and self._drain.is_over:
            time_left = max(0, self._drain.deadline - asyncio.get_running_loop().time())
            self.config.timeout_graceful_shutdown = math.ceil(time_left) + _FLUSH_TIMEOUT_S
            return True
        return await super().on_tick(counter)
