"""Ends a worker that is stuck. Its event loop would otherwise go on reporting health for ever."""

import faulthandler
import logging
import os
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from kvbaton.server.protocol.timeouts import POLL_INTERVAL_S

log = logging.getLogger(__name__)


class _Watched(NamedTuple):
    name: str
    began: float
    timeout_s: float


class Watchdog:
    """Only the event loop may use this.

    Either way of ending the worker writes every thread's stack to the log.
    """

    def __init__(self, timeout_s: float, clock: Callable[[], float]) -> None:
        self._timeout_s = timeout_s
        self._clock = clock
        self._tasks: dict[Future[Any], _Watched] = {}

    def watch(self, name: str, task: "Future[Any]", at_least_s: float = 0.0) -> None:
        self._tasks[task] = _Watched(name, self._clock(), max(self._timeout_s, at_least_s))

    def tick(self) -> None:
        now = self._clock()
        for task, watched in list(self._tasks.items()):
            waited_s = now - watched.began
            if task.done():
                del self._tasks[task]
            elif waited_s > watched.timeout_s:
                message = "%s has been stuck for %.0f s (--watchdog-timeout), so this worker exits"
                log.error(message, watched.name, waited_s)
                faulthandler.dump_traceback()
                os._exit(1)
        # This timer needs no GIL, so it also ends a worker whose loop is the thing that is stuck.
        faulthandler.dump_traceback_later(self._timeout_s + 4 * POLL_INTERVAL_S, exit=True)
