"""The decoder layer of every family, and the protocols of its parts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch import Tensor

    from kvbaton.engine.models.family import Activations
    from kvbaton.engine.runner.batch import Batch
    from kvbaton.kernels.operands import Matrix


class Block(Protocol):
    """Half of a decoder layer: its token mixer, or its MLP."""

    @property
    def input_matrix(self) -> Matrix:
        """The matrix that reads the block's input, with which a builder fuses the block's norm."""

    def __call__(self, x: Activations, batch: Batch, residual: Tensor | None) -> Activations:
        """Returns `x` with `residual + block(x.hidden)` as its hidden state: `[rows, hidden]`.

        The block adds the residual itself, because its last matmul does that at no cost.
        """


class TokenMixer(Block, Protocol):
    """The block in which a token sees earlier tokens. It keeps all its state in page fields."""

    def write_cache(self, x: Tensor, batch: Batch) -> None:
        """Writes the state that a call would write, and computes no output."""


class FeedForward(Block, Protocol):
    """The block that transforms each token by itself."""

    def run_idle_pass(self) -> None:
        """Runs this rank's experts for the other data-parallel groups, when its own has no rows."""


class Residual(Protocol):
    """How one block reads the residual stream, and how the block's output joins that stream."""

    def start(self, embedded: Tensor, batch: Batch) -> Tensor:
        """Turns embeddings into a residual stream. Only the model's first block is asked."""

    def read(self, hidden: Tensor) -> Tensor:
        """Returns the block's normed input, for a pass that does not need the block's output."""

    def __call__(self, block: Block, x: Activations, batch: Batch) -> Activations:
        """Runs the block, and returns the residual stream after it."""


class FinalNorm(Protocol):
    """Leads from the residual stream to the output head, in two steps.

    The *final hidden state* lies between them. A pass returns it, and an MTP layer goes on from it.
    """

    def final_hidden(self, residual: Tensor) -> Tensor: ...

    def head_input(self, final_hidden: Tensor) -> Tensor: ...


@dataclass(kw_only=True)
class DecoderLayer:
    attention_residual: Residual
    attention: TokenMixer
    mlp_residual: Residual
    mlp: FeedForward

    def __call__(self, x: Activations, batch: Batch) -> Activations:
        x = self.attention_residual(self.attention, x, batch)  # x + attention(norm(x))
        return self.mlp_residual(self.mlp, x, batch)  # x + mlp(norm(x))

    def write_cache(self, hidden: Tensor, batch: Batch) -> None:
        """Writes the layer's page fields, and computes no output."""
        self.attention.write_cache(self.attention_residual.read(hidden), batch)
