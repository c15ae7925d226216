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
        if sum(other.num_sequences for other in less_urgent) < num_too_many:
            return None  # its equals and its betters leave it no room
        victims = []
        num_waiting = self.num_sequences - max_running  # the others are in a batch, results or not
        for other in less_urgent:
            if num_too_many <= 0 or num_waiting <= 0:
                break
            if not other.has_results:
                victims.append(other)
                num_too_many -= other.num_sequences
                num_waiting -= other.num_sequences
        return victims if num_too_many <= max_running else None

    def _less_urgent_than(self, priority: int) -> Iterator[QueuedRequest]:
        """Yields the least urgent first, and among equals the newest."""
        for other_priority in sorted(self._by_priority, reverse=True):
            if other_priority > priority:
                yield from reversed(self._by_priority[other_priority])
