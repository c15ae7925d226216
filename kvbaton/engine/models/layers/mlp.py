"""The dense feed-forward block."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from kvbaton.engine.distributed.group import Sharded
    from kvbaton.engine.models.family import Activations
    from kvbaton.engine.runner.batch import Batch
    from kvbaton.kernels.operands import Limit, Matrix
    from kvbaton.kernels.ops import Ops


@dataclass(kw_only=True)
class MlpShard:
    """Computes `down(silu(gate(x)) * up(x))` for one tensor-parallel shard of the inner width."""

    ops: Ops
    gate_up: Matrix
    down: Matrix
    swiglu_limit: Limit  # `gate(x)` and `up(x)` are clamped to this

    def __call__(self, x: Tensor, residual: Tensor | None) -> Tensor:
        return self.ops.mlp(x, self.gate_up, self.down, residual, self.swiglu_limit)


@dataclass
class DenseMlp:
    shards: Sharded[MlpShard]

    @property
    def input_matrix(self) -> Matrix:
        return self.shards.first.gate_up

    def __call__(self, x: Activations, batch: Batch, residual: Tensor | None) -> Activations:
        output = self.shards.sum(lambda mlp, residual: mlp(x.hidden, residual), residual)
        return x.with_hidden(output)

    def run_idle_pass(self) -> None:
        """Does nothing, since every data-parallel group has the whole block."""
