"""Kimi K3's feed-forward block, whose routed experts work on a narrower copy of the hidden state."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

    from kvbaton.engine.distributed.group import Sharded
    from kvbaton.engine.models.family import Activations
    from kvbaton.engine.models.layers.mlp import MlpShard
    from kvbaton.engine.models.layers.moe import Moe
    from kvbaton.engine.models.layers.norm import RMSNorm
    from kvbaton.engine.runner.batch import Batch
    from kvbaton.kernels.operands import Matrix
    from kvbaton.kernels.ops import Ops


class LatentMoeShard(NamedTuple):
    """One tensor-parallel shard: some of the latent's channels, and a part of the shared expert's width."""

    channels: slice
    up: Matrix
    shared: MlpShard | None


@dataclass(kw_only=True)
class LatentMoe:
    """Computes `shared(x) + up(norm(sum(weight * expert(down(x)))))`. The router sees `x` itself."""

    ops: Ops
    down: Matrix
    routed: Moe  # which has no shared expert
    zeros: Tensor  # [1, latent], from which the experts' sum starts
    norm: RMSNorm
    shards: Sharded[LatentMoeShard]

    @property
    def input_matrix(self) -> Matrix:
        return self.down

    def __call__(self, x: Activations, batch: Batch, residual: Tensor | None) -> Activations:
        hidden = x.hidden
        chosen, weights = self.routed.router(hidden, batch)
        latent = self.ops.linear(hidden, self.down)
        zeros = self.zeros.expand(len(hidden), -1)
        mixed = self.norm(self.routed.run_experts(latent, chosen, weights, batch, zeros))

        def run_shard(shard: LatentMoeShard, residual: Tensor | None) -> Tensor:
            if shard.shared:
                residual = shard.shared(hidden, residual)
            return self.ops.linear(mixed[:, shard.channels], shard.up, residual)

        return x.with_hidden(self.shards.sum(run_shard, residual))

    def run_idle_pass(self) -> None:
        self.routed.run_idle_pass()
