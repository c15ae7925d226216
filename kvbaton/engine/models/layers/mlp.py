"""The dense and the mixture-of-experts feed-forward blocks."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvbaton.kernels.ops import ExpertTable

if TYPE_CHECKING:
    from torch import Tensor

    from kvbaton.engine.batch import Batch
    from kvbaton.kernels.ops import Matrix, Ops, Routing


@dataclass(kw_only=True)
class Mlp:
    """One shard of the inner width."""

    ops: Ops
    gate_up: Matrix
    down: Matrix
    swiglu_limit: float = math.inf

    def __call__(self, x: Tensor, residual: Tensor | None, batch: Batch) -> Tensor:
        inner = self.ops.swiglu(self.ops.linear(x, self.gate_up), self.swiglu_limit)
        return self.ops.linear(inner, self.down, residual)


@dataclass(kw_only=True)
class Moe:
    """One shard of the routed experts, and of the shared expert's width. Every shard routes every row."""

    ops: Ops
    routing: Routing
    router: Matrix
    router_bias: Tensor | None
    first_expert: int
    gate_up: Matrix  # a stack, from `first_expert` on
    down: Matrix
    shared: Mlp | None
    swiglu_limit: float = math.inf
    experts_by_token: Tensor | None = None  # with this, the router only weighs the experts
    kept_experts: Tensor | None = None  # the page field that gets each row's experts

    def __call__(self, x: Tensor, residual: Tensor | None, batch: Batch) -> Tensor:
        table = None if self.experts_by_token is None else ExpertTable(batch.tokens, self.experts_by_token)
        chosen, weights = self.ops.route(self.ops.linear(x, self.router), self.router_bias, self.routing, table)
        if self.kept_experts is not None:
            self.ops.write(self.kept_experts, batch.slots, chosen.view(self.kept_experts.dtype))
        if self.first_expert:
            chosen = chosen - self.first_expert
        if self.shared:
            residual = self.shared(x, residual, batch)
        elif residual is None:
            residual = x.new_zeros(x.shape)
        return self.ops.experts(x, self.gate_up, self.down, chosen, weights, residual, self.swiglu_limit)
