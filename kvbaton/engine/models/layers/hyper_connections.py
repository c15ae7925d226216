"""Layers whose residual is several streams, side by side in a row: `[rows, streams * hidden]`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvbaton.engine.models.layers.decoder import previous_hidden_states
from kvbaton.engine.runner.columns import RowNumbers

if TYPE_CHECKING:
    from torch import Tensor

    from kvbaton.engine.models.layers.mlp import Moe
    from kvbaton.engine.models.layers.norm import RMSNorm
    from kvbaton.engine.models.layers.windowed_attention import WindowedAttention
    from kvbaton.engine.runner.batch import Batch
    from kvbaton.kernels.ops import Matrix, Ops


def join_streams(ops: Ops, streams: Sequence[Tensor], batch: Batch) -> Tensor:
    """`torch.cat`, by an op that can be recorded."""
    num_rows, width = streams[0].shape
    joined = ops.empty(num_rows, len(streams) * width)
    for stream, part in zip(streams, joined.split(width, 1), strict=True):
        ops.read(stream[:, None], batch.columns[RowNumbers()], out=part)
    return joined


@dataclass(kw_only=True)
class HyperConnection:
    """Takes the place of a block's pre-norm and residual sum. The streams themselves decide how they are mixed."""

    ops: Ops
    num_streams: int
    streams_norm: RMSNorm
    gates: Matrix  # to a logit for reading each stream, then (but for a head) those that `mix_streams` takes
    norm: RMSNorm
    iterations: int
    eps: float

    def read(self, streams: Tensor) -> Tensor:
        """The block's normed input."""
        return self.norm(self._collapse(streams)[0])

    def __call__(self, streams: Tensor, first_matrix: Matrix, block: Callable[[Tensor], Tensor]) -> Tensor:
        x, logits = self._collapse(streams)
        x = self.norm.before(first_matrix, x)
        return self.ops.mix_streams(self._split(streams), block(x), logits, self.iterations, self.eps).flatten(1)

    def _collapse(self, streams: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.ops.linear(self.streams_norm(streams), self.gates)
        x = self.ops.collapse_streams(self._split(streams), logits[:, : self.num_streams], self.eps)
        return x, logits[:, self.num_streams :]

    def _split(self, streams: Tensor) -> Tensor:
        return streams.unflatten(1, (self.num_streams, -1))


@dataclass(kw_only=True)
class HyperDecoderLayer:
    attention_connection: HyperConnection
    attention: WindowedAttention
    moe_connection: HyperConnection
    moe: Moe

    def __call__(self, streams: Tensor, batch: Batch) -> Tensor:
        streams = self.attention_connection(streams, self.attention.down, lambda x: self.attention(x, batch))
        return self.moe_connection(streams, self.moe.first_matrix, lambda x: self.moe(x, None, batch))


@dataclass(kw_only=True)
class HyperMtpLayer:
    """As `MtpDecoderLayer`, but its hidden state is all the streams, before a head collapses them."""

    ops: Ops
    embedding_norm: RMSNorm
    embedding_projection: Matrix
    hidden_norm: RMSNorm
    hidden_projection: Matrix
    layer: HyperDecoderLayer
    head: HyperConnection
    carry: Tensor

    def forward(self, embedded: Tensor, previous_hidden: Tensor, batch: Batch) -> Tensor:
        return self.layer(self._combine(embedded, previous_hidden, batch), batch)

    def run_idle_pass(self) -> None:
        self.layer.moe.run_idle_pass()

    def store(self, embedded: Tensor, hidden: Tensor, batch: Batch) -> None:
        """Write its keys from the target model's true streams. Slot 0 gets filler that nothing reads."""
        streams = self._combine(embedded, previous_hidden_states(self.ops, hidden, self.carry, batch), batch)
        self.layer.attention.store(self.layer.attention_connection.read(streams), batch)

    def _combine(self, embedded: Tensor, previous_hidden: Tensor, batch: Batch) -> Tensor:
        token = self.ops.linear(self.embedding_norm(embedded), self.embedding_projection)
        normed = self.hidden_norm(previous_hidden.unflatten(1, (-1, embedded.shape[1])))
        streams = [self.ops.linear(stream, self.hidden_projection, residual=token) for stream in normed.unbind(1)]
        return join_streams(self.ops, streams, batch)
