"""JSON that is made a piece at a time, so that a large reply neither holds up the loop nor lies whole in memory."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from msgspec import Raw
from msgspec.json import encode

_GAP = b"\0"  # JSON always escapes it
_ITEMS_PER_PIECE = 32


class LazyString:
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self.pieces = pieces  # which need no escaping


def _array_pieces(items: Iterator[Any]) -> Iterator[bytes]:
    yield b"["
    separator = b""
    while batch := list(islice(items, _ITEMS_PER_PIECE)):
        yield separator + encode(batch)[1:-1]
        separator = b","
    yield b"]"


def encode_lazily(content: Any) -> Iterator[bytes]:
    """An iterator in `content` becomes an array, and is not read until its turn. Its items must be plain values."""
    gaps: list[Iterator[bytes]] = []

    def leave_gap(lazy: Iterator[Any] | LazyString) -> Raw:
        gaps.append(chain([b'"'], lazy.pieces, [b'"']) if isinstance(lazy, LazyString) else _array_pieces(lazy))
        return Raw(_GAP)

    first, *after_gaps = encode(content, enc_hook=leave_gap).split(_GAP)
    yield first
    for pieces, after in zip(gaps, after_gaps, strict=True):
        yield from pieces
        yield after


def data_event(content: Any) -> Iterator[bytes]:
    """A server-sent event that has no name."""
    yield b"data: "
    yield from encode_lazily(content)
    yield b"\n\n"
