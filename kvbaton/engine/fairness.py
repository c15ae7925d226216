"""Who goes first when sequences compete for a step's tokens, or for the pool. Integers only."""

from collections import Counter
from collections.abc import Iterator

from kvbaton.engine.sequence import Sequence

_OLDEST_SHARE = 4  # the oldest prompt gets at least a quarter of every chunk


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
