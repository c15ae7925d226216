"""Keeps the keys of one worker's cached pages, in the form that the worker and its routers share."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import compress

# A shortened key is only a hint. Workers find the pages themselves by their whole keys.
KEY_BYTES = 8
_NUM_BUCKETS = 1 << 12  # a key's first twelve bits choose one


def short_key(key: bytes) -> bytes:
    return key[:KEY_BYTES]


class KeySet:
    """Holds short keys, packed end to end in buckets.

    A `set` of a million keys would take ten times the memory, and would stall the event loop
    whenever it was resized, freed, sent or walked by the garbage collector. Here each of those
    costs a few thousand objects at most, and the buckets themselves are a snapshot.

    A search could match across two neighbouring keys, but that is as unlikely as a collision.

    A router adds and removes several keys for each token that it streams. So keys come in batches,
    and a bucket's index is written out in place of a call.
    """

    def __init__(self, keys: Iterable[bytes] = ()) -> None:
        self._buckets = [b""] * _NUM_BUCKETS
        self._num_keys = 0
        self.add(list(keys))

    def __len__(self) -> int:
        return self._num_keys

    def __contains__(self, key: bytes) -> bool:
        return key in self._buckets[key[0] << 4 | key[1] >> 4]

    def __iter__(self) -> Iterator[bytes]:
        for bucket in filter(None, self._buckets):
            for start in range(0, len(bucket), KEY_BYTES):
                yield bucket[start : start + KEY_BYTES]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, KeySet) and sorted(self) == sorted(other)

    def add(self, keys: Collection[bytes]) -> None:
        """Adds keys that the set lacks."""
        buckets = self._buckets
        for key in keys:
            buckets[key[0] << 4 | key[1] >> 4] += key
        self._num_keys += len(keys)

    def remove(self, keys: Iterable[bytes]) -> int:
        """Returns how many of the keys the set had."""
        buckets = self._buckets
        num_removed = 0
        for key in keys:
            index = key[0] << 4 | key[1] >> 4
            before, found, after = buckets[index].partition(key)
            if found:
                buckets[index] = before + after
                num_removed += 1
        self._num_keys -= num_removed
        return num_removed

    def snapshot(self, max_bytes: int) -> list[dict[int, bytes]]:
        """Returns the buckets that have keys, in one or more parts of about that size at most."""
        parts: list[dict[int, bytes]] = [{}]
        num_bytes = 0
        for index in compress(range(_NUM_BUCKETS), self._buckets):
            if num_bytes >= max_bytes:
                parts.append({})
                num_bytes = 0
            parts[-1][index] = self._buckets[index]
            num_bytes += len(self._buckets[index])
        return parts

    def add_snapshot_part(self, part: Mapping[int, bytes]) -> None:
        for index, bucket in part.items():
            self._buckets[index] = bucket
            self._num_keys += len(bucket) // KEY_BYTES
