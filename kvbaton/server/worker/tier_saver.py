"""Saves pages to the host tier and the shared store, and holds them until they are copied.

It does no I/O.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from kvbaton.engine.cache.allocator import KeyedPages
from kvbaton.engine.scheduler.sequence import Sequence
from kvbaton.server.worker.cache_contents import CacheContents
from kvbaton.server.worker.commands import FlushHostTier, SavePages
from kvbaton.server.worker.events import PagesSaved
from kvbaton.server.worker.state import WorkerState


class _PendingSave(NamedTuple):
    pages: list[int]
    host_keys: list[bytes]  # empty if the pages go to the store
    then: Callable[[], None] | None


class TierSaver:
    def __init__(self, state: WorkerState, contents: CacheContents) -> None:
        self._state = state
        self._contents = contents
        self._allocator = state.scheduler.allocator
        self._saves: dict[int, _PendingSave] = {}
        self._ids = itertools.count(1)

    @property
    def is_busy(self) -> bool:
        return bool(self._saves)

    def offload_ahead(self) -> None:
        """Frees a page for each sequence that will soon grow, so that no later step waits for a copy."""
        if "host" not in self._state.tiers or self._saves:
            return
        evicted = self._allocator.evict_ahead(num_free=self._state.scheduler.num_spare_pages)
        if evicted:
            self.save("host", evicted)
            for page, _ in evicted:
                self._allocator.release(page)

    def after_offloading(self, evicted: KeyedPages, then: Callable[[], None]) -> None:
        """A page that was just allocated may be written only once its old content is saved."""
        if evicted and "host" in self._state.tiers:
            self.save("host", evicted, then)
        else:
            then()

    def before_filling(self, seq: Sequence, evicted: KeyedPages, then: Callable[[], None]) -> None:
        """Saves what an admission has evicted, and frees a page for the prompt's end, so no step waits for that."""
        ahead = []
        if seq.keeps_ends and "host" in self._state.tiers:
            ahead = self._allocator.evict_ahead(num_free=self._state.scheduler.num_spare_pages + 1)
        self.after_offloading(evicted + ahead, then)
        self._allocator.release_all([page for page, _ in ahead])

    def save(self, tier: str, pages: KeyedPages, then: Callable[[], None] | None = None) -> None:
        save_id = next(self._ids)
        host_keys = [key for _, key in pages] if tier == "host" else []
        save = _PendingSave([page for page, _ in pages], host_keys, then)
        self._contents.add_to_host(host_keys)
        self._saves[save_id] = save
        self._allocator.hold_all(save.pages)
        self._state.commands.append(SavePages(save_id, tier, pages))

    def flush_host_tier(self) -> None:
        self._contents.remove_from_host(self._contents.host_keys)
        self._state.commands.append(FlushHostTier())

    def on_pages_saved(self, event: PagesSaved) -> None:
        save = self._saves.pop(event.save_id)
        if event.lost_keys:
            saved_again = {key for later in self._saves.values() for key in later.host_keys}
            self._contents.remove_from_host(key for key in event.lost_keys if key not in saved_again)
        self._allocator.release_all(save.pages)
        if save.then:
            save.then()
