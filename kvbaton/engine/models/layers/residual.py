"""The plain pre-norm residual stream: `[rows, hidden]`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from kvbaton.engine.models.family import Activations
    from kvbaton.engine.models.layers.decoder import Block
    from kvbaton.engine.models.layers.norm import FusedRMSNorm, RMSNorm
    from kvbaton.engine.runner.batch import Batch


@dataclass
class PlainResidual:
    """Computes `x + block(norm(x))`."""

    norm: FusedRMSNorm

    def start(self, embedded: Tensor, batch: Batch) -> Tensor:
        return embedded

    def read(self, hidden: Tensor) -> Tensor:
        return self.norm(hidden)

    def __call__(self, block: Block, x: Activations, batch: Batch) -> Activations:
        normed = x.with_hidden(self.norm(x.hidden))
        return block(normed, batch, residual=x.hidden)


@dataclass
class PlainFinalNorm:
    """The final hidden state is normed already, so the head takes it as it is."""

    norm: RMSNorm

    def final_hidden(self, residual: Tensor) -> Tensor:
        return self.norm(residual)

    def head_input(self, final_hidden: Tensor) -> Tensor:
        return final_hidden
