"""Notices the signals that ask `serve` to drain and stop."""

import signal
import time
from types import FrameType


class StopSignals:
    """Listens for SIGTERM and SIGHUP, of which any number may come at once.

    A handler interrupts the main thread anywhere, even inside another handler. So it must take no lock, and should run
    no Python code. This one is a dictionary's own `__setitem__`.
    """

    def __init__(self) -> None:
        self._received: dict[int, FrameType | None] = {}
        signal.signal(signal.SIGTERM, self._received.__setitem__)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            signal.signal(signal.SIGHUP, self._received.__setitem__)

    def wait(self, seconds: float) -> bool:
        """Sleeps that long, and then says whether a signal has come."""
        time.sleep(seconds)
        return bool(self._received)
