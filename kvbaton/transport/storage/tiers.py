"""Copies pages between the pool and a larger tier, on threads of its own.

Whatever goes wrong is counted, and treated as a miss.
"""

import itertools
import logging
import threading
import time
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from queue import PriorityQueue
from typing import Any, NamedTuple

import numpy as np

from kvbaton.lru import LRU
from kvbaton.transport.base import Buffer, Pages, page_checksums
from kvbaton.transport.storage.stores import Store, decode_object, encode_object

log = logging.getLogger(__name__)

# These bound the copies that wait for the store. A load stops at the first gap, so with large pages
# a few whole steps must fit.
_BACKLOG_BYTES = 128 << 20
_MIN_BACKLOG_STEPS = 4
_BACK_OFF_S = 1.0


class LoadHandle:
    """Cancels a load that is in flight, without waiting for its store to answer."""

    def __init__(self) -> None:
        self.cancelled = False
        self._lock = threading.Lock()
        self._last_write: Future[None] = Future()
        self._last_write.set_result(None)

    def cancel(self) -> "Future[None]":
        """Returns a future that is done once no page is being written. No further write begins."""
        with self._lock:
            self.cancelled = True
            return self._last_write

    def write_unless_cancelled(self, write: Callable[[], bool]) -> bool:
        with self._lock:
            if self.cancelled:
                return False
            self._last_write = Future()
        try:
            return write()
        finally:
            self._last_write.set_result(None)


class _Load(NamedTuple):
    """Loads compare by the first two fields, since no two have the same serial."""

    priority: int
    serial: int
    pages: deque[tuple[int, bytes]]  # that are still to be filled, each with its key
    report: Callable[[bool], None]
    handle: LoadHandle
    earlier_saves: "list[Future[Any]]"


class Tier(ABC):
    """A tier keeps copies of pages by their keys.

    Its `counts` become the metrics `<name>_<count>_total`.
    """

    name: str

    def __init__(self, pool: Pages) -> None:
        self.counts: Counter[str] = Counter()
        self._pool = pool
        self._readers = ThreadPoolExecutor(4, f"{self.name}-read")
        self._saver = ThreadPoolExecutor(1, f"{self.name}-save")
        self._last_save: Future[Any] | None = None
        self._waiting_loads: PriorityQueue[_Load] = PriorityQueue()
        self._load_serials = itertools.count()

    def save(self, pages: list[tuple[int, bytes]]) -> "Future[list[bytes]]":
        """Copies pages out of the pool. The caller holds them until the future is done.

        The future gives the keys that the host tier has lost by this, or has had no room for.
        """

        def run() -> list[bytes]:
            lost: dict[bytes, None] = {}
            for page, key in pages:
                lost.pop(key, None)
                if lost_key := self._save(page, key):
                    lost[lost_key] = None
            return list(lost)

        saved = self._saver.submit(run)
        self._last_save = saved
        return saved

    def load(
        self,
        pages: list[tuple[int, bytes]],
        report: Callable[[bool], None],
        priority: int = 0,
    ) -> LoadHandle:
        """Fills these pages in order, each from its key.

        Reports True for each, and False at the first miss. With every reader busy, a load waits for
        only one page of those that are less urgent.
        """
        handle = LoadHandle()
        # One thread runs all saves in order, so waiting for the last is enough.
        earlier_saves = [self._last_save] if self._last_save else []
        serial = next(self._load_serials)
        self._waiting_loads.put(_Load(priority, serial, deque(pages), report, handle, earlier_saves))
        self._readers.submit(self._read)
        return handle

    def _read(self) -> None:
        """Reads until one load has ended. After each page, it turns to the most urgent that waits."""
        while True:
            load = self._waiting_loads.get()
            if not self._load_next_page(load):
                return
            self._waiting_loads.put(load)

    def _load_next_page(self, load: _Load) -> bool:
        """Returns whether the load goes on."""
        wait(load.earlier_saves)
        page, key = load.pages.popleft()
        try:
            found = self._load_page(page, key, load.handle)
        except Exception:
            log.exception("%s: a load failed", self.name)
            self.counts["errors"] += 1
            found = False
        if load.handle.cancelled:
            return False
        load.report(found)
        return found and bool(load.pages)

    def _load_page(self, page: int, key: bytes, handle: LoadHandle) -> bool:
        write = None if handle.cancelled else self._fetch(key)
        return write is not None and handle.write_unless_cancelled(partial(write, page))

    @abstractmethod
    def _save(self, page: int, key: bytes) -> bytes | None:
        """Returns the key that this costs the tier, if the tier knows of one."""

    @abstractmethod
    def _fetch(self, key: bytes) -> Callable[[int], bool] | None:
        """Does the slow part of a load, and returns None on a miss.

        Otherwise it returns a function that writes a given page of the pool, and says whether the
        content was good.
        """


