"""Launches the ops of a mixture of experts: routing, the experts' matmuls, and their weighted sum."""

import math

import torch
from torch import Tensor

from kvbaton.kernels.expert_tree import odd_part
from kvbaton.kernels.operands import ExpertTable, Limit, Routing, SoftLimits
from kvbaton.kernels.triton.expert_sum import combine
from kvbaton.kernels.triton.hybrid import situ
from kvbaton.kernels.triton.launch import Launcher, addend
from kvbaton.kernels.triton.linear import ExpertLists, LinearOps, Packed
from kvbaton.kernels.triton.routing import list_pairs, route
from kvbaton.kernels.triton.tiling import power_of_two, streaming
from kvbaton.rounding import cdiv

_LISTED_PAIRS = 2048  # in a program of `list_pairs`


class _Routed(Tensor):
    """These choices carry the lists that `route` made of them, which saves `experts` a launch.

    It is a tensor, so that a model can store, send and mask it. Any torch op gives a plain tensor.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    lists: ExpertLists


class ExpertOps:
    """An expert's output is rounded to `dtype`, and so is each sum of `expert_tree.py`."""

    def __init__(self, launch: Launcher, linear: LinearOps, dtype: torch.dtype) -> None:
        self._launch = launch
        self._linear = linear
        self._dtype = dtype

    def _empty_lists(self, experts: int, pairs: int) -> ExpertLists:
        return ExpertLists(
            order=self._launch.empty(experts * pairs, dtype=torch.int32),
            counts=self._launch.empty(power_of_two(experts), dtype=torch.int32),
        )

    def route(
        self, logits: Tensor, bias: Tensor | None, routing: Routing, table: ExpertTable | None = None
    ) -> tuple[Tensor, Tensor]:
        launch = self._launch
        rows, experts = logits.shape
        k = routing.experts_per_token
        chosen = launch.empty(rows, k, dtype=torch.int32)
        weights = launch.empty(rows, k)
        lists = self._empty_lists(experts, rows * k)
        columns = power_of_two(experts)
        rows_per_program = max(4, 1024 // columns)
        launch(
            route,
            (cdiv(rows, rows_per_program),),
            chosen=chosen,
            weights=weights,
            order=lists.order,
            counts=lists.counts,
            counters=launch.counters(1 + columns),
            logits=logits,
            bias=bias,
            tokens=table.tokens if table else None,
            table=table.experts if table else None,
            rows=rows,
            scale=float(routing.scale),
            EXPERTS=experts,
            CHOICES=k,
            GROUPS=routing.groups,
            KEPT_GROUPS=routing.groups_per_token,
            NORMALIZE=routing.normalize,
            SCORING=routing.scoring,
            LEADERS=min(routing.experts_per_group_score, experts // routing.groups),
            ROWS=rows_per_program,
            COLUMNS=columns,
        )
        routed = chosen.as_subclass(_Routed)
        routed.lists = lists
        return routed, weights

    def _lists(self, chosen: Tensor, experts: int) -> ExpertLists:
        """Lists the pairs of at least the first `experts` experts."""
        if isinstance(chosen, _Routed):
            return chosen.lists
        pairs = chosen.numel()
        size = power_of_two(experts)
        lists = self._empty_lists(experts, pairs)
        self._launch(
            list_pairs,
            (cdiv(pairs, _LISTED_PAIRS),),
            order=lists.order,
            counts=lists.counts,
            counters=self._launch.counters(1 + size),
            chosen=chosen.contiguous().flatten(),  # a single column of an exchange's message flattens to a strided view
            pairs=pairs,
            experts=experts,
            SIZE=size,
            CHUNK=_LISTED_PAIRS,
        )
        return lists

    def experts(
        self,
        x: Tensor,
        gate_up: Packed,
        down: Packed,
        chosen: Tensor,
        weights: Tensor,
        residual: Tensor,
        limit: Limit = math.inf,
        first: int = 0,
    ) -> Tensor:
        linear = self._linear
        rows = len(x)
        pairs = chosen.numel()
        own_experts = range(first, first + len(down.weight))
        lists = self._lists(chosen, own_experts.stop)
        operand = linear.operand(x, gate_up)
        if isinstance(limit, SoftLimits):
            gates_and_ups = self._launch.empty(pairs, gate_up.outputs)
            linear.expert_linear(gates_and_ups, operand, gate_up, lists, first=first, rows=rows)
            hidden = linear.operand(situ(self._launch, gates_and_ups, limit), down)
        else:
            hidden = linear.empty_operand(down, pairs)
            linear.expert_linear(hidden, operand, gate_up, lists, first=first, rows=rows, limit=limit)
        results = self._launch.empty(pairs, down.outputs, dtype=self._dtype)
        linear.expert_linear(results, hidden, down, lists, first=first, rows=rows)
        return self.combine(results, chosen, own_experts, weights, residual)

    def combine(self, results: Tensor, chosen: Tensor, kept: range, weights: Tensor, residual: Tensor) -> Tensor:
        """Adds the tree of the `kept` experts to the residual. `results` has a row for each choice."""
        rows, choices = chosen.shape
        width = results.shape[1]
        out = self._launch.empty_sum(residual, rows, width)
        grid, tile = streaming(rows, width)
        self._launch(
            combine,
            grid,
            out=out,
            results=results,
            chosen=chosen,
            weights=weights,
            residual=addend(residual),
            rows=rows,
            width=width,
            first=kept.start,
            stop=kept.stop,
            odd_size=odd_part(len(kept)),
            CHOICES=choices,
            **tile,
        )
        return out
