"""Expert parallelism: a layer's experts are dealt among the groups, and rows travel to them by all-to-all.

Only an expert's own output comes back, unweighted and in float32. The row's owner adds those up in the order that one
rank does, so the bits do not depend on where an expert is.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from kvbaton.engine.distributed.mesh import Axis
from kvbaton.engine.runner.device import upload
from kvbaton.kernels.ops import Ops

if TYPE_CHECKING:
    from kvbaton.engine.models.layers.mlp import ExpertStack


class DealtExperts:
    """Those of one layer and one tensor-parallel rank. That rank of each group loads a run of them."""

    def __init__(
        self, ops: Ops, groups: Axis, experts: slice, width: int, load: Callable[[slice], ExpertStack]
    ) -> None:
        self._ops = ops
        self._groups = groups
        self._first, self._count = experts.start, experts.stop - experts.start
        self._width = width
        edges = [group * self._count // groups.size for group in range(groups.size + 1)]
        self._runs = [slice(start, stop) for start, stop in pairwise(edges)]
        self._own_run = self._runs[groups.rank]
        self._stack = load(slice(self._first + self._own_run.start, self._first + self._own_run.stop))

    def __call__(self, x: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs of the rows' experts, and for each choice which output is its, or -1 if it is another rank's."""
        outputs = self._ops.empty(chosen.numel(), self._width)
        places = self._ops.empty(*chosen.shape, dtype=torch.int32)
        self._ops.call(self._fetch_outputs, x, chosen, outputs, places)
        return outputs, places

    def serve_others(self) -> None:
        """In a pass for which this group has no rows."""
        self._exchange(torch.empty(0, self._width, device=self._ops.device), np.zeros(self._count, np.int64))

    def _fetch_outputs(self, x: Tensor, chosen: Tensor, outputs: Tensor, places: Tensor) -> None:
        experts = chosen.cpu().numpy().ravel() - self._first
        choices = np.flatnonzero((experts >= 0) & (experts < self._count))
        choices = choices[experts[choices].argsort(kind="stable")]
        rows = x[upload(choices // chosen.shape[1], x.device)]
        outputs[: len(rows)] = self._exchange(rows, np.bincount(experts[choices], minlength=self._count))
        by_choice = np.full(len(experts), -1)
        by_choice[choices] = np.arange(len(choices))
        places.copy_(upload(by_choice.reshape(chosen.shape), x.device))

    def _exchange(self, rows: Tensor, rows_per_expert: np.ndarray) -> Tensor:
        """`rows` are sorted by expert, and so are their outputs."""
        counts = self._groups.all_gather(upload(rows_per_expert[None], rows.device)).cpu().numpy()  # [groups, experts]
        own_counts = counts[:, self._own_run]
        num_sent = [int(rows_per_expert[run].sum()) for run in self._runs]
        num_received = own_counts.sum(1).tolist()
        received = self._groups.all_to_all(rows, num_sent, num_received)
        num_groups, num_own = own_counts.shape
        experts = np.tile(np.arange(num_own), num_groups).repeat(own_counts.ravel())
        outputs = self._run(received, experts) if len(received) else received
        return self._groups.all_to_all(outputs, num_received, num_sent)

    def _run(self, rows: Tensor, experts: np.ndarray) -> Tensor:
        chosen = upload(experts[:, None], rows.device)
        # Times 1, plus -0, leaves every bit of an output as it is. Plus 0 would change a -0.
        return self._stack(rows, chosen, rows.new_ones(len(rows), 1), torch.full_like(rows, -0.0))
