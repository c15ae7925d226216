"""Ragged batches, in buffers that stay put, so that a recorded pass can be replayed on new contents."""

from array import array
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from torch import Tensor

from kvbaton.engine.runner.columns import SKIP, Column, RowLayout
from kvbaton.engine.runner.device import InputBuffer, SampledTokens
from kvbaton.engine.runner.page_tables import PageTables
from kvbaton.kernels.ops import Ops, Rows
from kvbaton.rounding import cdiv

_MAX_RECORDINGS = 512  # a CPU records every batch size that it meets. A GPU has at most about 300
_NUM_COLUMNS = 6  # that every model has


class SequenceRows(NamedTuple):
    """Consecutive tokens of one sequence. Each is a row of the batch."""

    tokens: list[int]  # or placeholders, from `SampledTokens`
    start: int  # the first one's position
    pages: list[int]  # a list that no other sequence of the batch has


class Batch(NamedTuple):
    """An int32 for each row. `previous_rows` and `carry_pages` lead the MTP layer to the token before's state."""

    tokens: Tensor
    slots: Tensor  # where the row's state goes: page * page_size + offset
    previous_rows: Tensor  # the row before; for a sequence's first row, the row itself
    carry_pages: Tensor  # for a sequence's first row, the page whose carry comes before it; otherwise -1
    rows: Rows
    columns: Mapping[Column, Tensor]  # those that the models asked for
    experts_to_pass_on: list[Tensor] | None = None  # a stage before the last gathers its routers' choices here


ForwardPass = Callable[[Batch], Tensor]


def _count_rows(sequences: list[SequenceRows]) -> int:
    return sum([len(seq.tokens) for seq in sequences])


