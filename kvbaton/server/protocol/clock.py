"""Provides the clock that timeouts are measured on."""

import time

from kvbaton.server.protocol.timeouts import POLL_INTERVAL_S


class AwakeClock:
    """Counts the seconds that this process has been running. Read it in every poll interval.

    A longer gap means that this process was frozen. Counting the gap would make every peer seem to
    have been silent.
    """

    def __init__(self) -> None:
        self._last_read = time.monotonic()
        self._total = 0.0

    def __call__(self) -> float:
        now = time.monotonic()
        self._total += min(now - self._last_read, 2 * POLL_INTERVAL_S)
        self._last_read = now
        return self._total
