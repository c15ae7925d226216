"""Fills an admitted sequence's pages from the host tier, and then from the shared store.

It does no I/O.
"""

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from kvbaton.engine.scheduler.sequence import Sequence
from kvbaton.server.protocol.timeouts import TIER_MIN_BYTES_PER_S, TIER_TIMEOUT_S
from kvbaton.server.worker.commands import EndLoad, LoadPages
from kvbaton.server.worker.events import PageLoaded
from kvbaton.server.worker.state import WorkerState


@dataclass
class TierLoad:
    id: int
    seq: Sequence | None  # None once the sequence has been dropped
    tier: str
    later_tiers: list[str]
    # These pages are still to be filled. The load holds each until it is filled, or the load has
    # ended.
    pages: deque[int]
    last_progress: float
    ending: bool = False


class TierLoader:
    """A load takes pages in order until its tier lacks one.

    After the last tier, `on_done` gets the sequence.

    Unlike a peer's write, a load can be stopped as soon as its present page is copied, so its pages
    need no quarantine.
    """

    def __init__(self, state: WorkerState, on_done: Callable[[Sequence], None]) -> None:
        self._state = state
        self._scheduler = state.scheduler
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

    def drop(self, seq: Sequence) -> None:
        for load in self.loads.values():
            if load.seq is seq:
                load.seq = None
                self._end(load)

    def on_page_loaded(self, event: PageLoaded) -> None:
        load = self.loads.get(event.load_id)
        if load is None or load.seq is None or load.ending:
            return
        if event.found:
            for other in self.loads.values():
                # Later loads may be queued behind this one.
                if other.tier == load.tier and other.id >= load.id:
                    other.last_progress = self._state.now
            self._scheduler.allocator.release(load.pages.popleft())
            num_tokens = self._scheduler.page_filled(load.seq)
            if not load.seq.recompute_below:  # finding its own pages again is no cache hit
                load.seq.counts.cached_tokens += num_tokens
            self._state.counters[f"{load.tier}_hits_total"] += 1
        if not event.found or not load.pages:
            self._end(load)

    def on_load_ended(self, load_id: int) -> None:
        load = self.loads.pop(load_id)
        for page in load.pages:
            self._scheduler.allocator.release(page)
        if load.seq is None:
            return
        if load.pages:
            self._state.counters[f"{load.tier}_misses_total"] += 1
            # The missing page may never have left the pool, though later pages may have.
            if self._scheduler.reuse_cached_pages(load.seq):
                return self.begin(load.seq)
        self._try_tiers(load.seq, load.later_tiers)

    def tick(self) -> None:
        timeout_s = TIER_TIMEOUT_S + self._state.page_bytes / TIER_MIN_BYTES_PER_S
        for load in self.loads.values():
            if self._state.now - load.last_progress > timeout_s:
                self._end(load)

    def _try_tiers(self, seq: Sequence, tiers: list[str]) -> None:
        if not tiers or seq.num_computed >= seq.num_reusable:
            return self._on_done(seq)
        tier, *later_tiers = tiers
        end = seq.num_pages_for(seq.num_reusable)
        if tier == "store":  # the store has only whole pages
            end = seq.num_reusable // seq.page_size
        indices = range(seq.next_page_index, end)
        wanted = [(seq.pages[index], seq.page_key(index)) for index in indices]
        if not wanted:
            return self._try_tiers(seq, later_tiers)
        pages = deque(page for page, _ in wanted)
        load = TierLoad(next(self._ids), seq, tier, later_tiers, pages, self._state.now)
        for page in load.pages:
            self._scheduler.allocator.hold(page)
        self.loads[load.id] = load
        self._state.commands.append(LoadPages(load.id, tier, wanted))

    def _end(self, load: TierLoad) -> None:
        if not load.ending:
            load.ending = True
            self._state.commands.append(EndLoad(load.id))