class BatchRunner:
    """Lays sequences out as a `Batch`, and runs a pass over it.

    A pass is recorded for a batch size and a context bucket, and replayed from then on. On a CPU that is a list of
    kernel calls, made at its first use. On a GPU it is a CUDA graph, and `record_all` makes them at start.
    """

    def __init__(
        self,
        ops: Ops,
        sampled: SampledTokens,
        *,
        max_rows: int,
        max_recorded_rows: int,
        max_sequences: int,
        context_length: int,
        page_size: int,
        extra_columns: list[Column],
        smallest_context: int,
        recording: bool,
    ) -> None:
        self.recording = recording
        self._ops = ops
        self._sampled = sampled
        self._page_size = page_size
        self._smallest_context = smallest_context
        self._context_length = context_length
        self.max_recorded_rows = ops.recorded_rows(max_recorded_rows)
        self._extra_columns = extra_columns
        self._num_columns = _NUM_COLUMNS + len(extra_columns)
        self._columns = InputBuffer(self._num_columns, ops.recorded_rows(max_rows) or max_rows, ops.device)
        self._tokens = self._columns.tensor[0]
        self._page_tables = PageTables(max_sequences, cdiv(context_length, page_size), ops.device)
        self._recorded = lru_cache(_MAX_RECORDINGS)(self._record)

    def run(self, forward: ForwardPass, sequences: list[SequenceRows]) -> Tensor:
        num_rows = _count_rows(sequences)
        num_recorded_rows = self._padded(num_rows)
        if not num_recorded_rows:
            return forward(self.lay_out(sequences))
        self._fill(sequences, num_padding=num_recorded_rows - num_rows)
        result = self._recorded(forward, num_recorded_rows, self.recorded_context(sequences))()
        return result[:num_rows] if num_recorded_rows > num_rows else result

    def close(self) -> None:
        """Frees the recorded passes, which refer back to this runner and keep their weights in memory."""
        del self._recorded

    def num_recorded_rows(self, sequences: list[SequenceRows]) -> int:
        """With padding. It is 0 for a batch that is not recorded."""
        return self._padded(_count_rows(sequences))

    def _padded(self, num_rows: int) -> int:
        num_rows = self._ops.recorded_rows(num_rows) if self.recording else 0
        return num_rows if num_rows <= self.max_recorded_rows else 0

    def recorded_context(self, sequences: list[SequenceRows]) -> int:
        """A GPU's grids do not follow the context, so there two buckets will do."""
        context = self._context_bucket(sequences)
        return self._context_length if self._sampled.on_device and context > self._smallest_context else context

    def record_all(self, passes: list[tuple[ForwardPass, int]]) -> int:
        """Each pass, for every batch of up to that many rows. Returns how many that makes. Overwrites page 0.

        The largest go first, so that the others fit in their memory.
        """
        contexts = sorted({self._smallest_context, max(self._smallest_context, self._context_length)}, reverse=True)
        for forward, most_rows in passes if self.recording else ():
            for num_rows in sorted(set(map(self._ops.recorded_rows, range(1, most_rows + 1))), reverse=True):
                self._fill([SequenceRows([0], 1, [0] * cdiv(2, self._page_size))], num_padding=num_rows - 1)
                for context in contexts:
                    self._recorded(forward, num_rows, context)()
        return self._recorded.cache_info().currsize

    def lay_out(self, sequences: list[SequenceRows]) -> Batch:
        """For a pass that is not recorded. The batch is good until the next one."""
        self._fill(sequences, num_padding=0)
        return self._batch(_count_rows(sequences), self._context_bucket(sequences))

    def _context_bucket(self, sequences: list[SequenceRows]) -> int:
        """Buckets double, so there are few of them and few recordings."""
        longest = max([start + len(tokens) for tokens, start, _ in sequences])
        doublings = ((longest - 1) // self._smallest_context).bit_length()
        return self._smallest_context << doublings

    def _fill(self, sequences: list[SequenceRows], num_padding: int) -> None:
        page_size, num_rows = self._page_size, 0
        cells: list[int] = []  # row after row, which numpy reads far faster than a list of rows
        lines = self._page_tables.place([seq.pages for seq in sequences])
        for line, (tokens, position, pages) in zip(lines, sequences, strict=True):
            previous_row = num_rows
            carry_page = pages[(position - 1) // page_size] if position else SKIP
            for token in tokens:
                slot = pages[position // page_size] * page_size + position % page_size
                cells += token, slot, previous_row, carry_page, position, line
                previous_row, carry_page, position, num_rows = num_rows, SKIP, position + 1, num_rows + 1
        last_token, _, *last_rest = cells[-_NUM_COLUMNS:]
        cells += [last_token, SKIP, *last_rest] * num_padding  # padding repeats the last row, and stores nothing
        num_rows += num_padding
        self._columns.host[:_NUM_COLUMNS, :num_rows] = np.reshape(array("i", cells), (num_rows, _NUM_COLUMNS)).T
        if self._extra_columns:
            self._fill_extra_columns(sequences, num_rows, num_padding)
        self._columns.upload(self._num_columns, num_rows)
        self._sampled.resolve(self._tokens, num_rows)

    def _fill_extra_columns(self, sequences: list[SequenceRows], num_rows: int, num_padding: int) -> None:
        page_size, spans = self._page_size, []
        for tokens, start, pages in sequences:
            page_index, offset = divmod(start - 1, page_size)
            spans.append((start, start + len(tokens), pages[page_index] * page_size + offset if start else SKIP))
        lengths = [len(seq.tokens) for seq in sequences]
        lengths[-1] += num_padding
        _, slots, _, _, positions, _, *extras = self._columns.host[:, :num_rows]
        placement = RowLayout(page_size, positions, slots, *np.repeat(spans, lengths, axis=0).T)
        for column, values in zip(self._extra_columns, extras, strict=True):
            values[:] = column.values(placement)

    def _record(self, forward: ForwardPass, num_rows: int, context: int) -> Callable[[], Tensor]:
        batch = self._batch(num_rows, context)
        return self._ops.capture(lambda: forward(batch))

    def _batch(self, num_rows: int, context: int) -> Batch:
        tokens, slots, previous_rows, carry_pages, positions, lines, *extras = self._columns.tensor[:, :num_rows]
        rows = Rows(positions, lines, self._page_tables.tensor, context)
        return Batch(
            tokens, slots, previous_rows, carry_pages, rows, dict(zip(self._extra_columns, extras, strict=True))
        )
