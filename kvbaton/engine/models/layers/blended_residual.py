"""Kimi K3's residual stream, which its publisher calls attention residuals: `[rows, vectors * hidden]`.

The last vector is a running sum of the blocks' outputs, and starts as the embedding. Every few layers
it is frozen, and a new sum starts beside it. A block's input is a blend of all the vectors. None of
this outlives a pass.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvbaton.engine.runner.columns import RowNumbers

if TYPE_CHECKING:
    from torch import Tensor

    from kvbaton.engine.models.family import Activations
    from kvbaton.engine.models.layers.decoder import Block
    from kvbaton.engine.models.layers.norm import FusedRMSNorm, RMSNorm
    from kvbaton.engine.runner.batch import Batch
    from kvbaton.kernels.ops import Ops


@dataclass
class Blend:
    ops: Ops
    query: Tensor  # [hidden], which scores each vector
    eps: float

    def __call__(self, stream: Tensor) -> Tensor:
        return self.ops.blend(stream.unflatten(1, (-1, len(self.query))), self.query, self.eps)


@dataclass(kw_only=True)
class BlendedResidual:
    ops: Ops
    blend: Blend
    norm: FusedRMSNorm
    starts_a_sum: bool  # whether the block's output starts a new running sum

    def start(self, embedded: Tensor, batch: Batch) -> Tensor:
        return embedded

    def read(self, hidden: Tensor) -> Tensor:
        return self.norm(self.blend(hidden))

    def __call__(self, block: Block, x: Activations, batch: Batch) -> Activations:
        """Overwrites the running sum, so that the frozen vectors are copied only when one is added."""
        ops = self.ops
        width = len(self.blend.query)
        rows = batch.columns[RowNumbers()]
        stream = x.hidden
        result = block(x.with_hidden(self.read(stream)), batch, None if self.starts_a_sum else stream[:, -width:])
        if self.starts_a_sum:
            stream = ops.empty(len(stream), stream.shape[1] + width)
            ops.write(stream[:, None, :-width], rows, x.hidden)
        ops.write(stream[:, None, -width:], rows, result.hidden)
        return result.with_hidden(stream)


@dataclass
class BlendedFinalNorm:
    blend: Blend
    norm: RMSNorm

    def final_hidden(self, residual: Tensor) -> Tensor:
        return self.norm(self.blend(residual))

    def head_input(self, final_hidden: Tensor) -> Tensor:
        return final_hidden
