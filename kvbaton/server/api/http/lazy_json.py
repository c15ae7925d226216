"""JSON that is made a piece at a time, so that a large reply neither holds up the loop nor lies whole in memory."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from msgspec import Raw
from msgspec.json import encode

_GAP = b"\0"  # JSON always escapes it
_ITEMS_PER_PIECE = 32
_BYTES_PER_PIECE = 64 << 10


class LazyString:
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self.pieces = pieces  # which are escaped already


class LazyArray:
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self.pieces = pieces  # of what stands between its brackets


class GrowingJson:
    """A string or an array that is written again each time that it grows. Only what is new is encoded.

    Each result must be written out before the next is asked for.
    """

    def __init__(self) -> None:
        self._encoded = bytearray()

    @property
    def num_bytes(self) -> int:
        return len(self._encoded)

    def with_text(self, text: str) -> LazyString:
        return LazyString(self._pieces([encode(text)[1:-1]]))

    def with_items(self, items: Iterator[Any]) -> LazyArray:
        return LazyArray(self._pieces(_item_pieces(items, is_first=not self._encoded)))

    def _pieces(self, new_pieces: Iterable[bytes]) -> Iterator[bytes]:
        for start in range(0, len(self._encoded), _BYTES_PER_PIECE):
            yield bytes(self._encoded[start : start + _BYTES_PER_PIECE])
        for piece in new_pieces:
            self._encoded += piece
            yield piece


def _item_pieces(items: Iterator[Any], is_first: bool = True) -> Iterator[bytes]:
    separator = b"" if is_first else b","
    while batch := list(islice(items, _ITEMS_PER_PIECE)):
        yield separator + encode(batch)[1:-1]
        separator = b","


def encode_lazily(content: Any) -> Iterator[bytes]:
    """An iterator in `content` becomes an array, and is not read until its turn. Its items must be plain values."""
    gaps: list[Iterator[bytes]] = []

    def leave_gap(lazy: Iterator[Any] | LazyString | LazyArray) -> Raw:
        if isinstance(lazy, LazyString):
            gaps.append(chain([b'"'], lazy.pieces, [b'"']))
        else:
            pieces = lazy.pieces if isinstance(lazy, LazyArray) else _item_pieces(lazy)
            gaps.append(chain([b"["], pieces, [b"]"]))
        return Raw(_GAP)

    first, *after_gaps = encode(content, enc_hook=leave_gap).split(_GAP)
    yield first
    for pieces, after in zip(gaps, after_gaps, strict=True):
        yield from pieces
        yield after
