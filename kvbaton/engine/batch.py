"""Ragged batches, in buffers that stay put so that a recorded pass can be replayed on new contents."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from kvbaton.kernels.ops import Ops, Rows

_RECORDED_ROWS = 64  # past this, the arithmetic hides Python's cost


class Span(NamedTuple):
    """Consecutive tokens of one sequence."""

    tokens: list[int]
    start: int
    pages: list[int]


class Batch(NamedTuple):
    tokens: Tensor
    slots: Tensor  # where each row's state goes
    previous: Tensor  # the row before, or the row itself at the start of a span
    carries: Tensor  # at the start of a span, the page whose carry comes before it; elsewhere -1
    rows: Rows


class Batcher:
    def __init__(self, ops: Ops, max_rows: int, max_spans: int, context: int, page_size: int, topk: int) -> None:
        self._ops, self._page_size, self._topk = ops, page_size, topk
        self._columns = torch.zeros(6, max_rows, dtype=torch.int32)
        self._tables = torch.zeros(max_spans, -(-context // page_size), dtype=torch.int32)
        self._recorded: dict[tuple[Callable[[Batch], Tensor], int, int], Callable[[], Tensor]] = {}

    def run(self, function: Callable[[Batch], Tensor], spans: list[Span]) -> Tensor:
        size, tables = self._page_size, self._tables.numpy()
        rows: list[tuple[int, ...]] = []
        for line, (tokens, start, pages) in enumerate(spans):
            tables[line, : len(pages)] = pages
            for position, token in enumerate(tokens, start):
                slot, follows = pages[position // size] * size + position % size, position > start
                carry = -1 if follows or position == 0 else pages[(position - 1) // size]
                rows.append((token, slot, len(rows) - follows, carry, position, line))
        self._columns.numpy()[:, : len(rows)].T[:] = rows
        longest = max(span.start + len(span.tokens) for span in spans)
        context = self._topk << ((longest - 1) // self._topk).bit_length()  # few distinct values, so few recordings
        if len(rows) > _RECORDED_ROWS:
            return function(self._batch(len(rows), context))
        key = (function, len(rows), context)
        if key not in self._recorded:
            batch = self._batch(len(rows), context)
            self._recorded[key] = self._ops.capture(lambda: function(batch))
        return self._recorded[key]()

    def _batch(self, count: int, context: int) -> Batch:
        tokens, slots, previous, carries, positions, lines = self._columns[:, :count]
        return Batch(tokens, slots, previous, carries, Rows(positions, lines, self._tables, context))
