"""Tracks which pages are in use, and which can be found by their keys. It touches no tensor."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from kvbaton.engine.cache.ends import EndIndex, is_end
from kvbaton.lru import LRU

KeyedPages = list[tuple[int, bytes]]


class Allocation(NamedTuple):
    pages: list[int]
    # These pages were cached, and come with their old keys. Their contents last until they are
    # written.
    evicted: KeyedPages


class KeyListener(Protocol):
    def on_stored(self, key: bytes) -> None: ...

    def on_removed(self, key: bytes) -> None: ...


class PageAllocator:
    """Keeps the reference counts and the prefix cache. Each page is in one of three states:

        held     something may touch it: a sequence, a running step, a copy in flight
        cached   nothing holds it, but it has a key, so a later sequence can hold it again
        free     neither

    `allocate` takes free pages first, and then evicts the cached page that was released longest
    ago.

    Each turn of a conversation leaves *ends*, which take a whole page for a part of its tokens. Two
    rules keep them from crowding out whole pages. An end that a later turn has superseded counts as
    free, though it can be found until its page is taken. And while more than half of the cached pages
    are ends, the oldest end is evicted.
    """

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self.ref_counts = [0] * num_pages
        self._free = list(reversed(range(num_pages)))
        self._cached: LRU[int, bytes] = LRU()
        self._cached_ends: LRU[int, None] = LRU()  # these are in `_cached` too
        self._superseded: LRU[int, None] = LRU()  # and these are not
        self.ends = EndIndex()
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}
        self.listener: KeyListener | None = None

    def __contains__(self, key: bytes) -> bool:
        return key in self._page_by_key

    @property
    def num_available(self) -> int:
        return self._num_free + len(self._cached)

    @property
    def _num_free(self) -> int:
        return len(self._free) + len(self._superseded)

    @property
    def num_held(self) -> int:
        return self.num_pages - self.num_available

    def allocate(self, count: int) -> Allocation:
        allocation = Allocation([], [])
        for _ in range(count):
            if self._free:
                page = self._free.pop()
            elif self._superseded:
                page = self._take_superseded()
            else:
                page, key = self._evict()
                allocation.evicted.append((page, key))
            self.ref_counts[page] = 1
            allocation.pages.append(page)
        return allocation

    def evict_ahead(self, num_free: int) -> KeyedPages:
        """Evicts cached pages until `num_free` would be free, but leaves that many cached.

        The caller then holds the evicted pages.
        """
        count = min(num_free - self._num_free, len(self._cached) - num_free)
        evicted = [self._evict() for _ in range(count)]
        for page, _ in evicted:
            self.ref_counts[page] = 1
        return evicted

    def flush(self) -> None:
        """Frees every cached page."""
        while self._cached:
            page, _ = self._evict()
            self._free.append(page)
        while self._superseded:
            self._free.append(self._take_superseded())

    def supersede(self, key: bytes) -> None:
        """Makes a cached end the first page to be reused, with no copy in the host tier, unless it is held again."""
        page = self._page_by_key[key]
        if page in self._cached_ends:
            del self._cached[page], self._cached_ends[page]
            self._superseded.use(page, None)

    def _take_superseded(self) -> int:
        page, _ = self._superseded.evict()
        self.unpublish(page)
        return page

    def _evict(self) -> tuple[int, bytes]:
        ends_crowd = 2 * len(self._cached_ends) > len(self._cached)
        page = next(iter(self._cached_ends if ends_crowd else self._cached))
        key = self._cached.pop(page)
        self._cached_ends.pop(page, None)
        self.unpublish(page)
        return page, key

    def hold(self, page: int) -> None:
        self._cached.pop(page, None)
        if self._cached_ends or self._superseded:
            self._cached_ends.pop(page, None)
            self._superseded.pop(page, None)
        self.ref_counts[page] += 1

    def hold_all(self, pages: list[int]) -> None:
        """Holds each page.

        A long prompt has thousands, so this makes no call for a page that is held already.
        """
        ref_counts = self.ref_counts
        for page in pages:
            if ref_counts[page]:
                ref_counts[page] += 1
            else:
                self.hold(page)

    def release(self, page: int) -> None:
        assert self.ref_counts[page] > 0, f"page {page} is not held"
        self.ref_counts[page] -= 1
        if self.ref_counts[page] > 0:
            return
        key = self._key_by_page.get(page)
        if key is None:
            return self._free.append(page)
        self._cached.use(page, key)
        if is_end(key):
            self._cached_ends.use(page, None)

    def release_all(self, pages: list[int]) -> None:
        """Releases the last page first, so that a prefix is evicted after its continuations."""
        ref_counts = self.ref_counts
        for page in reversed(pages):
            if ref_counts[page] > 1:
                ref_counts[page] -= 1
            else:
                self.release(page)

    def find_run(self, keys: Iterable[bytes]) -> list[int]:
        """Returns the pages that have these keys, up to the first key that no page has."""
        pages = []
        for page in map(self._page_by_key.get, keys):
            if page is None:
                break
            pages.append(page)
        return pages

    def key_of(self, page: int) -> bytes | None:
        return self._key_by_page.get(page)

    def publish(self, page: int, key: bytes) -> bool:
        """Gives a held page its key.

        Nothing may write the page from now on. Returns False if another page has that key, or this
        page has another.
        """
        if key in self._page_by_key or page in self._key_by_page:
            return False
        self._page_by_key[key] = page
        self._key_by_page[page] = key
        if is_end(key):
            self.ends.add(key)
        if self.listener:
            self.listener.on_stored(key)
        return True

    def unpublish(self, page: int) -> None:
        """Takes away a held page's key, if it has one."""
        key = self._key_by_page.pop(page, None)
        if key is None:
            return
        del self._page_by_key[key]
        if is_end(key):
            self.ends.discard(key)
        if self.listener:
            self.listener.on_removed(key)
