"""Fills pages from the host tier and the shared store. It does no I/O."""

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from kvbaton.engine.cache.allocator import KeyedPages
from kvbaton.engine.scheduler.sequence import Sequence
from kvbaton.server.protocol.timeouts import TIER_MIN_BYTES_PER_S, TIER_TIMEOUT_S
from kvbaton.server.worker.commands import EndLoad, LoadPages
from kvbaton.server.worker.events import PageLoaded
from kvbaton.server.worker.state import WorkerState
from kvbaton.server.worker.tier_saver import TierSaver


@dataclass
class TierLoad:
    id: int
    tier: str
    priority: int
    # These pages are still to be filled. The load holds each until it is filled, or the load has
    # ended.
    pages: deque[tuple[int, bytes]]
    last_progress: float
    seq: Sequence | None  # None if the pages are for the cache alone
    then: Callable[[], None] | None  # None once the sequence has been dropped
    ending: bool = False


class TierLoader:
    """Fills an admitted sequence's pages from the host tier, and then from the store.

    A load takes pages in order until its tier lacks one. After the last tier, `on_done` gets the
    sequence.

    Unlike a peer's write, a load can be stopped as soon as its present page is copied, so its pages
    need no quarantine.
    """

    def __init__(self, state: WorkerState, saver: TierSaver, on_done: Callable[[Sequence], None]) -> None:
        self._state = state
        self._scheduler = state.scheduler
        self._saver = saver
        self._on_done = on_done
        self._ids = itertools.count(1)
        self.loads: dict[int, TierLoad] = {}

    def begin(self, seq: Sequence) -> None:
        tiers = list(self._state.tiers)
        # A sequence that shares no pages can find only its own, which a retraction may have left in
        # the host tier.
        if not seq.shares_pages:
            tiers = ["host"] if seq.recompute_below and "host" in tiers else []
        self._try_tiers(seq, tiers)

    def load_end(self, seq: Sequence, key: bytes, then: Callable[[], None]) -> None:
        """Fills the sequence's next page with an end from the host tier."""
        self._load("host", seq.priority, [(seq.pages[seq.next_page_index], key)], seq, then)

    def restore(self, keys: list[bytes], priority: int, then: Callable[[], None]) -> None:
        """Brings pages from the host tier back into the pool, where `then` can find them by key.

        The pool must have a page available for each.
        """
        allocator = self._scheduler.allocator
        allocation = allocator.allocate(len(keys))

        def end() -> None:
            then()
            allocator.release_all(allocation.pages)

        wanted = list(zip(allocation.pages, keys, strict=True))
        load = partial(self._load, "host", priority, wanted, seq=None, then=end)
        self._saver.after_offloading(allocation.evicted, load)

    def interrupt(self, seq: Sequence) -> None:
        for load in self.loads.values():
            if load.seq is seq:
                self._end(load)

    def drop(self, seq: Sequence) -> None:
        for load in self.loads.values():
            if load.seq is seq:
                load.then = None
                self._end(load)

    def on_page_loaded(self, event: PageLoaded) -> None:
        load = self.loads.get(event.load_id)
        if load is None or load.ending:
            return
        if event.found:
            for other in self.loads.values():
                # Less urgent loads, and later ones, may be queued behind this one.
                if other.tier == load.tier and (other.priority, other.id) >= (load.priority, load.id):
                    other.last_progress = self._state.now
            self._take_page(load)
        if not event.found or not load.pages:
            self._end(load)

    def on_load_ended(self, load_id: int) -> None:
        load = self.loads.pop(load_id)
        for page, _ in load.pages:
            self._scheduler.allocator.release(page)
        if load.then:
            load.then()

    def tick(self) -> None:
        timeout_s = TIER_TIMEOUT_S + self._state.page_bytes / TIER_MIN_BYTES_PER_S
        for load in self.loads.values():
            if self._state.now - load.last_progress > timeout_s:
                self._end(load)

    def _try_tiers(self, seq: Sequence, tiers: list[str]) -> None:
        if not tiers or seq.must_yield or seq.num_computed >= seq.num_reusable:
            return self._on_done(seq)
        tier, *later_tiers = tiers
        end = seq.num_pages_for(seq.num_reusable)
        if tier == "store":  # the store has only whole pages
            end = seq.num_reusable // seq.page_size
        indices = range(seq.next_page_index, end)
        wanted = [(seq.pages[index], seq.page_key(index)) for index in indices]
        if not wanted:
            return self._try_tiers(seq, later_tiers)

        def go_on() -> None:
            if seq.num_computed < seq.page_end(end - 1) and not seq.must_yield:
                self._state.counters[f"{tier}_misses_total"] += 1
                # The missing page may never have left the pool, though later pages may have.
                if self._scheduler.reuse_cached_pages(seq):
                    return self.begin(seq)
            self._try_tiers(seq, later_tiers)

        self._load(tier, seq.priority, wanted, seq, go_on)

    def _load(
        self,
        tier: str,
        priority: int,
        wanted: KeyedPages,
        seq: Sequence | None,
        then: Callable[[], None],
    ) -> None:
        load = TierLoad(next(self._ids), tier, priority, deque(wanted), self._state.now, seq, then)
        self._scheduler.allocator.hold_all([page for page, _ in wanted])
        self.loads[load.id] = load
        self._state.commands.append(LoadPages(load.id, tier, wanted, priority))

    def _take_page(self, load: TierLoad) -> None:
        page, key = load.pages.popleft()
        self._scheduler.allocator.release(page)
        self._state.counters[f"{load.tier}_hits_total"] += 1
        seq = load.seq
        if seq is None:
            self._scheduler.allocator.publish(page, key)
            return
        num_tokens = self._scheduler.page_filled(seq, key)
        if seq.recompute_below:
            return  # finding its own pages again is no cache hit
        seq.counts.cached_tokens += num_tokens
        if load.tier == "host":
            seq.counts.host_tier_tokens += num_tokens
        else:
            seq.counts.store_tokens += num_tokens

    def _end(self, load: TierLoad) -> None:
        if not load.ending:
            load.ending = True
            self._state.commands.append(EndLoad(load.id))
