"""A dict in order of last use."""

from collections import OrderedDict
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class LRU(OrderedDict[K, V]):
    """It has no size limit, because its owners count in different units and must act on what they evict."""

    def use(self, key: K, value: V) -> None:
        """Add or replace an entry, as the most recently used."""
        self[key] = value
        self.move_to_end(key)

    def evict(self) -> tuple[K, V]:
        """Remove the least recently used entry."""
        return self.popitem(last=False)
