"""Keeps a scheduler's sequences in order, and knows what each of them holds."""

from bisect import insort
from operator import attrgetter

from kvbaton.engine.cache.allocator import PageAllocator
from kvbaton.engine.cache.ends import is_end
from kvbaton.engine.scheduler.sequence import Order, Sequence, SequenceStatus, Standing
from kvbaton.engine.scheduler.slots import SequenceSlots

_SOON_TOKENS = 64  # long enough for the host tier to take a large page, and so free it


class SequenceQueues:
    """Has the state that admission and the planning of a step share. It decides nothing."""

    def __init__(self, allocator: PageAllocator, slots: SequenceSlots) -> None:
        self.allocator = allocator
        self.slots = slots
        # Each of these queues is sorted by `Sequence.order`.
        self.waiting: list[Sequence] = []
        self.filling: list[Sequence] = []
        self.running: list[Sequence] = []
        self._queues = {
            SequenceStatus.WAITING: self.waiting,
            SequenceStatus.FILLING: self.filling,
            SequenceStatus.RUNNING: self.running,
        }
        self.num_retractions = 0
        self._interrupted: list[Sequence] = []  # since `take_interrupted`

    def move(self, seq: Sequence, status: SequenceStatus) -> None:
        if seq.status in self._queues:
            self._queues[seq.status].remove(seq)
        seq.status = status
        seq.order = Order(min(seq.standing, Standing.NORMAL), seq.priority, seq.standing, seq.arrival)
        if status in self._queues:
            insort(self._queues[status], seq, key=attrgetter("order"))

    def interrupt(self, seq: Sequence) -> None:
        """Begins to retract a filling sequence, whose pages a copy may still be writing."""
        if not seq.must_yield:
            seq.must_yield = True
            self._interrupted.append(seq)

    def take_interrupted(self) -> list[Sequence]:
        interrupted = self._interrupted
        self._interrupted = []
        return [seq for seq in interrupted if seq.must_yield and seq.status is SequenceStatus.FILLING]

    def retract(self, seq: Sequence) -> None:
        seq.counts.retractions += 1
        self.num_retractions += 1
        self.requeue(seq)

    def requeue(self, seq: Sequence) -> None:
        """Makes a sequence wait again. Its pages keep their keys, so it can find them later."""
        num_findable = seq.num_computed
        if seq.ends_in_partial_page:
            index = seq.next_page_index
            key = self.allocator.key_of(seq.pages[index])
            if seq.num_computed == seq.num_cacheable and not (key and is_end(key)):
                self.allocator.publish(seq.pages[index], seq.page_key(index))
            else:  # only a last page is looked for when partial, and an end may be given up
                num_findable = index * seq.page_size
        seq.recompute_below = max(seq.recompute_below, num_findable)
        seq.must_yield = False
        self.slots.release(seq)
        self.release_pages(seq)
        self.move(seq, SequenceStatus.WAITING)

    def count_spare_pages(self, sequences: list[Sequence]) -> int:
        """Counts those that will soon want another page: to grow into, or for a copy of a page that they share."""
        if not sequences or sequences[0].page_size <= _SOON_TOKENS:
            return len(sequences)
        return sum(-len(seq.tokens) % seq.page_size < _SOON_TOKENS or self._shares_next_page(seq) for seq in sequences)

    def _shares_next_page(self, seq: Sequence) -> bool:
        return seq.ends_in_partial_page and self.allocator.key_of(seq.pages[seq.next_page_index]) is not None

    def cached_pages(self, seq: Sequence) -> list[int]:
        """Returns the unbroken run of pages in the pool that goes on from the computed count."""
        if seq.num_computed >= seq.num_reusable:
            return []
        return self.allocator.find_run(seq.reusable_keys())

    def reuse_cached_pages(self, seq: Sequence) -> bool:
        """Takes the pool's pages that go on from the computed count. Returns whether there were any."""
        cached = self.cached_pages(seq)
        if not cached:
            return False
        num_computed_before = seq.num_computed
        start = seq.next_page_index
        stop = start + len(cached)
        self.allocator.hold_all(cached)
        self.allocator.release_all(seq.pages[start:stop])
        self.replace_pages(seq, start, cached)
        seq.num_computed = seq.page_end(stop - 1)
        if not seq.recompute_below:  # finding its own pages again is no cache hit
            seq.counts.cached_tokens += seq.num_computed - num_computed_before
        return True

    def reuse_end(self, seq: Sequence) -> None:
        """Takes the pool's longest end in the sequence's next page. The sequence's next step copies it."""
        key = seq.next_end(self.allocator.ends)
        if key is None:
            return
        index = seq.next_page_index
        pages = self.allocator.find_run([key])
        self.allocator.hold_all(pages)
        self.allocator.release(seq.pages[index])
        self.replace_pages(seq, index, pages)
        reach = seq.reach_of(key)
        if not seq.recompute_below:
            seq.counts.cached_tokens += max(0, reach - max(seq.num_computed, seq.latest_end))
        seq.num_computed = seq.latest_end = reach

    def replace_pages(self, seq: Sequence, start: int, pages: list[int]) -> None:
        seq.pages[start : start + len(pages)] = pages
        self.slots.on_pages_replaced(seq, start)

    def release_pages(self, seq: Sequence) -> None:
        self.allocator.release_all(seq.pages)
        seq.pages = []
        seq.num_computed = 0
