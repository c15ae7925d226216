"""Lays out ragged batches in buffers that never move, so that a captured pass can be replayed."""

from array import array
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from torch import Tensor

from kvbaton.engine.runner.columns import SKIP, Column, RowLayout
from kvbaton.engine.runner.device import InputBuffer, SampledTokens
from kvbaton.engine.runner.lookups import LookupBuffers, TokenLookup
from kvbaton.engine.runner.page_tables import PageTables
from kvbaton.engine.runner.sequences import RunnerSequence, SequenceStep
from kvbaton.kernels.operands import Rows
from kvbaton.kernels.ops import Ops
from kvbaton.rounding import cdiv

_MAX_CAPTURES = 512  # a CPU captures every batch size that it meets. A GPU has at most about 300

# The columns that every model has. Those that a family asks for come after them.
_NUM_COLUMNS = 6
_TOKENS, _SLOTS, _PREVIOUS_ROWS, _CARRY_PAGES, _POSITIONS, _TABLE_ROWS = range(_NUM_COLUMNS)


class BatchRows(NamedTuple):
    """Lists a batch's rows. Each sequence has a span of consecutive tokens, and each token is a row."""

    sequences: list[RunnerSequence]
    starts: list[int]  # the position of each span's first token
    stops: list[int]  # one past the position of its last
    tokens: list[int]  # of all the spans in turn. Some may be placeholders from `SampledTokens`
    is_target: bool = False  # they are the target model's, so each span follows its sequence's own tokens


def rows_with_drafts(parts: list[SequenceStep]) -> BatchRows:
    """Returns the rows that the target model runs: each sequence's own tokens, then its drafts."""
    tokens: list[int] = []
    for part in parts:
        tokens += part.seq.tokens[part.start : part.stop]
        tokens += part.drafts
    return BatchRows(
        sequences=[part.seq for part in parts],
        starts=[part.start for part in parts],
        stops=[part.stop + len(part.drafts) for part in parts],
        tokens=tokens,
        is_target=True,
    )


class Batch(NamedTuple):
    """Gives a forward pass its inputs. Each tensor has one int32 for each row.

    `previous_rows` and `carry_pages` lead the MTP layer to the hidden state of the token before.
    """

    tokens: Tensor
    slots: Tensor  # the token slot that takes the row's state: page * page_size + offset
    previous_rows: Tensor  # the row before; for a sequence's first row, the row itself
    carry_pages: Tensor  # for a sequence's first row, the page whose carry comes before it; else -1
    rows: Rows
    columns: Mapping[Column, Tensor]  # those that the models asked for
    looked_up: Mapping[TokenLookup, Tensor] = MappingProxyType({})  # float32 `[rows, width]`, for the target model
    experts_to_pass_on: list[Tensor] | None = None  # an early stage gathers its routers' choices here
    # In a pass that can be captured, the `slots` that `BatchRunner` laid out, which are negative for padding.
    # A drafter that makes a batch of its own, with so many rows for each of those, passes these on.
    captured_slots: Tensor | None = None


ForwardPass = Callable[[Batch], Tensor]
Turn = Callable[[], AbstractContextManager[None]]  # no step runs inside the block


