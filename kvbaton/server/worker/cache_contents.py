"""Knows which keys the pool and the host tier have, taken together. It does no I/O."""

from collections.abc import Iterable

from kvbaton.engine.cache.allocator import KeyListener, PageAllocator
from kvbaton.engine.cache.ends import EndIndex, is_end
from kvbaton.engine.scheduler.sequence import Sequence


class CacheContents:
    """Tells a listener when a key enters or leaves the worker, but not when its page only moves.

    A page counts as being in the host tier from when its save begins, since any later load waits for
    that save.
    """

    def __init__(self, allocator: PageAllocator, listener: KeyListener | None) -> None:
        self.host_keys: set[bytes] = set()
        self.ends = EndIndex()
        self._allocator = allocator
        self._listener = listener
        allocator.listener = self

    def num_at_hand(self, seq: Sequence) -> int:
        """Counts the tokens that the sequence has, or can have from an end that this worker has."""
        end = seq.next_end(self.ends)
        return seq.reach_of(end) if end else seq.num_computed

    def on_stored(self, key: bytes) -> None:
        if key in self.host_keys:
            return
        if is_end(key):
            self.ends.add(key)
        if self._listener:
            self._listener.on_stored(key)

    def on_removed(self, key: bytes) -> None:
        if key in self.host_keys:
            return
        if is_end(key):
            self.ends.discard(key)
        if self._listener:
            self._listener.on_removed(key)

    def add_to_host(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            if key not in self._allocator:
                self.on_stored(key)
            self.host_keys.add(key)

    def remove_from_host(self, keys: Iterable[bytes]) -> None:
        for key in [key for key in dict.fromkeys(keys) if key in self.host_keys]:
            self.host_keys.remove(key)
            if key not in self._allocator:
                self.on_removed(key)
