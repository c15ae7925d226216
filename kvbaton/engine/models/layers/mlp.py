"""The dense and the mixture-of-experts feed-forward blocks."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from kvbaton.kernels.ops import ExpertTable

if TYPE_CHECKING:
    from torch import Tensor

    from kvbaton.engine.checkpoint.loader import WeightLoader
    from kvbaton.engine.distributed.group import Shard, Sharded
    from kvbaton.engine.runner.batch import Batch
    from kvbaton.kernels.ops import Matrix, Ops, Routing


@dataclass(kw_only=True)
class Mlp:
    """One shard of the inner width."""

    ops: Ops
    gate_up: Matrix
    down: Matrix
    swiglu_limit: float = math.inf

    def __call__(self, x: Tensor, residual: Tensor | None) -> Tensor:
        return self.ops.mlp(x, self.gate_up, self.down, residual, self.swiglu_limit)


@dataclass
class DenseMlp:
    shards: Sharded[Mlp]

    @property
    def first_matrix(self) -> Matrix:
        return self.shards.shards[0].gate_up

    def __call__(self, x: Tensor, residual: Tensor | None, batch: Batch) -> Tensor:
        return self.shards.sum(lambda mlp, residual: mlp(x, residual), residual)

    def run_idle_pass(self) -> None:
        """Every group has all of it."""


@dataclass(kw_only=True)
class MoeRouter:
    ops: Ops
    routing: Routing
    gate: Matrix
    bias: Tensor | None
    experts_by_token: Tensor | None = None  # with this, it only weighs the experts
    kept_experts: Tensor | None = None  # the page field that gets each row's experts

    def __call__(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each row's experts, and their weights."""
        table = None if self.experts_by_token is None else ExpertTable(batch.tokens, self.experts_by_token)
        chosen, weights = self.ops.route(self.ops.linear(x, self.gate), self.bias, self.routing, table)
        if self.kept_experts is not None:
            self.ops.write(self.kept_experts, batch.slots, chosen.view(self.kept_experts.dtype))
        elif batch.experts_to_pass_on is not None:
            batch.experts_to_pass_on.append(chosen)
        return chosen, weights


@dataclass(kw_only=True)
class ExpertStack:
    """A run of routed experts."""

    ops: Ops
    gate_up: Matrix
    down: Matrix
    swiglu_limit: float = math.inf

    def __call__(self, x: Tensor, chosen: Tensor, weights: Tensor, residual: Tensor, first: int = 0) -> Tensor:
        return self.ops.experts(x, self.gate_up, self.down, chosen, weights, residual, self.swiglu_limit, first)


class MoeShard(NamedTuple):
    """It adds its experts' outputs to that of its share of the shared expert's width."""

    experts: slice
    stack: ExpertStack | None  # None: they are dealt among the data-parallel groups
    shared: Mlp | None


class Moe:
    def __init__(
        self,
        weights: WeightLoader,
        router: MoeRouter,
        *,
        num_experts: int,
        width: int,
        load_stack: Callable[[slice], ExpertStack],
        load_shared: Callable[[Shard], Mlp | None],
    ) -> None:
        self._ops = weights.ops
        self._router = router
        self._dealt = weights.deal_experts(load_stack, width)

        def load_shard(shard: Shard) -> MoeShard:
            experts = shard.part_of(num_experts)
            return MoeShard(experts, None if self._dealt else load_stack(experts), load_shared(shard))

        self.shards = weights.group.shard(load_shard)
        reader = self.shards.shards[0].shared or self.shards.shards[0].stack
        self.first_matrix: Matrix = reader.gate_up if reader else router.gate

    def __call__(self, x: Tensor, residual: Tensor | None, batch: Batch) -> Tensor:
        chosen, weights = self._router(x, batch)
        dealt_outputs = self._dealt(x, chosen) if self._dealt else None

        def run(shard: MoeShard, residual: Tensor | None) -> Tensor:
            first, stop = shard.experts.start, shard.experts.stop
            if shard.shared:
                residual = shard.shared(x, residual)
            elif residual is None:
                residual = x.new_zeros(x.shape)
            if shard.stack:
                return shard.stack(x, chosen, weights, residual, first)
            assert dealt_outputs is not None
            outputs, places = dealt_outputs
            if len(self.shards.shards) > 1:
                places = places.masked_fill((chosen < first) | (chosen >= stop), -1)
            return self._ops.add_experts(outputs, places, weights, residual)

        return self.shards.sum(run, residual)

    def run_idle_pass(self) -> None:
        assert self._dealt is not None
        self._dealt.serve_others()
