"""Encodes JSON a piece at a time, so that a large reply neither blocks the loop nor fills memory."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from msgspec import Raw
from msgspec.json import encode

_PLACEHOLDER = b"\0"  # JSON always escapes this byte, so no encoded value contains it
_ITEMS_PER_PIECE = 32
_BYTES_PER_PIECE = 64 << 10


class LazyString:
    """Stands for a string. Its pieces are the escaped text between the quotes."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self.pieces = pieces


class LazyArray:
    """Stands for an array. Its pieces are the JSON between the brackets."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self.pieces = pieces


class GrowingJson:
    """Keeps a string or an array that is sent again each time it grows, and encodes only what is new.

    Each result must be written out before the next is asked for.
    """

    def __init__(self) -> None:
        self._encoded = bytearray()

    @property
    def num_bytes(self) -> int:
        return len(self._encoded)

    def with_text(self, text: str) -> LazyString:
        escaped = encode(text)[1:-1]
        return LazyString(self._pieces([escaped]))

    def with_items(self, items: Iterator[Any]) -> LazyArray:
        new_pieces = _item_pieces(items, is_first=not self._encoded)
        return LazyArray(self._pieces(new_pieces))

    def _pieces(self, new_pieces: Iterable[bytes]) -> Iterator[bytes]:
        for start in range(0, len(self._encoded), _BYTES_PER_PIECE):
            yield bytes(self._encoded[start : start + _BYTES_PER_PIECE])
        for piece in new_pieces:
            self._encoded += piece
            yield piece


def _item_pieces(items: Iterator[Any], is_first: bool = True) -> Iterator[bytes]:
    separator = b"" if is_first else b","
    while batch := _encode_batch(items):
        yield separator + b",".join(batch)
        separator = b","


def _encode_batch(items: Iterator[Any]) -> list[bytes]:
    """Ends a batch by its size too, since one item may have a whole vocabulary's logprobs."""
    batch = []
    num_bytes = 0
    for encoded in map(encode, islice(items, _ITEMS_PER_PIECE)):
        batch.append(encoded)
        num_bytes += len(encoded)
        if num_bytes >= _BYTES_PER_PIECE:
            break
    return batch


def encode_lazily(content: Any) -> Iterator[bytes]:
    """Yields the pieces of `content` as JSON.

    An iterator in `content` becomes an array, and is not read until its turn. Its items must be
    plain values. Everything else is encoded at once, with a placeholder for each lazy value.
    """
    lazy_values: list[Iterator[bytes]] = []

    def put_placeholder(lazy: Iterator[Any] | LazyString | LazyArray) -> Raw:
        if isinstance(lazy, LazyString):
            lazy_values.append(chain([b'"'], lazy.pieces, [b'"']))
        else:
            pieces = lazy.pieces if isinstance(lazy, LazyArray) else _item_pieces(lazy)
            lazy_values.append(chain([b"["], pieces, [b"]"]))
        return Raw(_PLACEHOLDER)

    start, *after_placeholders = encode(content, enc_hook=put_placeholder).split(_PLACEHOLDER)
    yield start
    for pieces, after in zip(lazy_values, after_placeholders, strict=True):
        yield from pieces
        yield after
