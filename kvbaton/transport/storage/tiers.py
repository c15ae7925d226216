"""Copies pages between the pool and one store, on threads of its own. Whatever goes wrong is a counted miss."""

import logging
import threading
import time
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np

from kvbaton.transport.base import DeviceRegion, Entries, Region
from kvbaton.transport.storage.stores import Store, seal, unseal

log = logging.getLogger(__name__)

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


class BaseTier(ABC):
    def __init__(self, name: str) -> None:
        self.name = name
        self.counts: Counter[str] = Counter()
        self._readers, self._keepers = ThreadPoolExecutor(4, f"{name}-read"), ThreadPoolExecutor(2, f"{name}-keep")
        self._keeping: list[Future[None]] = []

    @abstractmethod
    def _save(self, page: int, key: bytes) -> None: ...

    @abstractmethod
    def _restore(self, page: int, key: bytes, loading: Loading) -> bool:
        """Writes the page only under the load's lock, and not once it has stopped."""

    def keep(self, entries: Entries) -> "Future[None]":
        """Save pages that the caller holds until this is done. Later loads will see them."""

        def run() -> None:
            for page, key in entries:
                self._save(page, key)

        done = self._keepers.submit(run)
        self._keeping = [*(future for future in self._keeping if not future.done()), done]
        return done

    def load(self, entries: Entries, report: Callable[[bool], None]) -> Loading:
        """Fill pages in order, reporting True for each, and False at the first miss."""
        loading, keeping = Loading(), self._keeping

        def run() -> None:
            wait(keeping)
            for page, key in entries:
                found = not loading.stopped and self._restore(page, key, loading)
                if loading.stopped:
                    return
                report(found)
                if not found:
                    return

        self._readers.submit(run)
        return loading


class PinnedTier(BaseTier):
    """The host tier of a device pool. Pages go straight to and from pinned slots, and the device checks them."""

    def __init__(self, name: str, limit: int, pool: DeviceRegion) -> None:
        super().__init__(name)
        self._pool, self._slots = pool, pool.pinned(limit // pool.shape[1])
        self._kept: OrderedDict[bytes, tuple[int, list[int]]] = OrderedDict()  # slot and checksum, oldest first
        self._lock = threading.Lock()

    def _save(self, page: int, key: bytes) -> None:
        with self._lock:
            if key in self._kept:
                slot = self._kept.pop(key)[0]
            elif len(self._kept) < len(self._slots):
                slot = len(self._kept)
            elif self._kept:
                slot = self._kept.popitem(last=False)[1][0]
            else:  # the limit is less than a page
                self.counts["dropped_writes"] += 1
                return
            self._pool.copy_out(page, self._slots[slot])
            self._kept[key] = slot, self._pool.checksums([page])
            self.counts["writes"] += 1

    def _restore(self, page: int, key: bytes, loading: Loading) -> bool:
        with self._lock, loading.lock:
            if loading.stopped or key not in self._kept:
                return False
            self._kept.move_to_end(key)
            slot, expected = self._kept[key]
            self._pool[page] = self._slots[slot]
            intact = self._pool.checksums([page]) == expected
            self.counts["rejected"] += not intact
            return intact


class Tier(BaseTier):
    def __init__(self, name: str, store: Store, pool: Region) -> None:
        super().__init__(name)
        self._store, self._pool = store, pool
        self._writer = ThreadPoolExecutor(1, f"{name}-write")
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

    def _save(self, page: int, key: bytes) -> None:
        self._call("put", key, seal(key, self._pool[page].tobytes()))

    def _restore(self, page: int, key: bytes, loading: Loading) -> bool:
        stored = self._call("get", key)
        content = None if stored is None else unseal(key, stored, self._pool.shape[1])
        self.counts["rejected"] += stored is not None and content is None
        with loading.lock:
            if content is not None and not loading.stopped:
                self._pool[page] = np.frombuffer(content, np.uint8)
        return content is not None

    def share(self, page: int, key: bytes) -> None:
        """Copy a page now, and save it when the store gets to it. A store that is far behind misses it."""
        if not self._backlog.acquire(blocking=False):
            self.counts["dropped_writes"] += 1
            return
        content = self._pool[page].tobytes()
        saved = self._writer.submit(lambda: self._call("put", key, seal(key, content)))
        saved.add_done_callback(lambda _: self._backlog.release())

    def flush(self, seconds: float) -> None:
        wait([self._writer.submit(lambda: None)], seconds)
