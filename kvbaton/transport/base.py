"""What a transport does, and the checksum that every copy carries."""

from concurrent.futures import Future
from typing import NamedTuple, Protocol

import numpy as np
import xxhash


class Range(NamedTuple):
    source: int  # byte offsets into the two regions
    target: int
    size: int


class Transport(Protocol):
    """One registered region, which peers write into. The region must live until the process exits."""

    descriptor: bytes  # all that a peer needs to write here

    def write(self, peer: bytes, ranges: list[Range]) -> "Future[None]":
        """Done when the bytes are in the peer's memory. Nothing cancels it; after a failure, some may still land."""

    def expect(self, writes: bool) -> None:
        """Say whether a peer may be writing here. A transport may sleep while none is."""

    def close(self) -> None: ...


def checksum(page: np.ndarray | bytes | memoryview, label: bytes) -> int:
    """The label says which page this should be, so the right bytes in the wrong place fail too."""
    return xxhash.xxh3_64_intdigest(page, xxhash.xxh3_64_intdigest(label))  # type: ignore[arg-type]