class _Saved(NamedTuple):
    slot: int  # the page's row in the tier's memory
    checksum: int


class HostTier(Tier):
    """Keeps the pages that are evicted from the pool in this worker's own memory.

    For a GPU's pool, that memory is pinned.
    """

    name = "host"

    def __init__(self, pool: Pages, max_bytes: int) -> None:
        super().__init__(pool)
        page_bytes = pool.shape[1]
        num_slots = max_bytes // page_bytes
        if not num_slots:
            log.warning(
                "--hicache-size is less than a page of %.3g GB, so the host tier keeps nothing", page_bytes / 1e9
            )
        if isinstance(pool, np.ndarray):
            # This array takes memory only as it fills.
            self._slots = np.empty((num_slots, page_bytes), np.uint8)
        else:
            self._slots = pool.pinned((num_slots, page_bytes))
        self._saved: LRU[bytes, _Saved] = LRU()
        self._lock = threading.Lock()

    def clear(self) -> None:
        """Forgets every page, after the saves that are already queued and before any later load."""

        def run() -> None:
            with self._lock:
                self._saved.clear()

        self._last_save = self._saver.submit(run)

    def _save(self, page: int, key: bytes) -> bytes | None:
        if not len(self._slots):  # the limit is less than a page
            self.counts["dropped_writes"] += 1
            return key
        evicted_key = None
        with self._lock:
            if key in self._saved:
                slot = self._saved[key].slot
            elif len(self._saved) < len(self._slots):
                slot = len(self._saved)
            else:
                evicted_key, oldest = self._saved.evict()
                slot = oldest.slot
            if isinstance(self._pool, np.ndarray):
                self._slots[slot] = self._pool[page]
            else:
                self._pool.copy_out(page, self._slots[slot])
            self._saved.use(key, _Saved(slot, self._checksum(page, key)))
            self.counts["writes"] += 1
        return evicted_key

    def _fetch(self, key: bytes) -> Callable[[int], bool]:
        return partial(self._restore, key)

    def _restore(self, key: bytes, page: int) -> bool:
        with self._lock:
            if key not in self._saved:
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
    """Saves each whole page to a shared store as soon as the page is computed.

    Nothing waits for the store.
    """

    name = "store"

    def __init__(self, pool: Pages, store: Store, pages_per_step: int) -> None:
        super().__init__(pool)
        self._store = store
        self._writer = ThreadPoolExecutor(1, "store-write")
        backlog_pages = max(_MIN_BACKLOG_STEPS * pages_per_step, _BACKLOG_BYTES // pool.shape[1])
        self._backlog = threading.Semaphore(backlog_pages)
        self._retry_at: dict[str, float] = {}  # by operation, because a full disk can still be read

    def flush(self, seconds: float) -> None:
        wait([self._writer.submit(lambda: None)], seconds)

    def _save(self, page: int, key: bytes) -> None:
        """Copies the page, and leaves the copy for the writer thread.

        If that thread is far behind, the page is not saved.
        """
        if not self._backlog.acquire(blocking=False):
            self.counts["dropped_writes"] += 1
            return
        content = np.array(self._pool[page])  # unlike `tobytes`, this releases the GIL

        def put() -> None:
            self._store.put(key, encode_object(key, content.data))
            self.counts["writes"] += 1

        written = self._writer.submit(self._attempt, "put", put)
        written.add_done_callback(lambda _: self._backlog.release())

    def _fetch(self, key: bytes) -> Callable[[int], bool] | None:
        stored = self._attempt("get", lambda: self._store.get(key))
        if stored is None:
            return None
        content = decode_object(key, stored, page_bytes=self._pool.shape[1])
        if content is None:
            self.counts["rejected"] += 1
            return None

        def write(page: int) -> bool:
            self._pool[page] = np.frombuffer(content, np.uint8)
            return True

        return write

    def _attempt(self, operation: str, call: Callable[[], Buffer | None]) -> Buffer | None:
        """Leaves the store alone just after an error, so a dead store seldom costs a timeout."""
        if time.monotonic() < self._retry_at.get(operation, 0.0):
            self.counts["errors"] += 1
            return None
        try:
            result = call()
        except Exception as error:  # a client library may raise anything
            if operation not in self._retry_at:
                log.warning(
                    "store: %s failed, and failures are counted until it works: %r",
                    operation,
                    error,
                )
            self._retry_at[operation] = time.monotonic() + _BACK_OFF_S
            self.counts["errors"] += 1
            return None
        self._retry_at.pop(operation, None)
        return result
