"""Copies pages between the pool and one store, on threads of its own. Whatever goes wrong is a counted miss."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np

from kvbaton.transport.stores import Store, seal, unseal

log = logging.getLogger(__name__)

Entries = list[tuple[int, bytes]]  # pages and their keys
_BACKLOG_BYTES = 128 << 20
_REST_AFTER_ERROR = 1.0


class Loading:
    """A load in flight. Once `stop` returns it writes no more, however long its store takes to answer."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.stopped = False

    def stop(self) -> None:
        with self.lock:
            self.stopped = True


class Tier:
    def __init__(self, name: str, store: Store, pool: np.ndarray) -> None:
        self.name, self._store, self._pool = name, store, pool
        self.counts: Counter[str] = Counter()
        self._readers, self._keepers = ThreadPoolExecutor(4, f"{name}-read"), ThreadPoolExecutor(2, f"{name}-keep")
        self._writer = ThreadPoolExecutor(1, f"{name}-write")
        self._keeping: list[Future[None]] = []
        self._backlog = threading.Semaphore(max(1, _BACKLOG_BYTES // pool.shape[1]))
        self._resting = {"get": 0.0, "put": 0.0}  # a full disk can still be read

    def _call(self, operation: str, *args: bytes) -> bytes | None:
        """After an error the store is left alone for a moment, so a dead one costs a timeout now and then."""
        if time.monotonic() >= self._resting[operation]:
            try:
                value: bytes | None = getattr(self._store, operation)(*args)
            except OSError as error:
                if not self._resting[operation]:
                    log.warning(
                        "%s: %s failed, and failures are counted until it works: %s", self.name, operation, error
                    )
                self._resting[operation] = time.monotonic() + _REST_AFTER_ERROR
            else:
                self._resting[operation] = 0.0
                self.counts["writes"] += operation == "put"
                return value
        self.counts["errors"] += 1
        return None

    def keep(self, entries: Entries) -> "Future[None]":
        """Save pages that the caller holds until this is done. Later loads will see them."""

        def run() -> None:
            for page, key in entries:
                self._call("put", key, seal(key, self._pool[page].tobytes()))

        done = self._keepers.submit(run)
        self._keeping = [*(future for future in self._keeping if not future.done()), done]
        return done

    def share(self, page: int, key: bytes) -> None:
        """Copy a page now, and save it when the store gets to it. A store that is far behind misses it."""
        if not self._backlog.acquire(blocking=False):
            self.counts["dropped_writes"] += 1
            return
        content = self._pool[page].tobytes()
        saved = self._writer.submit(lambda: self._call("put", key, seal(key, content)))
        saved.add_done_callback(lambda _: self._backlog.release())

    def load(self, entries: Entries, report: Callable[[bool], None]) -> Loading:
        """Fill pages in order, reporting True for each, and False at the first miss."""
        loading, keeping = Loading(), self._keeping

        def run() -> None:
            wait(keeping)
            for page, key in entries:
                stored = None if loading.stopped else self._call("get", key)
                content = None if stored is None else unseal(key, stored, self._pool.shape[1])
                self.counts["rejected"] += stored is not None and content is None
                with loading.lock:
                    if loading.stopped:
                        return
                    if content is not None:
                        self._pool[page] = np.frombuffer(content, np.uint8)
                report(content is not None)
                if content is None:
                    return

        self._readers.submit(run)
        return loading

    def flush(self, seconds: float) -> None:
        wait([self._writer.submit(lambda: None)], seconds)