class BatchRunner:
    """Lays rows out as a `Batch`, and runs a forward pass over it.

    A pass is captured once for a batch size and a context bucket, and replayed from then on. On a
    CPU a capture is a list of kernel calls, made at its first use. On a GPU it is a CUDA graph, and
    `capture_all` makes those at start.
    """

    def __init__(
        self,
        ops: Ops,
        sampled: SampledTokens,
        *,
        max_rows: int,
        max_captured_rows: int,
        max_sequences: int,
        context_length: int,
        page_size: int,
        extra_columns: list[Column],
        smallest_context: int,
        captures: bool,
        lookups: Sequence[TokenLookup] = (),
    ) -> None:
        self.captures = captures
        self.max_captured_rows = ops.padded_batch_size(max_captured_rows)
        self._ops = ops
        self._sampled = sampled
        self._page_size = page_size
        self._smallest_context = smallest_context
        self._context_length = context_length
        self._extra_columns = extra_columns
        self._num_columns = _NUM_COLUMNS + len(extra_columns)
        max_padded_rows = ops.padded_batch_size(max_rows) or max_rows
        self._columns = InputBuffer(self._num_columns, max_padded_rows, ops.device)
        self._tokens = self._columns.tensor[_TOKENS]
        self._page_tables = PageTables(max_sequences, cdiv(context_length, page_size), ops.device)
        self._lookups = LookupBuffers(lookups, ops, sampled, max_padded_rows)
        self._captured = lru_cache(_MAX_CAPTURES)(self._capture)
        self._least_rows = 0
        self._least_context = 1
        # This row has no page, so it stores nothing. It stands at position 1, because an MTP layer has no row at 0.
        no_sequence = RunnerSequence(slot=0, serial=0, pages=[SKIP, SKIP])
        self._no_rows = BatchRows([no_sequence], starts=[1], stops=[2], tokens=[0])

    @property
    def num_captures(self) -> int:
        return self._captured.cache_info().currsize

    def pad_passes_to(self, num_rows: int, context: int) -> None:
        """Gives the passes from now on the capture that a batch of that size would have. None may be larger."""
        self._least_rows = num_rows
        self._least_context = context

    def run(self, forward: ForwardPass, rows: BatchRows) -> Tensor:
        num_padded_rows = self.num_padded_rows(rows)
        if not num_padded_rows:
            return forward(self.lay_out(rows))
        num_rows = len(rows.tokens)
        self._update_page_tables(rows)
        self._fill(rows, num_padding=num_padded_rows - num_rows)
        replay = self._captured(forward, num_padded_rows, self.captured_context(rows))
        result = replay()
        return result[:num_rows] if num_padded_rows > num_rows else result

    def run_idle(self, forward: ForwardPass, run_idle_pass: Callable[[], None]) -> None:
        """Serves the other data-parallel groups, which `run` that pass while this group has no rows for it.

        If they replay a padded capture, this group replays the same one on padding alone.
        """
        num_rows = self.num_padded_rows(self._no_rows) if self._least_rows else 0
        if num_rows:
            self._replay_on_padding(forward, num_rows, self.captured_context(self._no_rows))
        else:
            run_idle_pass()

    def close(self) -> None:
        """Frees the captured passes, which refer back to this object and keep weights in memory."""
        del self._captured

    def num_padded_rows(self, rows: BatchRows) -> int:
        """Returns the size of the capture that runs these rows, or 0 if they run without one."""
        if not self.captures:
            return 0
        num_rows = self._ops.padded_batch_size(max(len(rows.tokens), self._least_rows))
        return num_rows if num_rows <= self.max_captured_rows else 0

    def captured_context(self, rows: BatchRows) -> int:
        """Returns the context bucket of a capture. A GPU's grids ignore the context, so two will do."""
        context = self._context_bucket(rows)
        if self._ops.defers_results and context > self._smallest_context:
            return self._context_length
        return context

    def capture_all(self, max_rows_by_pass: dict[ForwardPass, int], turn: Turn) -> int:
        """Captures each pass for every batch size, and returns the count. It writes no page.

        The largest batches go first, so that the others fit in their memory.
        """
        if not self.captures:
            return 0
        longest_context = max(self._smallest_context, self._context_length)
        contexts = sorted({self._smallest_context, longest_context}, reverse=True)
        for forward, max_rows in max_rows_by_pass.items():
            sizes = {self._ops.padded_batch_size(num_rows) for num_rows in range(1, max_rows + 1)}
            for num_rows in sorted(sizes, reverse=True):
                for context in contexts:
                    with turn():
                        self._replay_on_padding(forward, num_rows, context)
        return self.num_captures

    def lay_out(self, rows: BatchRows) -> Batch:
        """Returns a batch for a pass that is not captured. The next batch overwrites this one."""
        self._update_page_tables(rows)
        self._fill(rows, num_padding=0)
        return self._batch(len(rows.tokens), self._context_bucket(rows))

    def _context_bucket(self, rows: BatchRows) -> int:
        """Rounds up the longest context. Buckets double, so there are few captures."""
        last_position = max(max(rows.stops), self._least_context) - 1
        doublings = (last_position // self._smallest_context).bit_length()
        return self._smallest_context << doublings

    def _replay_on_padding(self, forward: ForwardPass, num_rows: int, context: int) -> None:
        self._fill(self._no_rows, num_padding=num_rows - 1)
        replay = self._captured(forward, num_rows, context)
        replay()

    def _update_page_tables(self, rows: BatchRows) -> None:
        for seq in rows.sequences:
            self._page_tables.update(seq)

    def _fill(self, rows: BatchRows, num_padding: int) -> None:
        page_size = self._page_size
        tokens = rows.tokens
        cells: list[int] = []  # row after row, which numpy reads far faster than a list of rows
        row = 0
        for seq, start, stop in zip(rows.sequences, rows.starts, rows.stops, strict=True):
            pages = seq.pages
            previous_row = row
            carry_page = pages[(start - 1) // page_size] if start else SKIP
            for position in range(start, stop):
                slot = pages[position // page_size] * page_size + position % page_size
                cells += tokens[row], slot, previous_row, carry_page, position, seq.slot
                previous_row = row
                carry_page = SKIP
                row += 1
        if num_padding:  # padding repeats the last row, and stores nothing
            padding = cells[-_NUM_COLUMNS:]
            padding[_SLOTS] = SKIP
            cells += padding * num_padding
        num_rows = row + num_padding
        by_row = np.frombuffer(array("i", cells), np.int32).reshape(num_rows, _NUM_COLUMNS)
        self._columns.host[:_NUM_COLUMNS, :num_rows] = by_row.T
        if self._extra_columns:
            self._fill_extra_columns(rows, num_padding)
        if rows.is_target:
            self._lookups.fill(rows.sequences, rows.starts, rows.stops, tokens)
        self._columns.upload(self._num_columns, num_rows)
        self._sampled.resolve(self._tokens, num_rows)

    def _fill_extra_columns(self, rows: BatchRows, num_padding: int) -> None:
        page_size = self._page_size
        spans = []
        lengths = []
        for seq, start, stop in zip(rows.sequences, rows.starts, rows.stops, strict=True):
            page_index, offset = divmod(start - 1, page_size)
            previous_slot = seq.pages[page_index] * page_size + offset if start else SKIP
            spans.append((start, stop, previous_slot))
            lengths.append(stop - start)
        lengths[-1] += num_padding
        starts, stops, previous_slots = np.repeat(spans, lengths, axis=0).T
        columns = self._columns.host[:, : len(starts)]
        layout = RowLayout(
            page_size=page_size,
            positions=columns[_POSITIONS],
            slots=columns[_SLOTS],
            starts=starts,
            stops=stops,
            previous_slots=previous_slots,
        )
        for column, values in zip(self._extra_columns, columns[_NUM_COLUMNS:], strict=True):
            values[:] = column.values(layout)

    def _capture(self, forward: ForwardPass, num_rows: int, context: int) -> Callable[[], Tensor]:
        laid_out = self._batch(num_rows, context)
        batch = laid_out._replace(captured_slots=laid_out.slots)
        return self._ops.capture(lambda: forward(batch))

    def _batch(self, num_rows: int, context: int) -> Batch:
        columns = self._columns.tensor[:, :num_rows].unbind()
        return Batch(
            tokens=columns[_TOKENS],
            slots=columns[_SLOTS],
            previous_rows=columns[_PREVIOUS_ROWS],
            carry_pages=columns[_CARRY_PAGES],
            rows=Rows(columns[_POSITIONS], columns[_TABLE_ROWS], self._page_tables.tensor, context),
            columns=dict(zip(self._extra_columns, columns[_NUM_COLUMNS:], strict=True)),
            looked_up=self._lookups.first_rows(num_rows),
        )
