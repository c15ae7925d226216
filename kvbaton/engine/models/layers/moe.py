"""The mixture-of-experts (MoE) feed-forward block."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from kvbaton.kernels.operands import ExpertTable

if TYPE_CHECKING:
    from torch import Tensor

    from kvbaton.engine.distributed.experts import ExpertParallel
    from kvbaton.engine.distributed.group import Sharded
    from kvbaton.engine.models.family import Activations
    from kvbaton.engine.models.layers.mlp import MlpShard
    from kvbaton.engine.runner.batch import Batch
    from kvbaton.kernels.operands import Limit, Matrix, Routing
    from kvbaton.kernels.ops import Ops


@dataclass(kw_only=True)
class MoeRouter:
    ops: Ops
    routing: Routing
    gate: Matrix
    bias: Tensor | None
    experts_by_token: Tensor | None  # if set, this picks the experts, and the gate only weighs them
    routed_experts_field: Tensor | None  # if set, this page field keeps each row's experts

    def __call__(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns each row's experts and their weights, both `[rows, experts_per_token]`."""
        table = None
        if self.experts_by_token is not None:
            table = ExpertTable(batch.tokens, self.experts_by_token)
        logits = self.ops.linear(x, self.gate)  # [rows, experts]
        chosen, weights = self.ops.route(logits, self.bias, self.routing, table)

        field = self.routed_experts_field
        if field is not None:
            self.ops.write(field, batch.slots, chosen.view(field.dtype))
        elif batch.experts_to_pass_on is not None:
            batch.experts_to_pass_on.append(chosen)
        return chosen, weights


@dataclass(kw_only=True)
class ExpertStack:
    """The weights of a range of routed experts."""

    ops: Ops
    gate_up: Matrix
    down: Matrix
    swiglu_limit: Limit

    def __call__(
        self,
        x: Tensor,
        chosen: Tensor,
        weights: Tensor,
        residual: Tensor,
        first_expert: int = 0,
    ) -> Tensor:
        return self.ops.experts(
            x,
            self.gate_up,
            self.down,
            chosen,
            weights,
            residual,
            self.swiglu_limit,
            first_expert,
        )


class MoeShard(NamedTuple):
    """One tensor-parallel shard: whole routed experts, and a part of the shared expert's width."""

    experts: slice
    stack: ExpertStack | None  # None with expert parallelism, which holds the weights instead
    shared: MlpShard | None


@dataclass(kw_only=True)
class Moe:
    """Computes `shared(x) + sum(weight * expert(x))` over each row's chosen experts."""

    ops: Ops
    router: MoeRouter
    shards: Sharded[MoeShard]
    expert_parallel: ExpertParallel | None

    @property
    def input_matrix(self) -> Matrix:
        mlp = self.shards.first.shared or self.shards.first.stack
        return mlp.gate_up if mlp else self.router.gate

    def __call__(self, x: Activations, batch: Batch, residual: Tensor | None) -> Activations:
        chosen, weights = self.router(x.hidden, batch)
        return x.with_hidden(self.run_experts(x.hidden, chosen, weights, batch, residual))

    def run_experts(
        self, hidden: Tensor, chosen: Tensor, weights: Tensor, batch: Batch, residual: Tensor | None
    ) -> Tensor:
        routed = self.expert_parallel(hidden, chosen, weights, batch) if self.expert_parallel else None

        def run_shard(shard: MoeShard, residual: Tensor | None) -> Tensor:
            if shard.shared:
                residual = shard.shared(hidden, residual)
            elif residual is None:
                residual = hidden.new_zeros(hidden.shape)
            if shard.stack:
                return shard.stack(hidden, chosen, weights, residual, shard.experts.start)
            assert routed is not None
            return routed.add_to(residual, shard.experts)

        return self.shards.sum(run_shard, residual)

    def run_idle_pass(self) -> None:
        assert self.expert_parallel is not None
        self.expert_parallel.run_idle_pass()
