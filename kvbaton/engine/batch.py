"""Ragged batches, in buffers that stay put so that a recorded pass can be replayed on new contents."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from torch import Tensor

from kvbaton.engine.device import Drawn, Mirror
from kvbaton.kernels.ops import Ops, Rows

_RECORDINGS = 512  # a CPU records every batch size that it meets


class Span(NamedTuple):
    """Consecutive tokens of one sequence."""

    tokens: list[int]  # or their stand-ins, from `Drawn`
    start: int
    pages: list[int]


class Batch(NamedTuple):
    tokens: Tensor
    slots: Tensor  # where each row's state goes
    previous: Tensor  # the row before, or the row itself at the start of a span
    carries: Tensor  # at the start of a span, the page whose carry comes before it; elsewhere -1
    rows: Rows


class Batcher:
    def __init__(
        self, ops: Ops, drawn: Drawn, max_rows: int, max_spans: int, context: int, page_size: int, topk: int
    ) -> None:
        self._ops, self._drawn, self._page_size, self._topk = ops, drawn, page_size, topk
        self._columns = Mirror(6, ops.recorded_rows(max_rows) or max_rows, ops.device)
        self._tokens = self._columns.tensor[0]
        self._tables = Mirror(max_spans, -(-context // page_size), ops.device)
        self._recorded = lru_cache(_RECORDINGS)(self._record)
        self.recording = True

    def _fill(self, spans: list[Span], padding: int) -> None:
        """Padding repeats the last row, and stores nothing."""
        size, tables = self._page_size, self._tables.host
        rows: list[tuple[int, ...]] = []
        for line, (tokens, start, pages) in enumerate(spans):
            tables[line, : len(pages)] = pages
            for position, token in enumerate(tokens, start):
                slot, follows = pages[position // size] * size + position % size, position > start
                carry = -1 if follows or position == 0 else pages[(position - 1) // size]
                rows.append((token, slot, len(rows) - follows, carry, position, line))
        rows += [(rows[-1][0], -1, *rows[-1][2:])] * padding
        self._columns.host[:, : len(rows)].T[:] = rows
        self._columns.send(6, len(rows))
        self._tables.send(len(spans), max(len(span.pages) for span in spans))
        self._drawn.resolve(self._tokens)

    def run(self, function: Callable[[Batch], Tensor], spans: list[Span]) -> Tensor:
        count = sum(len(span.tokens) for span in spans)
        recorded = self._ops.recorded_rows(count) if self.recording else 0
        self._fill(spans, max(0, recorded - count))
        longest = max(span.start + len(span.tokens) for span in spans)
        context = self._topk << ((longest - 1) // self._topk).bit_length()  # few distinct values, so few recordings
        if not recorded:
            return function(self._batch(count, context))
        result = self._recorded(function, recorded, context)()
        return result[:count] if recorded > count else result

    def _record(self, function: Callable[[Batch], Tensor], rows: int, context: int) -> Callable[[], Tensor]:
        batch = self._batch(rows, context)
        return self._ops.capture(lambda: function(batch))

    def _batch(self, count: int, context: int) -> Batch:
        tokens, slots, previous, carries, positions, lines = self._columns.tensor[:, :count]
        return Batch(tokens, slots, previous, carries, Rows(positions, lines, self._tables.tensor, context))
