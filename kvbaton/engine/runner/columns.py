"""Extra int32 columns of a batch, which address page fields that lack a slot for each token.

A *column* has a value for each row of the batch. A family lists the columns that it needs, and the
host fills them for every pass. A layer looks one up in `batch.columns` by an equal object, so
layers with the same settings share a column. Imports no torch.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

SKIP = -1  # ops neither read nor write a negative slot


class RowLayout(NamedTuple):
    """Where each row of a batch stands. A row's *span* is its sequence's rows in this pass."""

    page_size: int
    positions: np.ndarray
    slots: np.ndarray  # page * page_size + offset
    starts: np.ndarray  # the span's first position
    stops: np.ndarray  # one past the span's last position
    previous_slots: np.ndarray  # the slot of the token before the span


class Column(Hashable, Protocol):
    def values(self, rows: RowLayout) -> np.ndarray: ...


def _in_ring(slots: np.ndarray, page_size: int, size: int) -> np.ndarray:
    page, offset = np.divmod(slots, page_size)
    return np.where(slots >= 0, page * size + offset % size, SKIP)


@dataclass(frozen=True)
class RowNumbers:
    """Numbers the rows, so that `ops.read` and `ops.write` can copy them."""

    def values(self, rows: RowLayout) -> np.ndarray:
        return np.arange(len(rows.positions))


@dataclass(frozen=True)
class SpanStarts:
    """Gives the first position of each row's span."""

    def values(self, rows: RowLayout) -> np.ndarray:
        return rows.starts


@dataclass(frozen=True)
class SpanStops:
    """Gives the position after the last of each row's span."""

    def values(self, rows: RowLayout) -> np.ndarray:
        return rows.stops


@dataclass(frozen=True)
class SpanFirstRows:
    """Lists the first row of each span, and is `SKIP` from there on. Padding belongs to no span."""

    def values(self, rows: RowLayout) -> np.ndarray:
        (first_rows,) = np.nonzero((rows.positions == rows.starts) & (rows.slots >= 0))
        values = np.full(len(rows.positions), SKIP)
        values[: len(first_rows)] = first_rows
        return values


@dataclass(frozen=True)
class RingSlots:
    """Gives the slot that each row writes in its page's ring buffer of `size` slots.

    A row that a later row of the same pass would overwrite is skipped, so that no two rows race.
    With pages of 8 tokens and rings of 3, a span from position 2 to 9 gives:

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
    """Gives the ring slot of the token before each row's span, which may be in the page before."""

    size: int

    def values(self, rows: RowLayout) -> np.ndarray:
        return _in_ring(rows.previous_slots, rows.page_size, self.size)


@dataclass(frozen=True)
class EntrySlots:
    """Gives the slot that each row writes in a field of entries.

    An *entry* stands for a run of `ratio` tokens, and only the last of those writes it. The runs
    begin `lead` tokens before the multiples of `ratio`.
    """

    ratio: int
    lead: int = 0

    def values(self, rows: RowLayout) -> np.ndarray:
        ends_run = (rows.positions + 1 + self.lead) % self.ratio == 0
        return np.where(ends_run, rows.slots // self.ratio, SKIP)


@dataclass(frozen=True)
class EntryStarts:
    """Gives the first position of each row's run of `ratio` tokens."""

    ratio: int

    def values(self, rows: RowLayout) -> np.ndarray:
        return rows.positions - rows.positions % self.ratio


@dataclass(frozen=True)
class LastEntries:
    """Gives the number of the last entry that each row can see, which is -1 if there is none."""

    ratio: int
    lead: int = 0

    def values(self, rows: RowLayout) -> np.ndarray:
        return (rows.positions + 1 + self.lead) // self.ratio - 1
