"""RMS norm."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvbaton.kernels.ops import NormParams

if TYPE_CHECKING:
    from torch import Tensor

    from kvbaton.kernels.ops import CacheWrite, Matrix, Ops


@dataclass
class RMSNorm:
    ops: Ops
    weight: Tensor
    eps: float

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        return self.ops.norm(x, self.weight, self.eps, out=out)

    def before(self, matrix: Matrix, x: Tensor, stores: Sequence[CacheWrite] = ()) -> Tensor:
        """A GPU rounds the rows for that matrix, and does those stores, in the same launch."""
        return self.ops.norm_for(x, NormParams(self.weight, self.eps), matrix, stores)
