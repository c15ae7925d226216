"""Decides which requests a router accepts, and which waiting ones give up their places. It does no I/O."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass


@dataclass(eq=False)
class QueuedRequest:
    priority: int
    num_sequences: int
    on_displaced: Callable[[], None]
    has_results: bool = False  # from then on it keeps its place, even if it is retracted


class RequestQueue:
    """Counts the sequences that have been accepted, and not yet sent in full.

    There is room for the decode workers' batches, and for `max_queued` more. When that is taken, a
    request may displace less urgent ones that have no results yet, the least urgent and newest first.

    If too few are left to displace, it gets in all the same, and the workers retract running
    sequences for it. Those lose nothing, so they wait beyond the limit, which one more batch bounds.
    """

    def __init__(self, max_queued: int) -> None:
        self._max_queued = max_queued
        self._by_priority: dict[int, dict[QueuedRequest, None]] = {}  # each in order of arrival
        self.num_sequences = 0

    def priority_to_beat(self, max_running: int) -> int | None:
        """Returns None if there is room. Otherwise only a more urgent request has a chance."""
        if self.num_sequences < max_running + self._max_queued:
            return None
        return max(self._by_priority, default=None)

    def enter(self, request: QueuedRequest, max_running: int) -> bool:
        """Returns whether the request got a place. If it did not, no other has lost one."""
        victims = self._victims_for(request, max_running)
        if victims is None:
            return False
        for victim in victims:
            self.leave(victim)
            victim.on_displaced()
        self._by_priority.setdefault(request.priority, {})[request] = None
        self.num_sequences += request.num_sequences
        return True

    def leave(self, request: QueuedRequest) -> None:
        """Gives up the request's place, unless it has been displaced already."""
        equals = self._by_priority.get(request.priority, {})
        if request not in equals:
            return
        del equals[request]
        if not equals:
            del self._by_priority[request.priority]
        self.num_sequences -= request.num_sequences

    def _victims_for(self, request: QueuedRequest, max_running: int) -> list[QueuedRequest] | None:
        """Returns the requests that must leave for this one to enter, or None if it may not enter."""
        capacity = max_running + self._max_queued
        num_too_many = self.num_sequences + request.num_sequences - capacity
        # An idle router takes any request, even one with more choices than the queue holds.
        if num_too_many <= 0 or self.num_sequences == 0:
            return []
        less_urgent = list(self._less_urgent_than(request.priority))
        # After a worker's death the queue may be far over its limit, which is not this request's doing.
        num_wanted = min(num_too_many, request.num_sequences)
        num_waiting = self.num_sequences - max_running  # the others are in a batch, results or not
        victims = []
        num_freed = 0
        for other in less_urgent:
            if num_freed >= min(num_wanted, num_waiting):
                break
            if not other.has_results:
                victims.append(other)
                num_freed += other.num_sequences
        if num_freed >= num_wanted:
            return victims
        can_retract_enough = sum(other.num_sequences for other in less_urgent) >= num_too_many
        return victims if can_retract_enough and num_too_many - num_freed <= max_running else None

    def _less_urgent_than(self, priority: int) -> Iterator[QueuedRequest]:
        """Yields the least urgent first, and among equals the newest."""
        for other_priority in sorted(self._by_priority, reverse=True):
            if other_priority > priority:
                yield from reversed(self._by_priority[other_priority])
