"""Expert parallelism: a layer's experts are spread over the data-parallel groups.

On CPUs, a row travels to each of its experts by all-to-all. Only the expert's own output comes back,
unweighted and in float32. The row's owner adds those outputs up in the order that a single rank
would use, so the bits do not depend on where an expert is. `even_exchange.py` has the GPUs' way.

Every group's rows may choose the same rank's experts. So the rows travel in *rounds*, in each of
which a rank receives a bounded number, and its memory does not follow the routing.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from kvbaton.engine.distributed.mesh import Axis
from kvbaton.engine.distributed.parallel_sizes import ROUND_ROWS
from kvbaton.engine.runner.batch import Batch
from kvbaton.kernels.operands import Matrix
from kvbaton.kernels.ops import HostOps
from kvbaton.rounding import cdiv


class Experts(Protocol):
    """The weights of a range of routed experts."""

    @property
    def gate_up(self) -> Matrix:
        """The stack that reads the rows."""

    def __call__(self, x: Tensor, chosen: Tensor, weights: Tensor, residual: Tensor, first_expert: int = 0) -> Tensor:
        """Returns the residual plus the weighted outputs of those chosen experts that are in the range."""


class RoutedOutputs(Protocol):
    """Holds what the groups' experts have made of this group's rows."""

    def add_to(self, residual: Tensor, experts: slice) -> Tensor:
        """Returns what a stack of one tensor-parallel shard's experts would have returned."""


class ExpertParallel(Protocol):
    """Runs one tensor-parallel rank's share of a layer's experts.

    The rank with that number in each data-parallel group loads a range of those experts. All
    these ranks must call in every pass, if only with `run_idle_pass`.
    """

    def __call__(self, x: Tensor, chosen: Tensor, weights: Tensor, batch: Batch) -> RoutedOutputs: ...

    def run_idle_pass(self) -> None:
        """Runs this rank's experts for the other groups, when its own group has no rows."""


