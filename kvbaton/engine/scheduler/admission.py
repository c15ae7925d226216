"""Decides which waiting sequences get pages, and which others must make room for them."""

from collections.abc import Iterator
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

from kvbaton.engine.cache.allocator import KeyedPages
from kvbaton.engine.scheduler.fairness import pages_freed, should_wait_for_prefix
from kvbaton.engine.scheduler.queues import SequenceQueues
from kvbaton.engine.scheduler.sequence import Sequence, SequenceStatus, Standing

_SHORT_CHUNKS = 4  # a sequence of at most this many chunks may go ahead of one that does not fit yet
_MAX_PAGES_ADMITTED = 1 << 14  # between two steps. Taking that many from the cache takes a few ms


class Admission(NamedTuple):
    seq: Sequence
    evicted: KeyedPages  # cached pages that it was given; the caller may save them before filling them


class Admitter:
    """Gives waiting sequences a sequence slot and pages, and retracts later sequences to get those.

    A victim that is in a step, or whose pages a copy is filling, yields only once that has ended.
    Meanwhile nothing is admitted, so that nothing else takes the room.
    """

    def __init__(
        self,
        queues: SequenceQueues,
        chunk_size: int,
        max_running: int,
        preemption_threshold: float,
    ) -> None:
        self._queues = queues
        self._allocator = queues.allocator
        self._chunk_size = chunk_size
        self._max_running = max_running
        self._preemption_threshold = preemption_threshold
        # These get no new step, so that all of them can be retracted together.
        self.about_to_yield: list[Sequence] = []
        self.num_pages_admitted = 0  # since the last step was planned

    def admit(self, capacity: int, priority_to_beat: float) -> Iterator[Admission]:
        """Reserves pages, in order, for the sequences that need at most `capacity` tokens."""
        filling = self._queues.filling
        running = self._queues.running
        blocked: Sequence | None = None  # it does not fit yet, and only short sequences may pass it
        num_slots = self._max_running
        for seq in list(self._queues.waiting):
            if seq.priority >= priority_to_beat:
                return
            if seq.room_needed > capacity:
                continue  # the caller moves it to another worker
            is_short = seq.room_needed <= _SHORT_CHUNKS * self._chunk_size
            step_is_overdue = self.num_pages_admitted > _MAX_PAGES_ADMITTED and running
            if (blocked or step_is_overdue) and not is_short:
                continue
            if blocked and self._is_protected(seq, from_seq=blocked):
                return  # it would not give the room back
            if should_wait_for_prefix(seq, filling, self._chunk_size):
                num_slots -= 1  # a sequence slot is kept for it
                if num_slots <= len(filling):
                    return
                continue
            victims = self._victims_for(seq, num_slots)
            if victims is None:
                if blocked or len(filling) + len(running) >= num_slots:
                    return
                blocked = seq
                continue
            if victims and not self._make_room(seq, victims, num_slots):
                return
            yield self._reserve(seq)

    def _is_protected(self, other: Sequence, from_seq: Sequence) -> bool:
        """Says whether `other` is less urgent, but by too little to be displaced for that."""
        is_suspect = from_seq.standing < Standing.NORMAL  # its trial needs the room in any case
        return 0 < other.priority - from_seq.priority <= self._preemption_threshold and not is_suspect

    def _victims_for(self, seq: Sequence, num_slots: int) -> list[Sequence] | None:
        """Returns the fewest sequences from the end of the order that must go for `seq` to fit.

        The list is empty if `seq` fits already. None means that retracting all would not be enough.
        """
        ref_counts = self._allocator.ref_counts
        active = self._queues.filling + self._queues.running
        later = [other for other in active if other.order > seq.order]
        later = [other for other in later if not self._is_protected(other, from_seq=seq)]
        if len(active) - len(later) >= num_slots:
            return None
        later.sort(key=attrgetter("order"), reverse=True)
        already_held = {page for page in self._queues.cached_pages(seq) if ref_counts[page]}
        num_needed = seq.num_pages_for(seq.room_needed) - len(already_held)
        freed_by_count = chain([0], pages_freed(later, ref_counts, keep=already_held))
        headroom = self._queues.count_spare_pages(active) if seq.params else 0  # for the others
        for num_victims, num_freed in enumerate(freed_by_count):
            num_others = len(active) - num_victims
            if num_victims and seq.params:
                headroom -= self._queues.count_spare_pages([later[num_victims - 1]])
            has_pages = num_needed + headroom <= self._allocator.num_available + num_freed
            if num_others < num_slots and has_pages:
                return later[:num_victims]
        return None

    def _make_room(self, seq: Sequence, victims: list[Sequence], num_slots: int) -> bool:
        """Retracts the victims, if all of them can be. Returns whether `seq` fits now."""
        if not all(_can_retract(victim, for_seq=seq) for victim in victims):
            return False  # they soon can be, or will have finished
        filling = [victim for victim in victims if victim.status is SequenceStatus.FILLING]
        for victim in filling:
            self._queues.interrupt(victim)
        if any(victim.num_in_flight for victim in victims):
            self.about_to_yield = victims
            return False
        if filling:
            return False
        for victim in victims:
            self._queues.retract(victim)
        more_victims = self._victims_for(seq, num_slots)  # a copy may still hold some of their pages
        return more_victims is not None and len(more_victims) == 0

    def _reserve(self, seq: Sequence) -> Admission:
        self._queues.slots.assign(seq)
        self._queues.reuse_cached_pages(seq)
        if end := seq.next_end(self._allocator.ends):  # it counts as just used, so that others are evicted first
            pages = self._allocator.find_run([end])
            self._allocator.hold_all(pages)
            self._allocator.release_all(pages)
        allocation = self._allocator.allocate(seq.num_pages_for(seq.room_needed) - len(seq.pages))
        seq.pages += allocation.pages
        self.num_pages_admitted += len(seq.pages)
        self._queues.move(seq, SequenceStatus.FILLING)
        return Admission(seq, allocation.evicted)


def _can_retract(victim: Sequence, for_seq: Sequence) -> bool:
    """Among equals, spares those that are filling or on a prefill worker, since both end by themselves."""
    if victim.priority > for_seq.priority:
        return True
    return victim.status is SequenceStatus.RUNNING and victim.params is not None
