"""Kimi Delta Attention (KDA), a recurrent token mixer whose state is a matrix for each head.

Each page holds one state, which lags by up to `LAG` tokens, and rings with the inputs that cover the lag.
A draft is therefore never folded into a state that a later step goes on from, and nothing is rolled back.
docs/design/recurrent-state.md has the design.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from kvbaton.engine.runner import columns
from kvbaton.kernels.operands import Matrix, NormParams
from kvbaton.kernels.ops import Ops
from kvbaton.kernels.recurrence import TAPS, DeltaInputs, DeltaPages, DeltaWeights, Spans

if TYPE_CHECKING:
    from torch import Tensor

    from kvbaton.engine.distributed.group import Sharded
    from kvbaton.engine.models.family import Activations
    from kvbaton.engine.runner.batch import Batch

LAG = 8  # a pending token and its drafts
RING_SLOTS = LAG + TAPS - 1  # the first token that a state lacks is filtered with those before it


@dataclass(frozen=True)
class SavePositions:
    """Gives the position at which each row's page takes the state, before that token is folded in.

    The state stays `LAG` rows behind the span's end, since those rows may be drafts, unless they were
    committed by an earlier pass. It also stays as far behind the page's end. So a full page has the same
    state however it was made.
    """

    def values(self, rows: columns.RowLayout) -> np.ndarray:
        page_starts = rows.positions - rows.positions % rows.page_size
        committed = np.maximum(rows.starts, rows.stops - LAG)
        positions = np.clip(committed, page_starts, page_starts + rows.page_size - LAG)
        return np.where(rows.slots >= 0, positions, columns.SKIP)


_SPAN_COLUMNS = (columns.SpanFirstRows(), columns.SpanStarts(), columns.SpanStops(), SavePositions())


def batch_columns() -> list[columns.Column]:
    return [*_SPAN_COLUMNS, columns.RingSlots(RING_SLOTS)]


@dataclass(kw_only=True)
class KdaHeads:
    """One tensor-parallel shard of a layer's heads, with their part of the page."""

    qkvb: Matrix
    forget_up: Matrix
    gate: Matrix  # takes the low-rank gate if the layer has one, and else the layer's input
    weights: DeltaWeights
    pages: DeltaPages
    out: Matrix


@dataclass(kw_only=True)
class KdaAttention:
    ops: Ops
    rank: int  # of the forget projection, and of the gate's if that has a low rank
    has_low_rank_gate: bool
    down: Matrix  # gives the low-rank forget logits and any low-rank gate, side by side
    out_norm: NormParams
    heads: Sharded[KdaHeads]

    @property
    def input_matrix(self) -> Matrix:
        return self.heads.first.qkvb

    def __call__(self, x: Activations, batch: Batch, residual: Tensor | None) -> Activations:
        ops = self.ops
        low_rank = ops.linear(x.hidden, self.down)
        gate_input = low_rank[:, self.rank :] if self.has_low_rank_gate else x.hidden

        def mix(heads: KdaHeads, residual: Tensor | None) -> Tensor:
            recalled = self._recur(heads, x.hidden, low_rank, batch)  # [rows, heads, head_dim]
            gated = ops.gate_heads(recalled, ops.linear(gate_input, heads.gate), self.out_norm)
            return ops.linear(gated, heads.out, residual)  # [rows, hidden]

        return x.with_hidden(self.heads.sum(mix, residual))

    def write_cache(self, x: Tensor, batch: Batch) -> None:
        raise AssertionError("only an MTP layer is asked, and none is recurrent: its one-row passes would fold drafts")

    def _recur(self, heads: KdaHeads, x: Tensor, low_rank: Tensor, batch: Batch) -> Tensor:
        ops = self.ops
        inputs = DeltaInputs(ops.linear(x, heads.qkvb), ops.linear(low_rank[:, : self.rank], heads.forget_up))
        spans = Spans(*(batch.columns[column] for column in _SPAN_COLUMNS))
        recalled = ops.delta_rule(inputs, heads.weights, heads.pages, batch.rows, spans)
        # The rings are written last: a long chunk's last inputs replace those that its first rows need.
        for ring, rows in zip(heads.pages.rings, inputs, strict=True):
            ops.write(ring, batch.columns[columns.RingSlots(RING_SLOTS)], rows)
        return recalled
