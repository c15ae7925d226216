"""Gets running sequences the pages that their next step writes. `admission.py` gets them their first."""

from kvbaton.engine.cache.allocator import KeyedPages
from kvbaton.engine.cache.ends import is_end
from kvbaton.engine.scheduler.fairness import ChoiceGroups
from kvbaton.engine.scheduler.queues import SequenceQueues
from kvbaton.engine.scheduler.sequence import Sequence


class Grower:
    """Retracts later sequences, if the pool has no page for an earlier one."""

    def __init__(self, queues: SequenceQueues, choice_groups: ChoiceGroups) -> None:
        self._queues = queues
        self._allocator = queues.allocator
        self._choice_groups = choice_groups
        self.evicted: KeyedPages = []  # the cached pages that the step being planned overwrites

    def allocate(self, count: int) -> list[int]:
        allocation = self._allocator.allocate(count)
        self.evicted += allocation.evicted
        return allocation.pages

    def grow(self, seq: Sequence, num_tokens: int) -> bool:
        """Gets pages for that many tokens, from later sequences if need be. Says if it could."""
        num_needed = seq.num_pages_for(num_tokens) - len(seq.pages)
        if num_needed <= 0:
            return True
        while num_needed > self._allocator.num_available:
            if not self._retract_last(seq):
                return False
        seq.pages += self.allocate(num_needed)
        return True

    def make_writable(self, seq: Sequence) -> bool:
        """Takes away the key of the sequence's next page, or replaces the page if others need it."""
        allocator = self._allocator
        index = seq.next_page_index
        page = seq.pages[index]
        key = allocator.key_of(page)
        if key is None:
            return True
        while allocator.ref_counts[page] > 1 and not allocator.num_available:
            if not self._retract_last(seq):
                return False
        is_wanted = is_end(key) or self._choice_groups.another_wants_next_page(seq)
        if allocator.ref_counts[page] > 1 or (is_wanted and allocator.num_available):
            self._queues.replace_pages(seq, index, self.allocate(1))
        else:
            allocator.unpublish(page)
            if is_wanted:  # there is no room for a copy, but the host tier can keep one
                self.evicted.append((page, key))
        return True

    def _retract_last(self, for_seq: Sequence) -> bool:
        """Retracts the last running sequence, unless it is `for_seq` or in a step. Says if it did.

        A less urgent sequence that is filling goes before it, though its pages come free only later.
        """
        last = self._queues.running[-1]
        if self._queues.filling:
            last_filling = self._queues.filling[-1]
            if last_filling.priority > last.priority and last_filling.order > last.order:
                self._queues.interrupt(last_filling)
                return False
        if last is for_seq or last.num_in_flight:
            return False
        self._queues.retract(last)
        return True
