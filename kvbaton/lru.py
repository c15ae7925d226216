"""A dict in order of last use."""

from collections import OrderedDict
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class LRU(OrderedDict[K, V]):
    """Keeps the least recently used entry first.

    There is no size limit, because the dict's owners count in different units and must act on what they evict.
    """

    def use(self, key: K, value: V) -> None:
        """Adds or replaces an entry, as the most recently used."""
        self[key] = value
        self.move_to_end(key)

    def evict(self) -> tuple[K, V]:
        """Removes and returns the least recently used entry."""
        return self.popitem(last=False)
