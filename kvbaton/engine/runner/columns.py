"""Extra int32 columns of a batch, for page fields that do not have one slot for each token. Imports no torch.

A family lists the columns that it needs, the host fills them for every pass, and a layer finds one in `batch.columns`
by an equal object. So layers with the same settings share it.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

SKIP = -1  # ops neither read nor write a negative slot


class RowLayout(NamedTuple):
    """Where each row of a batch stands. Its *span* is its sequence's rows in this pass."""

    page_size: int
    positions: np.ndarray
    slots: np.ndarray  # page * page_size + offset
    starts: np.ndarray  # the span's first position
    stops: np.ndarray  # one past its last
    previous_slots: np.ndarray  # the slot of the token before the span


class Column(Hashable, Protocol):
    def values(self, rows: RowLayout) -> np.ndarray: ...


def _in_ring(slots: np.ndarray, page_size: int, size: int) -> np.ndarray:
    page, offset = np.divmod(slots, page_size)
    return np.where(slots >= 0, page * size + offset % size, SKIP)


@dataclass(frozen=True)
class RowNumbers:
    def values(self, rows: RowLayout) -> np.ndarray:
        return np.arange(len(rows.positions))


@dataclass(frozen=True)
class SpanStarts:
    def values(self, rows: RowLayout) -> np.ndarray:
        return rows.starts


@dataclass(frozen=True)
class RingSlots:
    """Where a row goes in its page's ring of `size` slots.

    A row that a later row of the same pass would overwrite is skipped, so that no two rows race. With pages of 8
    tokens and rings of 3, a span from position 2 to 9 gives:

        position     2  3  4  5  6  7 | 8  9
        slot         -  -  -  2  0  1 | 0  1
    """

    size: int

    def values(self, rows: RowLayout) -> np.ndarray:
        page_ends = (rows.positions // rows.page_size + 1) * rows.page_size
        is_kept = rows.positions + self.size >= np.minimum(rows.stops, page_ends)
        return np.where(is_kept, _in_ring(rows.slots, rows.page_size, self.size), SKIP)


@dataclass(frozen=True)
class PreviousRingSlots:
    """Where the token before the span is in such a ring, which may be the page before's."""

    size: int

    def values(self, rows: RowLayout) -> np.ndarray:
        return _in_ring(rows.previous_slots, rows.page_size, self.size)


@dataclass(frozen=True)
class EntrySlots:
    """In a field with a slot for each group of `ratio` tokens. Only a group's last token writes it."""

    ratio: int

    def values(self, rows: RowLayout) -> np.ndarray:
        return np.where((rows.positions + 1) % self.ratio == 0, rows.slots // self.ratio, SKIP)


@dataclass(frozen=True)
class GroupStarts:
    ratio: int

    def values(self, rows: RowLayout) -> np.ndarray:
        return rows.positions - rows.positions % self.ratio


@dataclass(frozen=True)
class LastEntries:
    """The number of the last group that is complete once the row is in, or -1."""

    ratio: int

    def values(self, rows: RowLayout) -> np.ndarray:
        return (rows.positions + 1) // self.ratio - 1
