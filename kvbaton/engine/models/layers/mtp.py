"""The multi-token prediction (MTP) layer, and the writer of its state in the pages.

The layer's row at position j is `f(hidden[j-1], token[j])`, so a page never depends on a token
after its end. Each page keeps a *carry*, the final hidden state of its last committed token, from
which the next pass goes on. Position 0 has no hidden state before it, and so has no row.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from kvbaton.engine.models.family import Activations
from kvbaton.engine.models.layers.hyper_connections import join_streams

if TYPE_CHECKING:
    from torch import Tensor

    from kvbaton.engine.models.layers.decoder import DecoderLayer, FinalNorm
    from kvbaton.engine.models.layers.norm import RMSNorm
    from kvbaton.engine.runner.batch import Batch
    from kvbaton.kernels.operands import Matrix
    from kvbaton.kernels.ops import Ops


class MtpProjection(Protocol):
    def __call__(self, embedded: Tensor, previous_hidden: Tensor, batch: Batch) -> Tensor:
        """Makes the MTP layer's residual stream from each token and the hidden state before it."""


@dataclass(kw_only=True)
class ConcatProjection:
    """Computes `W [norm(embedded), norm(previous_hidden)]`, as DeepSeek-V3 does."""

    ops: Ops
    embedding_norm: RMSNorm
    hidden_norm: RMSNorm
    projection: Matrix

    def __call__(self, embedded: Tensor, previous_hidden: Tensor, batch: Batch) -> Tensor:
        num_rows, width = embedded.shape
        both = self.ops.empty(num_rows, 2 * width)
        self.embedding_norm(embedded, out=both[:, :width])
        self.hidden_norm(previous_hidden, out=both[:, width:])
        return self.ops.linear(both, self.projection)


@dataclass(kw_only=True)
class PerStreamProjection:
    """Computes `E norm(embedded) + H norm(stream)` for each stream of hyper-connections."""

    ops: Ops
    embedding_norm: RMSNorm
    embedding_projection: Matrix
    hidden_norm: RMSNorm
    hidden_projection: Matrix

    def __call__(self, embedded: Tensor, previous_hidden: Tensor, batch: Batch) -> Tensor:
        ops = self.ops
        width = embedded.shape[1]
        token = ops.linear(self.embedding_norm(embedded), self.embedding_projection)
        normed = self.hidden_norm(
            previous_hidden.unflatten(1, (-1, width)),
        )  # [rows, streams, hidden]
        streams = [ops.linear(stream, self.hidden_projection, token) for stream in normed.unbind(1)]
        return join_streams(ops, streams, batch)


@dataclass(kw_only=True)
class MtpDecoderLayer:
    """One more decoder layer, which predicts the token after the next."""

    projection: MtpProjection
    layer: DecoderLayer
    final_norm: FinalNorm
    carry: Tensor  # the page field: [pages, 1, width of the final hidden state]

    def forward(self, embedded: Tensor, previous_hidden: Tensor, batch: Batch) -> Tensor:
        x = Activations(self.projection(embedded, previous_hidden, batch))
        x = self.layer(x, batch)
        return self.final_norm.final_hidden(x.hidden)

    def run_idle_pass(self) -> None:
        self.layer.mlp.run_idle_pass()


@dataclass
class MtpStateWriter:
    """Keeps an MTP layer's keys and carries true to the target model, whether or not it drafts."""

    ops: Ops
    mtp: MtpDecoderLayer

    def observe(self, embedded: Tensor, hidden: Tensor, batch: Batch) -> None:
        """Writes the layer's keys from true hidden states. Position 0 gets unread filler."""
        x = self.mtp.projection(embedded, self._previous_hidden(hidden, batch), batch)
        self.mtp.layer.write_cache(x, batch)

    def commit(self, pages: Tensor, hidden: Tensor) -> None:
        self.ops.write(self.mtp.carry, pages, hidden)

    def _previous_hidden(self, hidden: Tensor, batch: Batch) -> Tensor:
        """Gives each row the row before it, or a page's carry if it is its sequence's first row."""
        shifted = self.ops.read(hidden[:, None], batch.previous_rows)
        return self.ops.read(self.mtp.carry, batch.carry_pages, out=shifted)
