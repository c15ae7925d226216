"""Hyper-connections: a residual of several streams, side by side in `[rows, streams * hidden]`.

The streams themselves decide, through learned gates, how a block reads them and writes them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvbaton.engine.runner.columns import RowNumbers

if TYPE_CHECKING:
    from torch import Tensor

    from kvbaton.engine.models.family import Activations
    from kvbaton.engine.models.layers.decoder import Block
    from kvbaton.engine.models.layers.norm import FusedRMSNorm, RMSNorm
    from kvbaton.engine.runner.batch import Batch
    from kvbaton.kernels.operands import Matrix
    from kvbaton.kernels.ops import Ops


def join_streams(ops: Ops, streams: Sequence[Tensor], batch: Batch) -> Tensor:
    """Does `torch.cat(streams, 1)` with an op, so that the pass can be captured."""
    num_rows, width = streams[0].shape
    joined = ops.empty(num_rows, len(streams) * width)
    for stream, part in zip(streams, joined.split(width, 1), strict=True):
        ops.read(stream[:, None], batch.columns[RowNumbers()], out=part)
    return joined


@dataclass(kw_only=True)
class StreamGates:
    """Weighs the streams, to collapse them into a block's input and to mix in its output."""

    ops: Ops
    num_streams: int
    norm: RMSNorm
    projection: Matrix  # gives a logit for reading each stream, then any logits for `mix`
    sinkhorn_iterations: int
    eps: float

    def logits(self, streams: Tensor) -> Tensor:
        return self.ops.linear(self.norm(streams), self.projection)

    def collapse(self, streams: Tensor, logits: Tensor) -> Tensor:
        """Returns the weighted sum of the streams: `[rows, hidden]`."""
        read_logits = logits[:, : self.num_streams]
        return self.ops.collapse_streams(self._split(streams), read_logits, self.eps)

    def mix(self, streams: Tensor, update: Tensor, logits: Tensor) -> Tensor:
        """Returns new streams, each a blend of the old streams plus a share of `update`."""
        mix_logits = logits[:, self.num_streams :]
        mixed = self.ops.mix_streams(
            self._split(streams),
            update,
            mix_logits,
            self.sinkhorn_iterations,
            self.eps,
        )
        return mixed.flatten(1)

    def _split(self, streams: Tensor) -> Tensor:
        return streams.unflatten(1, (self.num_streams, -1))  # [rows, streams, hidden]


@dataclass
class HyperResidual:
    """Computes `mix(streams, block(norm(collapse(streams))))`."""

    gates: StreamGates
    norm: FusedRMSNorm

    def start(self, embedded: Tensor, batch: Batch) -> Tensor:
        """Starts every stream as a copy of the embedding."""
        return join_streams(self.gates.ops, [embedded] * self.gates.num_streams, batch)

    def read(self, hidden: Tensor) -> Tensor:
        return self.norm.unfused(self.gates.collapse(hidden, self.gates.logits(hidden)))

    def __call__(self, block: Block, x: Activations, batch: Batch) -> Activations:
        streams = x.hidden  # [rows, streams * hidden]
        logits = self.gates.logits(streams)
        normed = self.norm(self.gates.collapse(streams, logits))  # [rows, hidden]
        output = block(x.with_hidden(normed), batch, residual=None)
        return output.with_hidden(self.gates.mix(streams, output.hidden, logits))


@dataclass
class LaggingHyperResidual(HyperResidual):
    """Collapses the streams with the logits of the block before, and passes its own on to the next.

    The first block reads stream 0. The last block collapses its own result, which leaves one plain stream.
    """

    is_last: bool

    def read(self, hidden: Tensor) -> Tensor:
        raise NotImplementedError("only an MTP layer is asked, and no model with lagging weights has one")

    def __call__(self, block: Block, x: Activations, batch: Batch) -> Activations:
        gates = self.gates
        streams = x.hidden  # [rows, streams * hidden]
        logits = gates.logits(streams)
        if x.read_logits is None:
            collapsed = streams.chunk(gates.num_streams, 1)[0]
        else:
            collapsed = gates.collapse(streams, x.read_logits)
        output = block(x.with_hidden(self.norm(collapsed)), batch, residual=None)
        mixed = gates.mix(streams, output.hidden, logits)
        if self.is_last:
            return output._replace(hidden=gates.collapse(mixed, logits), read_logits=None)
        return output._replace(hidden=mixed, read_logits=logits[:, : gates.num_streams])


class StreamMean:
    """Averages the streams, by collapsing them with logits whose sigmoids are `1 / num_streams`."""

    def __init__(self, ops: Ops, num_streams: int) -> None:
        self._ops = ops
        self._logits = ops.empty(1, num_streams).fill_(-math.log(num_streams - 1))

    def __call__(self, streams: Tensor) -> Tensor:
        logits = self._logits.expand(len(streams), -1)
        return self._ops.collapse_streams(streams.unflatten(1, (logits.shape[1], -1)), logits, 0.0)


@dataclass
class MeanFinalNorm:
    """The final hidden state is the norm of the streams' mean."""

    mean: StreamMean
    norm: RMSNorm

    def final_hidden(self, residual: Tensor) -> Tensor:
        return self.norm(self.mean(residual))

    def head_input(self, final_hidden: Tensor) -> Tensor:
        return final_hidden


@dataclass
class HyperFinalNorm:
    """The final hidden state is all the streams, because the MTP layer goes on from them all."""

    gates: StreamGates
    norm: RMSNorm

    def final_hidden(self, residual: Tensor) -> Tensor:
        return residual

    def head_input(self, final_hidden: Tensor) -> Tensor:
        return self.norm(self.gates.collapse(final_hidden, self.gates.logits(final_hidden)))
