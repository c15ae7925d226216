"""A pre-norm decoder layer, and the MTP layer that DeepSeek-V3 introduced around one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvbaton.engine.models.family import Activations

if TYPE_CHECKING:
    from torch import Tensor

    from kvbaton.engine.models.layers.mla import MlaAttention
    from kvbaton.engine.models.layers.mlp import DenseMlp, Moe
    from kvbaton.engine.models.layers.norm import RMSNorm
    from kvbaton.engine.runner.batch import Batch
    from kvbaton.kernels.ops import Matrix, Ops


@dataclass(kw_only=True)
class DecoderLayer:
    attention_norm: RMSNorm
    attention: MlaAttention
    mlp_norm: RMSNorm
    mlp: DenseMlp | Moe

    def __call__(self, activations: Activations, batch: Batch) -> Activations:
        x = activations.hidden
        x, selected = self.attention(self.attention_norm.before(self.attention.down, x), x, batch, activations.selected)
        return Activations(self.mlp(self.mlp_norm.before(self.mlp.first_matrix, x), x, batch), selected)


def previous_hidden_states(ops: Ops, hidden: Tensor, carry: Tensor, batch: Batch) -> Tensor:
    """For each row, that of the token before: the row before's, or a page's carry."""
    return ops.read(carry, batch.carry_pages, out=ops.read(hidden[:, None], batch.previous_rows))


@dataclass(kw_only=True)
class MtpDecoderLayer:
    """Its row at slot j is f(hidden[j-1], token[j]), so a page never depends on a token after its end."""

    ops: Ops
    embedding_norm: RMSNorm
    hidden_norm: RMSNorm
    projection: Matrix  # of those two, side by side
    layer: DecoderLayer
    final_norm: RMSNorm
    carry: Tensor

    def forward(self, embedded: Tensor, previous_hidden: Tensor, batch: Batch) -> Tensor:
        activations = Activations(self._combine(embedded, previous_hidden))
        return self.final_norm(self.layer(activations, batch).hidden)

    def run_idle_pass(self) -> None:
        self.layer.mlp.run_idle_pass()

    def store(self, embedded: Tensor, hidden: Tensor, batch: Batch) -> None:
        """Write its keys from the target model's true hidden states. Slot 0 gets filler that nothing reads."""
        x = self._combine(embedded, previous_hidden_states(self.ops, hidden, self.carry, batch))
        attention = self.layer.attention
        attention.store(self.layer.attention_norm.before(attention.down, x), batch)

    def _combine(self, embedded: Tensor, previous_hidden: Tensor) -> Tensor:
        num_rows, width = embedded.shape
        both = self.ops.empty(num_rows, 2 * width)
        self.embedding_norm(embedded, out=both[:, :width])
        self.hidden_norm(previous_hidden, out=both[:, width:])
        return self.ops.linear(both, self.projection)
