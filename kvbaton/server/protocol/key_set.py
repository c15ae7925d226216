"""Keeps the keys of one worker's cached pages, in the form that the worker and its routers share."""

from collections.abc import Iterable, Iterator, Mapping

# A shortened key is only a hint. Workers find the pages themselves by their whole keys.
KEY_BYTES = 8
_NUM_BUCKETS = 4096


def short_key(key: bytes) -> bytes:
    return key[:KEY_BYTES]


class KeySet:
    """Holds short keys, packed end to end in buckets that their own bits choose.

    A `set` of a million keys would take ten times the memory, and would stall the event loop
    whenever it was resized, freed, sent or walked by the garbage collector. Here each of those
    costs a few thousand objects at most, and a snapshot is a copy of the buckets.

    A search could match across two neighbouring keys, but that is as unlikely as a collision.
    """

    def __init__(self, keys: Iterable[bytes] = ()) -> None:
        self._buckets: dict[int, bytearray] = {}  # none is empty
        self._num_keys = 0
        for key in keys:
            self.add(key)

    def __len__(self) -> int:
        return self._num_keys

    def __contains__(self, key: bytes) -> bool:
        return key in self._buckets.get(_bucket_index(key), b"")

    def __iter__(self) -> Iterator[bytes]:
        for bucket in self._buckets.values():
            for start in range(0, len(bucket), KEY_BYTES):
                yield bytes(bucket[start : start + KEY_BYTES])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, KeySet) and sorted(self) == sorted(other)

    def add(self, key: bytes) -> None:
        """Adds a key that the set lacks."""
        index = _bucket_index(key)
        if index in self._buckets:
            self._buckets[index] += key
        else:
            self._buckets[index] = bytearray(key)
        self._num_keys += 1

    def remove(self, key: bytes) -> bool:
        """Returns False if the set lacked the key."""
        index = _bucket_index(key)
        bucket = self._buckets.get(index)
        if bucket is None or (start := bucket.find(key)) < 0:
            return False
        del bucket[start : start + KEY_BYTES]
        if not bucket:
            del self._buckets[index]
        self._num_keys -= 1
        return True

    def snapshot(self, max_bytes: int) -> list[dict[int, bytes]]:
        """Returns a copy of the buckets, in one or more parts of about that size at most."""
        parts: list[dict[int, bytes]] = [{}]
        num_bytes = 0
        for index, bucket in self._buckets.items():
            if num_bytes >= max_bytes:
                parts.append({})
                num_bytes = 0
            parts[-1][index] = bytes(bucket)
            num_bytes += len(bucket)
        return parts

    def add_snapshot_part(self, part: Mapping[int, bytes]) -> None:
        for index, bucket in part.items():
            self._buckets[index] = bytearray(bucket)
            self._num_keys += len(bucket) // KEY_BYTES


def _bucket_index(key: bytes) -> int:
    return (key[0] << 8 | key[1]) % _NUM_BUCKETS
