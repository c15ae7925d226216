"""Copies pages between the pool and somewhere larger, on threads of its own. What goes wrong is a counted miss."""

import logging
import threading
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import numpy as np

from kvbaton.lru import LRU
from kvbaton.transport.base import Region, page_checksums
from kvbaton.transport.storage.stores import Store, decode_object, encode_object

log = logging.getLogger(__name__)

_MAX_BACKLOG_BYTES = 128 << 20
_BACK_OFF_S = 1.0


class LoadHandle:
    """A load in flight. Once `cancel` returns it writes no more, however long its store takes to answer."""

    def __init__(self) -> None:
        self.lock = threading.Lock()  # held while a page is written
        self.cancelled = False

    def cancel(self) -> None:
        with self.lock:
            self.cancelled = True


class Tier(ABC):
    """`counts` become the metrics `<name>_<count>_total`."""

    name: str

    def __init__(self, pool: Region) -> None:
        self.counts: Counter[str] = Counter()
        self._pool = pool
        self._readers = ThreadPoolExecutor(4, f"{self.name}-read")

    def load(self, pages: list[tuple[int, bytes]], report: Callable[[bool], None]) -> LoadHandle:
        """Fill these pages in order, each from its key. Reports True for each, and False at the first miss."""
        handle = LoadHandle()
        earlier_saves = self._saves_to_wait_for()

        def run() -> None:
            wait(earlier_saves)
            for page, key in pages:
                found = not handle.cancelled and self._restore(page, key, handle)
                if handle.cancelled:
                    return
                report(found)
                if not found:
                    return

        self._readers.submit(run)
        return handle

    def _saves_to_wait_for(self) -> list["Future[None]"]:
        return []

    @abstractmethod
    def _restore(self, page: int, key: bytes, handle: LoadHandle) -> bool:
        """Writes the page only under the handle's lock, and not once it is cancelled."""


class _Saved(NamedTuple):
    slot: int
    checksum: int


class HostTier(Tier):
    """This worker's own memory, for the pages that are evicted from its pool. For a GPU's pool it is pinned."""

    name = "host"

    def __init__(self, pool: Region, max_bytes: int) -> None:
        super().__init__(pool)
        page_bytes = pool.shape[1]
        num_slots = max_bytes // page_bytes
        if isinstance(pool, np.ndarray):
            self._slots = np.empty((num_slots, page_bytes), np.uint8)  # which takes memory only as it fills
        else:
            self._slots = pool.pinned(num_slots)
        self._saved: LRU[bytes, _Saved] = LRU()
        self._lock = threading.Lock()
        self._writer = ThreadPoolExecutor(1, "host-write")
        self._last_offload: Future[None] | None = None

    def offload(self, pages: list[tuple[int, bytes]]) -> "Future[None]":
        """Save pages that the caller holds until this is done. Later loads will find them."""

        def run() -> None:
            for page, key in pages:
                self._save(page, key)

        self._last_offload = self._writer.submit(run)
        return self._last_offload

    def _saves_to_wait_for(self) -> list["Future[None]"]:
        return [self._last_offload] if self._last_offload else []  # one thread runs them all, in order

    def _save(self, page: int, key: bytes) -> None:
        if not len(self._slots):  # the limit is less than a page
            self.counts["dropped_writes"] += 1
            return
        with self._lock:
            if key in self._saved:
                slot = self._saved[key].slot
            elif len(self._saved) < len(self._slots):
                slot = len(self._saved)
            else:
                slot = self._saved.evict()[1].slot
            if isinstance(self._pool, np.ndarray):
                self._slots[slot] = self._pool[page]
            else:
                self._pool.copy_out(page, self._slots[slot])
            self._saved.use(key, _Saved(slot, self._checksum(page, key)))
            self.counts["writes"] += 1

    def _restore(self, page: int, key: bytes, handle: LoadHandle) -> bool:
        with self._lock, handle.lock:
            if handle.cancelled or key not in self._saved:
                return False
            saved = self._saved[key]
            self._saved.use(key, saved)
            self._pool[page] = self._slots[saved.slot]
            if self._checksum(page, key) != saved.checksum:
                self.counts["rejected"] += 1
                return False
            return True

    def _checksum(self, page: int, key: bytes) -> int:
        return page_checksums(self._pool, [page], [key])[0]


class StoreTier(Tier):
    """A store that workers share. It gets each whole page as soon as it is computed, and nothing waits for it."""

    name = "store"

    def __init__(self, pool: Region, store: Store) -> None:
        super().__init__(pool)
        self._store = store
        self._writer = ThreadPoolExecutor(1, "store-write")
        self._backlog = threading.Semaphore(max(1, _MAX_BACKLOG_BYTES // pool.shape[1]))
        self._retry_at: dict[str, float] = {}  # by operation, because a full disk can still be read

    def put(self, page: int, key: bytes) -> None:
        """Copy a page now, and save it when the store gets to it. A store that is far behind misses it."""
        if not self._backlog.acquire(blocking=False):
            self.counts["dropped_writes"] += 1
            return
        saved = self._writer.submit(self._save, key, self._pool[page].tobytes())
        saved.add_done_callback(lambda _: self._backlog.release())

    def flush(self, seconds: float) -> None:
        wait([self._writer.submit(lambda: None)], seconds)

    def _save(self, key: bytes, content: bytes) -> None:
        def put() -> None:
            self._store.put(key, encode_object(key, content))
            self.counts["writes"] += 1

        self._attempt("put", put)

    def _restore(self, page: int, key: bytes, handle: LoadHandle) -> bool:
        stored = self._attempt("get", lambda: self._store.get(key))
        if stored is None:
            return False
        content = decode_object(key, stored, page_bytes=self._pool.shape[1])
        if content is None:
            self.counts["rejected"] += 1
            return False
        with handle.lock:
            if not handle.cancelled:
                self._pool[page] = np.frombuffer(content, np.uint8)
        return True

    def _attempt(self, operation: str, call: Callable[[], bytes | None]) -> bytes | None:
        """After an error the store is left alone for a moment, so a dead one costs a timeout only now and then."""
        if time.monotonic() < self._retry_at.get(operation, 0.0):
            self.counts["errors"] += 1
            return None
        try:
            result = call()
        except OSError as error:
            if operation not in self._retry_at:
                log.warning("store: %s failed, and failures are counted until it works: %s", operation, error)
            self._retry_at[operation] = time.monotonic() + _BACK_OFF_S
            self.counts["errors"] += 1
            return None
        self._retry_at.pop(operation, None)
        return result
