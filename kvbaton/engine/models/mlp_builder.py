"""Loads the feed-forward blocks of any family, dense or MoE. Imports no torch."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from kvbaton.engine.models.layers.mlp import DenseMlp, MlpShard
from kvbaton.engine.models.layers.moe import ExpertStack, Moe, MoeRouter, MoeShard

if TYPE_CHECKING:
    from torch import Tensor

    from kvbaton.engine.cache.pool import ModelFields
    from kvbaton.engine.checkpoint.loader import WeightLoader
    from kvbaton.engine.distributed.group import Shard
    from kvbaton.engine.models.routed_experts import RoutedExperts
    from kvbaton.kernels.operands import Limit, Routing


class MlpModules(NamedTuple):
    """What a family's checkpoints call the three matrices of an MLP."""

    gate: str
    up: str
    down: str


MLP_MODULES = MlpModules(gate="gate_proj", up="up_proj", down="down_proj")


@dataclass(kw_only=True)
class MlpBuilder:
    """Loads MLPs. An MoE block's modules must be `gate`, `experts.N` and `shared_experts`."""

    weights: WeightLoader
    fields: ModelFields
    modules: MlpModules
    hidden_size: int
    num_experts: int
    has_shared_expert: bool
    routing: Routing
    routed_experts: RoutedExperts
    swiglu_limit: Limit = math.inf
    expert_modules: MlpModules | None = None  # if a routed expert's have other names

    def dense(self, prefix: str) -> DenseMlp:
        return DenseMlp(self.weights.group.shard(partial(self.mlp_shard, prefix)))

    def moe(
        self,
        prefix: str,
        layer: int,
        router_bias: Tensor | None,
        experts_by_token: Tensor | None = None,
    ) -> Moe:
        weights = self.weights
        router = MoeRouter(
            ops=weights.ops,
            routing=self.routing,
            # The gate stays in float32, since rounding it would change which experts are chosen.
            gate=weights.float32_linear(f"{prefix}.gate"),
            bias=router_bias,
            experts_by_token=experts_by_token,
            routed_experts_field=self.routed_experts.columns_of(layer, self.fields),
        )
        expert_parallel = weights.group.spread_experts(
            weights.ops,
            weights.data_parallel,
            self.num_experts,
            self.hidden_size,
            self.routing.experts_per_token,
            load_experts=partial(self._expert_stack, prefix),
        )

        def load_shard(shard: Shard) -> MoeShard:
            experts = shard.part_of(self.num_experts)
            stack = None if expert_parallel else self._expert_stack(prefix, experts)
            shared = None
            if self.has_shared_expert:
                shared = self.mlp_shard(f"{prefix}.shared_experts", shard)
            return MoeShard(experts, stack, shared)

        shards = weights.group.shard(load_shard)
        return Moe(ops=weights.ops, router=router, shards=shards, expert_parallel=expert_parallel)

    def mlp_shard(self, prefix: str, shard: Shard) -> MlpShard:
        gate, up, down = (f"{prefix}.{module}" for module in self.modules)
        return MlpShard(
            ops=self.weights.ops,
            gate_up=self.weights.linear(gate, up, outputs=shard),
            down=self.weights.linear(down, inputs=shard),
            swiglu_limit=self.swiglu_limit,
        )

    def _expert_stack(self, prefix: str, experts: slice) -> ExpertStack:
        load = partial(self.weights.experts, f"{prefix}.experts", experts)
        modules = self.expert_modules or self.modules
        return ExpertStack(
            ops=self.weights.ops,
            gate_up=load(modules.gate, modules.up),
            down=load(modules.down),
            swiglu_limit=self.swiglu_limit,
        )
