"""RMS norm, alone or fused with the work that follows it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvbaton.kernels.operands import NormParams

if TYPE_CHECKING:
    from torch import Tensor

    from kvbaton.kernels.operands import CacheWrite, Matrix
    from kvbaton.kernels.ops import Ops


@dataclass
class RMSNorm:
    ops: Ops
    weight: Tensor
    eps: float

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        return self.ops.norm(x, self.weight, self.eps, out=out)


@dataclass
class FusedRMSNorm:
    """An RMS norm whose output goes on to a known matrix, and must not be changed on the way.

    A GPU then rounds the rows to that matrix's type in the norm's own launch, and does any cache
    writes in that launch too. Builders pair a norm with its matrix, so layers need not.
    """

    unfused: RMSNorm
    next_matrix: Matrix

    def __call__(self, x: Tensor, cache_writes: Sequence[CacheWrite] = ()) -> Tensor:
        norm = self.unfused
        params = NormParams(norm.weight, norm.eps)
        return norm.ops.norm_for(x, params, self.next_matrix, cache_writes)
