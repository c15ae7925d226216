"""Builds the ops that a GPU fuses from the plain ops that they consist of."""

import math
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kvbaton.kernels.operands import Cache, CacheWrite, Joined, Limit, Matrix, NormParams, Rotation, Rows
from kvbaton.kernels.ops import Ops


class UnfusedOps(Ops):
    """The backends on the host derive from this class, since a launch costs them next to nothing."""

    defers_results = False
    captures_collectives = False
    pool_is_on_host = True

    @abstractmethod
    def swiglu(self, x: Tensor, limit: Limit = math.inf) -> Tensor:
        """Applies the activation of `mlp` to rows of `[gate, up]`."""

    def join(self, matrices: Sequence[Matrix]) -> Matrix:
        return Joined(tuple(matrices)) if len(matrices) > 1 else matrices[0]

    def norm_for(self, x: Tensor, norm_params: NormParams, matrix: Matrix, stores: Sequence[CacheWrite] = ()) -> Tensor:
        for store in stores:
            self.store(store.cache, store.slots, store.x, store.norm_params, store.rotation)
        return self.norm(x, norm_params.weight, norm_params.eps, norm_params.bias)

    def mlp(self, x: Tensor, gate_up: Matrix, down: Matrix, residual: Tensor | None, limit: Limit = math.inf) -> Tensor:
        return self.linear(self.swiglu(self.linear(x, gate_up), limit), down, residual)

    def join_heads(self, x: Tensor, by_head: Matrix, joint: Matrix, residual: Tensor | None) -> Tensor:
        return self.linear(self.linear(x, by_head).flatten(1), joint, residual)

    def attend_to_all(
        self,
        query: tuple[Tensor, Tensor],
        cache: tuple[Cache, Cache],
        rows: Rows,
        first: int,
        scale: float,
        rotation: Rotation | None = None,
    ) -> Tensor:
        return self.attend(query, cache, rows, first, None, scale, rotation)

    def rotate_query(self, query: Tensor, rotation: Rotation | None) -> None:
        if rotation:
            rotated = query[..., : rotation.table.shape[1]]
            self.rope(rotated, rotation.positions, rotation.table, rotation.interleaved)

    def lowest_kept(self, logits: Tensor, filters: Tensor) -> Tensor:
        rows = zip(logits, filters.tolist(), strict=True)
        return torch.tensor([_lowest_kept(row, *row_filters) for row, row_filters in rows])


def _lowest_kept(logits: Tensor, temperature: float, top_k: float, top_p: float, min_p: float) -> float:
    if not top_k and top_p >= 1 and not min_p:
        return -math.inf
    ranked = np.sort(logits.numpy())[::-1].astype(np.float64)
    k = min(int(top_k) or len(ranked), len(ranked))
    ranked = ranked[ranked >= ranked[k - 1]]
    weights = np.exp((ranked - ranked[0]) / temperature)
    weight_before = weights.cumsum() - weights
    within_top_p = (weight_before < top_p * weights.sum()) | (top_p >= 1)
    return float(ranked[within_top_p & (weights >= min_p)][-1])
