"""The ops that a GPU fuses, as the plain ops that they are made of."""

import math
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kvbaton.kernels.ops import CacheWrite, Matrix, NormParams, Ops, Rotation


class UnfusedOps(Ops):
    """For backends on the host, where a launch costs next to nothing."""

    defers_results = False
    records_collectives = False
    pool_is_on_host = True

    @abstractmethod
    def swiglu(self, x: Tensor, limit: float = math.inf) -> Tensor:
        """For rows of `[gate, up]`."""

    def norm_for(self, x: Tensor, norming: NormParams, matrix: Matrix, stores: Sequence[CacheWrite] = ()) -> Tensor:
        for store in stores:
            self.store(*store)
        return self.norm(x, *norming)

    def mlp(self, x: Tensor, gate_up: Matrix, down: Matrix, residual: Tensor | None, limit: float = math.inf) -> Tensor:
        return self.linear(self.swiglu(self.linear(x, gate_up), limit), down, residual)

    def join_heads(self, x: Tensor, by_head: Matrix, joint: Matrix, residual: Tensor | None) -> Tensor:
        return self.linear(self.linear(x, by_head).flatten(1), joint, residual)

    def rotate_query(self, query: Tensor, rotation: Rotation | None) -> None:
        if rotation:
            self.rope(query[..., : rotation.table.shape[1]], *rotation)

    def lowest_kept(self, logits: Tensor, filters: Tensor) -> Tensor:
        return torch.tensor([_lowest_kept(row, *line) for row, line in zip(logits, filters.tolist(), strict=True)])


def _lowest_kept(logits: Tensor, temperature: float, top_k: float, top_p: float, min_p: float) -> float:
    if not top_k and top_p >= 1 and not min_p:
        return -math.inf
    ranked = np.sort(logits.numpy())[::-1].astype(np.float64)
    ranked = ranked[ranked >= ranked[min(int(top_k) or len(ranked), len(ranked)) - 1]]
    weights = np.exp((ranked - ranked[0]) / temperature)
    within_top_p = (weights.cumsum() - weights < top_p * weights.sum()) | (top_p >= 1)
    return float(ranked[within_top_p & (weights >= min_p)][-1])
