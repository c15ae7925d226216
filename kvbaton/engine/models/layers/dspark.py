"""DSpark, the block drafter of DeepSeek-V4 and V4.1: a few window-only layers, and a Markov head.

The layers never run over committed tokens. Their window keys are instead projected from *taps*, the
target model's residual streams at a few layers. So a key depends only on the tokens up to its own,
and nothing is left to commit after sampling.

A draft is one pass over a *block*: the pending token, and then noise tokens. Every row sees the
same stored keys, and all the rows of its block. The pass writes no page.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from kvbaton.engine.models.family import Activations, BlockWindows
from kvbaton.engine.models.layers.hyper_connections import StreamMean, join_streams
from kvbaton.engine.models.layers.windowed_attention import WindowedAttention
from kvbaton.engine.runner.columns import RowNumbers
from kvbaton.kernels.operands import Cache, Entries, Matrix, Scaled, Window
from kvbaton.kernels.ops import Ops

if TYPE_CHECKING:
    from torch import Tensor

    from kvbaton.engine.models.layers.compressed_keys import KeyCache
    from kvbaton.engine.models.layers.decoder import Block, DecoderLayer, FinalNorm, Residual
    from kvbaton.engine.models.layers.norm import RMSNorm
    from kvbaton.engine.models.layers.vocabulary import Embedding, OutputHead
    from kvbaton.engine.runner.batch import Batch


@dataclass(kw_only=True)
class TappedResidual:
    """A target model's `Residual` that also appends the mean of its streams to `Activations.taps`."""

    ops: Ops
    residual: Residual
    taps_input: bool  # or else its output
    mean: StreamMean

    def start(self, embedded: Tensor, batch: Batch) -> Tensor:
        return self.residual.start(embedded, batch)

    def read(self, hidden: Tensor) -> Tensor:
        return self.residual.read(hidden)

    def __call__(self, block: Block, x: Activations, batch: Batch) -> Activations:
        if self.taps_input:
            return self.residual(block, self._tap(x, batch), batch)
        return self._tap(self.residual(block, x, batch), batch)

    def _tap(self, x: Activations, batch: Batch) -> Activations:
        mean = self.mean(x.hidden)
        if x.taps is None:
            return x._replace(taps=mean)
        earlier = x.taps.split(mean.shape[1], 1)
        return x._replace(taps=join_streams(self.ops, [*earlier, mean], batch))


@dataclass
class _BlockAttention:
    """Stands in for a draft layer's attention during one pass."""

    attention: WindowedAttention
    windows: BlockWindows

    @property
    def input_matrix(self) -> Matrix:
        return self.attention.input_matrix

    def __call__(self, x: Activations, batch: Batch, residual: Tensor | None) -> Activations:
        attention = self.attention
        ops = attention.ops
        windows = self.windows
        row_numbers = batch.columns[RowNumbers()]
        num_blocks = len(windows.starts)
        q_lora, keys = attention.project(x.hidden, batch)
        own_keys = _by_block(attention.as_stored(keys, batch), num_blocks)
        entries = Entries(own_keys, windows.last_entries, selected=None)
        window = Window(
            ring=attention.ring,
            fresh=attention.ring,  # is never read
            starts=windows.starts,
            size=attention.window_size,
            first=attention.page_size,  # where the table's second page begins
            page_size=attention.page_size,
        )

        def attend(query: Tensor, sinks: Tensor, scale: float) -> Tensor:
            # A backend may pad its tensors' rows, so a block's rows are copied together, and then apart.
            num_rows, num_heads, head_dim = query.shape
            packed = ops.empty(query.numel()).view(num_rows, -1)
            ops.read(query.flatten(1)[:, None], row_numbers, out=packed)
            by_block = packed.view(num_blocks, -1, head_dim)  # [blocks, block_size * heads, head_dim]
            attended = ops.attend_window(by_block, window, entries, windows.rows, sinks, scale)
            by_row = ops.read(attended.view(num_blocks, -1, num_heads * head_dim), row_numbers)
            return by_row.unflatten(1, (num_heads, head_dim))

        return x.with_hidden(attention.run_heads(q_lora, attend, batch, residual))

    def write_cache(self, x: Tensor, batch: Batch) -> None:
        """A block's keys are never stored."""


def _by_block(keys: KeyCache, num_blocks: int) -> KeyCache:
    """Turns a page for each row into a page for each block."""

    def regroup(field: Tensor) -> Tensor:
        return field[:, 0].unflatten(0, (num_blocks, len(field) // num_blocks))

    latents, ropes = keys
    regrouped: Cache = Scaled(*map(regroup, latents)) if isinstance(latents, Scaled) else regroup(latents)
    return regrouped, regroup(ropes)


def _attention_of(layer: DecoderLayer) -> WindowedAttention:
    assert isinstance(layer.attention, WindowedAttention)
    return layer.attention


@dataclass(kw_only=True)
class Dspark:
    """Implements `DsparkLayers`. The embedding and the output head are the target model's."""

    ops: Ops
    block_size: int
    noise_token_id: int
    window_size: int
    tap_projection: Matrix
    tap_norm: RMSNorm
    key_projection: Matrix  # gives every layer's key, side by side
    embedding: Embedding
    layers: list[DecoderLayer]  # their heads' sinks are repeated for each row of a block
    final_norm: FinalNorm
    head: OutputHead
    markov_embedding: Tensor  # [vocabulary, 1, rank]
    markov_head: Matrix

    def observe(self, taps: Tensor | None, batch: Batch) -> None:
        """Writes every layer's window keys for a pass of the target model, whether or not DSpark drafts."""
        assert taps is not None
        context = self.tap_norm(self.ops.linear(taps, self.tap_projection))  # [rows, hidden]
        keys = self.ops.linear(context, self.key_projection).chunk(len(self.layers), 1)
        for attention, own_keys in zip(map(_attention_of, self.layers), keys, strict=True):
            attention.write_ring(attention.finish_keys(own_keys, batch), batch)

    def forward(self, batch: Batch, windows: BlockWindows) -> Tensor:
        x = Activations(self.layers[0].attention_residual.start(self.embedding(batch.tokens), batch))
        for layer in self.layers:
            x = replace(layer, attention=_BlockAttention(_attention_of(layer), windows))(x, batch)
        return self.final_norm.head_input(self.final_norm.final_hidden(x.hidden))

    def run_idle_pass(self) -> None:
        for layer in self.layers:
            layer.mlp.run_idle_pass()

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden, draft=True)

    def add_markov_bias(self, logits: Tensor, previous_tokens: Tensor) -> Tensor:
        return self.ops.linear(self.ops.read(self.markov_embedding, previous_tokens), self.markov_head, logits)