def divide_experts(experts: range, num_groups: int) -> list[range]:
    edges = [group * len(experts) // num_groups for group in range(num_groups + 1)]
    return [experts[start:stop] for start, stop in pairwise(edges)]


@dataclass(kw_only=True)
class _ChoiceOutputs:
    ops: HostOps
    rank_experts: range
    chosen: Tensor
    weights: Tensor
    outputs: Tensor  # [rows * experts_per_token, hidden], of which only the first rows are filled
    # [rows, experts_per_token]: which row of `outputs` each chosen expert gave. It is -1 for an
    # expert that belongs to another tensor-parallel rank.
    output_rows: Tensor

    def add_to(self, residual: Tensor, experts: slice) -> Tensor:
        output_rows = self.output_rows
        if experts.stop - experts.start < len(self.rank_experts):  # the rank's other shards keep their own sums
            in_other_shard = (self.chosen < experts.start) | (self.chosen >= experts.stop)
            output_rows = output_rows.masked_fill(in_other_shard, -1)
        return self.ops.add_experts(self.outputs, output_rows, self.weights, residual)


class RoutedExchange:
    """Implements `ExpertParallel` on the host. It sends a row only where it is needed, so its sizes vary."""

    def __init__(
        self,
        ops: HostOps,
        data_parallel: Axis,
        experts: range,
        hidden_size: int,
        load_experts: Callable[[slice], Experts],
    ) -> None:
        self._ops = ops
        self._data_parallel = data_parallel
        self._hidden_size = hidden_size
        self._experts = experts
        self._first_expert = experts.start
        self._num_experts = len(experts)
        # These ranges count from `_first_expert`.
        ranges = divide_experts(range(len(experts)), data_parallel.size)
        self._experts_by_group = [slice(each.start, each.stop) for each in ranges]
        own = self._experts_by_group[data_parallel.rank]
        self._own_experts = own
        self._run_experts = load_experts(slice(experts.start + own.start, experts.start + own.stop))

    def __call__(self, x: Tensor, chosen: Tensor, weights: Tensor, batch: Batch) -> _ChoiceOutputs:
        outputs = self._ops.empty(chosen.numel(), self._hidden_size)
        output_rows = self._ops.empty(*chosen.shape, dtype=torch.int32)
        self._ops.call(self._fetch_outputs, x, chosen, outputs, output_rows)
        return _ChoiceOutputs(
            ops=self._ops,
            rank_experts=self._experts,
            chosen=chosen,
            weights=weights,
            outputs=outputs,
            output_rows=output_rows,
        )

    def run_idle_pass(self) -> None:
        no_rows = torch.empty(0, self._hidden_size)
        for counts in self._plan_rounds(np.zeros(self._num_experts, np.int64)):
            self._exchange(no_rows, counts)

    def _fetch_outputs(
        self,
        x: Tensor,
        chosen: Tensor,
        outputs: Tensor,
        output_rows: Tensor,
    ) -> None:
        # A *choice* is one expert of one row, and is numbered as in the flattened `chosen`.
        experts = chosen.numpy().ravel() - self._first_expert
        choices = np.flatnonzero((experts >= 0) & (experts < self._num_experts))
        choices = choices[experts[choices].argsort(kind="stable")]
        rows_per_expert = np.bincount(experts[choices], minlength=self._num_experts)
        rounds = self._plan_rounds(rows_per_expert)
        first_of_expert = rows_per_expert.cumsum() - rows_per_expert
        round_by_choice = (np.arange(len(choices)) - first_of_expert[experts[choices]]) % len(rounds)

        row_by_choice = np.full(len(experts), -1)
        start = 0
        for number, counts in enumerate(rounds):
            sent = choices[round_by_choice == number]
            stop = start + len(sent)
            outputs[start:stop] = self._exchange(x[torch.from_numpy(sent // chosen.shape[1])], counts)
            row_by_choice[sent] = np.arange(start, stop)
            start = stop
        output_rows.copy_(torch.from_numpy(row_by_choice.reshape(chosen.shape)))

    def _plan_rounds(self, rows_per_expert: np.ndarray) -> list[np.ndarray]:
        """Returns how many rows each group sends to each expert in each round. Every group makes the same plan.

        A group deals its rows for an expert to the rounds in turn.
        """
        own_counts = torch.from_numpy(rows_per_expert[None].astype(np.int32))
        counts = self._data_parallel.all_gather(own_counts).numpy()  # [groups, experts]
        totals = counts.sum(0)
        most_received = max(int(totals[experts].sum()) for experts in self._experts_by_group)
        num_rounds = max(1, cdiv(most_received, ROUND_ROWS))
        return [(counts + num_rounds - 1 - number) // num_rounds for number in range(num_rounds)]

    def _exchange(self, rows: Tensor, counts: np.ndarray) -> Tensor:
        """Sends one round's `rows`, which are sorted by expert, and returns their outputs in the same order."""
        groups = self._data_parallel
        own_counts = counts[:, self._own_experts]
        num_sent = [int(counts[groups.rank, experts].sum()) for experts in self._experts_by_group]
        num_received = own_counts.sum(1).tolist()
        received = groups.all_to_all(rows, num_sent, num_received)

        # The rows arrive group by group, and each group's rows are sorted by expert.
        num_groups, num_own_experts = own_counts.shape
        expert_by_row = np.tile(np.arange(num_own_experts), num_groups).repeat(own_counts.ravel())
        outputs = self._run(received, expert_by_row) if len(received) else received
        return groups.all_to_all(outputs, num_received, num_sent)

    def _run(self, rows: Tensor, expert_by_row: np.ndarray) -> Tensor:
        chosen = torch.from_numpy(expert_by_row.astype(np.int32)).view(-1, 1)
        # A weight of 1 and a residual of -0 keep an output's bits. Adding +0 would change a -0.
        weights = rows.new_ones(len(rows), 1)
        residual = torch.full_like(rows, -0.0)
        return self._run_experts(rows, chosen, weights, residual)
