"""JSON that is made a piece at a time, so that a large reply neither holds up the loop nor lies whole in memory."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from msgspec import Raw
from msgspec.json import encode

_GAP = b"\0"  # JSON always escapes it
_ITEMS_PER_PIECE = 32


def encode_lazily(content: Any) -> Iterator[bytes]:
    """An iterator in `content` becomes an array, and is not read until its turn. Its items must be plain values."""
    iterators: list[Iterator[Any]] = []

    def leave_gap(items: Iterator[Any]) -> Raw:
        iterators.append(items)
        return Raw(_GAP)

    first, *after_gaps = encode(content, enc_hook=leave_gap).split(_GAP)
    yield first
    for items, after in zip(iterators, after_gaps, strict=True):
        yield b"["
        separator = b""
        while batch := list(islice(items, _ITEMS_PER_PIECE)):
            yield separator + encode(batch)[1:-1]
            separator = b","
        yield b"]" + after
