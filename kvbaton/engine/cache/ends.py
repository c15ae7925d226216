"""Names and finds *ends*: partial pages that are kept where a prompt or an answer ended.

    key = digest(key of the page before + the end's tokens) + start of the key before + number of tokens

A prompt does not say where an earlier turn ended, so a lookup tries each length that is known after
the page before. The key carries both, so whoever has a key can file it. Stores have no ends.
"""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator

from kvbaton.engine.cache.keys import DIGEST_BYTES, hasher

_PARENT_BYTES = 8
_LENGTH_BYTES = 4


def is_end(key: bytes) -> bool:
    return len(key) > DIGEST_BYTES


def end_length(key: bytes) -> int:
    """Counts the tokens that an end has in its own page."""
    return int.from_bytes(key[-_LENGTH_BYTES:])


def end_key(parent: bytes, tokens: list[int]) -> bytes:
    return next(_end_keys(parent, tokens, [len(tokens)]))


def _end_keys(parent: bytes, tokens: list[int], lengths: list[int]) -> Iterator[bytes]:
    """Takes rising lengths, and hashes each token once however many there are."""
    running = hasher(parent)
    num_hashed = 0
    for length in lengths:
        running.update(array("I", tokens[num_hashed:length]))
        num_hashed = length
        yield running.digest() + parent[:_PARENT_BYTES] + length.to_bytes(_LENGTH_BYTES)


class EndIndex:
    """Is a set of ends' keys, which can say which of them a sequence's tokens go on from."""

    def __init__(self, keys: Iterable[bytes] = ()) -> None:
        self._keys: set[bytes] = set()
        self._lengths: dict[bytes, Counter[int]] = {}  # by the start of the key before
        for key in keys:
            self.add(key)

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._keys)

    def add(self, key: bytes) -> None:
        if key not in self._keys:
            self._keys.add(key)
            self._lengths.setdefault(_parent_of(key), Counter())[end_length(key)] += 1

    def discard(self, key: bytes) -> None:
        if key not in self._keys:
            return
        self._keys.remove(key)
        lengths = self._lengths[_parent_of(key)]
        lengths[end_length(key)] -= 1
        if not lengths[end_length(key)]:
            del lengths[end_length(key)]
        if not lengths:
            del self._lengths[_parent_of(key)]

    def matches(self, parent: bytes, tokens: list[int], start: int, stop: int) -> list[bytes]:
        """Returns the ends after `parent` whose tokens `tokens[start:stop]` begins with, the longest last."""
        known = self._lengths.get(parent[:_PARENT_BYTES], ())
        lengths = sorted(length for length in known if length <= stop - start)
        if not lengths:
            return []
        keys = _end_keys(parent, tokens[start : start + lengths[-1]], lengths)
        return [key for key in keys if key in self._keys]


def _parent_of(key: bytes) -> bytes:
    return key[DIGEST_BYTES:-_LENGTH_BYTES]
