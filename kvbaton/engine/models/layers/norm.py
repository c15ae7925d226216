"""RMS norm."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from kvbaton.kernels.ops import Ops


@dataclass
class RMSNorm:
    ops: Ops
    weight: Tensor
    eps: float

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        return self.ops.norm(x, self.weight, self.eps, out=out)
