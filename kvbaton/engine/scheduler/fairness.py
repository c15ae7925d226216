"""Who goes first when sequences compete for a step's tokens, or for the pool. Integers only."""

from collections import Counter
from collections.abc import Callable, Iterator

from kvbaton.engine.scheduler.sequence import Priority, Sequence

_OLDEST_SHARE = 4  # the oldest prompt gets at least a quarter of every chunk
_REQUEST_SHARE = 4  # a request's choices keep their place in the order for a quarter of `max_running`


class ChoiceGroups:
    """Knows the choices of each request, and makes those beyond the request's share of the worker come last.

    A request is *large* once it has had more choices than its share. Four large requests would together fill the
    worker for as long as any of their choices was left. So the first three have a whole share, and later ones have one
    choice each until it is their turn.
    """

    def __init__(self, max_running: int, set_priority: Callable[[Sequence, Priority], None]) -> None:
        self._share = max(1, max_running // _REQUEST_SHARE)
        self._set_priority = set_priority
        self.members: dict[str, list[Sequence]] = {}  # each request's, in order of arrival
        self._large: list[str] = []  # in order of arrival

    def join(self, seq: Sequence) -> None:
        members = self.members.setdefault(seq.group, [])
        members.append(seq)
        if len(members) > self._share:
            self._set_priority(seq, Priority.SURPLUS)
            if seq.group not in self._large:
                self._large.append(seq.group)
        if seq.group in self._large:
            self._rank(seq.group)

    def leave(self, seq: Sequence) -> None:
        members = self.members.get(seq.group, [])
        if seq not in members:
            return
        members.remove(seq)
        if not members:
            del self.members[seq.group]
        if seq.group not in self._large:
            return
        if members:
            return self._rank(seq.group)
        self._large.remove(seq.group)
        for group in self._large[: _REQUEST_SHARE - 1]:
            self._rank(group)

    def _rank(self, group: str) -> None:
        has_whole_share = group in self._large[: _REQUEST_SHARE - 1]
        for index, seq in enumerate(self.members[group][: self._share]):
            self._set_priority(seq, Priority.NORMAL if has_whole_share or index == 0 else Priority.SURPLUS)


def share_chunk(prefilling: list[Sequence], chunk_size: int) -> dict[Sequence, int]:
    """How many prompt tokens each sequence runs in the next step. They are given in the scheduler's order.

    The prompt with the least left goes first, so a short one waits only for the running step. The oldest keeps a
    share of its own, so a long one still finishes. A page that several sequences lack is computed by one of them,
    and the others then find it in the cache.
    """
    keys_taken = {seq.shareable_key(seq.next_page_index) for seq in prefilling if seq.num_in_flight} - {None}
    prefilling = [seq for seq in prefilling if seq.num_unscheduled]
    if not prefilling:
        return {}
    oldest = prefilling[0]
    reserved = min(oldest.num_unscheduled, max(1, chunk_size // _OLDEST_SHARE))
    budget = chunk_size - reserved
    shares: dict[Sequence, int] = {}
    for seq in sorted(prefilling, key=lambda seq: seq.num_unscheduled):
        if seq is oldest:
            budget += reserved
        if not budget:
            continue
        key = seq.shareable_key(seq.next_page_index)
        if key in keys_taken and not seq.num_in_flight:
            continue
        if key:
            keys_taken.add(key)
        shares[seq] = min(budget, seq.num_unscheduled)
        budget -= shares[seq]
    return shares


def should_wait_for_prefix(seq: Sequence, filling: list[Sequence], chunk_size: int) -> bool:
    """Whether one of these is being sent a page that `seq` needs too, so that waiting saves a second transfer.

    It does not wait for a much longer prompt, which the prefill worker would serve later than its own.
    """
    for other in filling:
        index = other.next_page_index
        key = other.shareable_key(index)
        if key and key == seq.shareable_key(index):
            own_missing = seq.num_cacheable - other.num_computed
            if other.num_missing <= 2 * own_missing + chunk_size:
                return True
    return False


def pages_freed(victims: list[Sequence], ref_counts: list[int], keep: set[int]) -> Iterator[int]:
    """How many pages would be available if the first victim let go of its pages, the first two, and so on."""
    num_released: Counter[int] = Counter()
    total = 0
    for seq in victims:
        num_shareable = seq.num_pages_for(seq.num_computed)
        for page in seq.pages[:num_shareable]:
            num_released[page] += 1
            if num_released[page] == ref_counts[page] and page not in keep:
                total += 1
        total += len(seq.pages) - num_shareable
        yield total
