"""Defines what a transport does, and the checksum that every copy carries."""

from concurrent.futures import Future
from typing import NamedTuple, Protocol

import numpy as np
import xxhash

_WHOLE_PAGE = slice(None)

Buffer = bytes | memoryview


class Range(NamedTuple):
    source: int  # byte offsets into the two regions
    target: int
    size: int


class CopiedPages(Protocol):
    """The host reaches these pages only by copying them, as with a GPU's pool.

    Indexing makes a copy, which is complete when the call returns.
    """

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, page: int, /) -> np.ndarray: ...

    def __setitem__(self, page: int, content: np.ndarray, /) -> None: ...

    def copy_out(self, page: int, out: np.ndarray, /) -> None: ...

    def checksums(self, pages: list[int], part: slice) -> list[int]: ...

    def pinned(self, shape: tuple[int, int]) -> np.ndarray: ...


class DeviceRegion(CopiedPages, Protocol):
    nbytes: int
    address: int
    gpu: int | None

    def reshape(self, size: int, /) -> "DeviceRegion": ...

    def __getitem__(self, index: int | slice, /) -> np.ndarray: ...

    def __setitem__(self, index: int | slice, content: np.ndarray, /) -> None: ...


Pages = np.ndarray | CopiedPages  # what a tier needs
Region = np.ndarray | DeviceRegion  # what a transport needs


class Transport(Protocol):
    """A transport registers one region of memory, which peers write into.

    The region must live until the process exits.
    """

    descriptor: bytes  # all that a peer needs to write here

    def write(self, peer: bytes, ranges: list[Range]) -> "Future[None]":
        """Returns a future that is done when the bytes are in the peer's memory.

        Nothing cancels a write, and after a failure some bytes may still land.
        """

    def route_to(self, peer: bytes) -> str:
        """Names the way that writes take to this peer, such as "ucx cma/memory".

        The name is empty if the route is not known.
        """

    def expect_writes(self, expected: bool) -> None:
        """Says whether a peer may be writing here. A transport may sleep while none is."""

    def ping(self) -> "Future[None]":
        """Returns a future that is done once the transport's threads have shown that they work.

        The future fails if they never will again.
        """

    def close(self) -> None: ...


def join_buffers(buffers: list[Buffer]) -> Buffer:
    """Releases the GIL as it copies. With `bytes.join`, a page of 200 MB would stop the steps for 0.2 s."""
    return np.concatenate([np.frombuffer(buffer, np.uint8) for buffer in buffers]).data


def checksum(page: np.ndarray | Buffer, label: bytes) -> int:
    """The label says which page this should be, so the right bytes in the wrong place fail too."""
    return xxhash.xxh3_64_intdigest(page, xxhash.xxh3_64_intdigest(label))  # type: ignore[arg-type]


def page_checksums(
    pool: Pages,
    pages: list[int],
    labels: list[bytes],
    part: slice = _WHOLE_PAGE,
) -> list[int]:
    """A device sums its own pages.

    Both ends of a copy use the same method, since the fingerprint names the backend.
    """
    if isinstance(pool, np.ndarray):
        labelled = zip(pages, labels, strict=True)
        return [checksum(pool[page, part], label) for page, label in labelled]
    sums = (b"%d" % total for total in pool.checksums(pages, part))
    return [checksum(total, label) for total, label in zip(sums, labels, strict=True)]
