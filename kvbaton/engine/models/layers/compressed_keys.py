"""DeepSeek-V4's compressed history. An *entry* is one key that stands for a run of `ratio` tokens.

A compressor's *snapshot* is its state after some token. Each page keeps a ring of the latest ones,
so a pass can go on from the middle of a run.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvbaton.engine.models.layers.selection import IndexQuery, KeySelector
from kvbaton.engine.runner import columns
from kvbaton.kernels.operands import Cache, Entries, Matrix, Rows, Snapshots
from kvbaton.kernels.ops import Ops
from kvbaton.rounding import cdiv

if TYPE_CHECKING:
    from torch import Tensor

    from kvbaton.engine.models.family import Activations
    from kvbaton.engine.models.layers.norm import RMSNorm
    from kvbaton.engine.runner.batch import Batch

KeyCache = tuple[Cache, "Tensor"]  # the keys' latent part, and their RoPE part, which has no scales


def store_keys(ops: Ops, cache: KeyCache, slots: Tensor, keys: Tensor) -> None:
    latent_cache, rope_cache = cache
    rope_dim = rope_cache.shape[2]  # 0 in an integer cache
    latent_dim = keys.shape[1] - rope_dim
    ops.store(latent_cache, slots, keys[:, :latent_dim], None, None)
    if rope_dim:
        ops.write(rope_cache, slots, keys[:, latent_dim:])


def entry_rows(batch: Batch, ratio: int, lead: int = 0) -> Rows:
    """Returns the rows for an op that counts in entries, where the batch counts in tokens."""
    return batch.rows._replace(
        positions=batch.columns[columns.LastEntries(ratio, lead)],
        context=cdiv(batch.rows.context, ratio),
    )


@dataclass
class TrailingRope:
    """Applies interleaved RoPE, in place, to the last channels of each head."""

    ops: Ops
    table: Tensor

    def __call__(self, x: Tensor, positions: Tensor, inverse: bool = False) -> Tensor:
        heads = x if x.ndim == 3 else x[:, None]  # [rows, heads, width]
        rope_dim = self.table.shape[1]
        self.ops.rope(heads[..., -rope_dim:], positions, self.table, True, inverse)
        return x


@dataclass(kw_only=True)
class Compressor:
    """Pools each run of `ratio` tokens into an entry.

    With an overlap of 2, the run before is pooled into that entry too.
    """

    ops: Ops
    ratio: int
    overlap: int
    position_bias: Tensor  # [ratio, overlap * width]
    norm: RMSNorm
    rope: TrailingRope
    snapshots: Tensor

    @property
    def input_width(self) -> int:
        return 2 * self.position_bias.shape[1]

    def __call__(self, values_and_scores: Tensor, batch: Batch) -> Tensor:
        """Returns `[rows, width]`, in which only a row that finishes a run is an entry."""
        entries = self.norm(self.pool(values_and_scores, batch))
        return self.rope(entries, batch.columns[columns.EntryStarts(self.ratio)])

    def pool(self, values_and_scores: Tensor, batch: Batch) -> Tensor:
        ring_size = self.snapshots.shape[1]
        snapshots = Snapshots(
            field=self.snapshots,
            previous_slots=batch.columns[columns.PreviousRingSlots(ring_size)],
            slots=batch.columns[columns.RingSlots(ring_size)],
            overlap=self.overlap,
        )
        span_starts = batch.columns[columns.SpanStarts()]
        return self.ops.compress(
            values_and_scores,
            self.position_bias,
            snapshots,
            batch.rows.positions,
            span_starts,
        )


@dataclass(kw_only=True)
class EntryIndexer:
    """Keeps a small key for each entry, and uses those to pick the entries that a row sees."""

    ops: Ops
    selector: KeySelector
    compressor: Compressor

    def __call__(self, inputs: Tensor, q_lora: Tensor, batch: Batch) -> Tensor | None:
        """Returns the `[rows, topk]` selection, or None while every entry fits in one.

        A row of `inputs` has the compressor's input, and then a weight for each head.
        """
        ratio = self.compressor.ratio
        num_heads = self.selector.num_heads
        keys = self.compressor(inputs[:, :-num_heads], batch)
        entry_slots = batch.columns[columns.EntrySlots(ratio)]
        self.ops.store(self.selector.key_cache, entry_slots, keys, None, None)

        def complete_query(query: Tensor, part: slice) -> IndexQuery:
            rotated = self.compressor.rope(query, batch.rows.positions[part])
            return IndexQuery(rotated, head_weights=inputs[part, -num_heads:], rotation=None)

        return self.selector(q_lora, entry_rows(batch, ratio), first_position=0, complete_query=complete_query)


@dataclass(kw_only=True)
class CompressedHistory:
    """What a layer sees beyond its window: every entry, or the entries that its indexer picks."""

    ops: Ops
    projection: Matrix  # gives the compressor's input and any indexer's input, side by side
    compressor: Compressor
    indexer: EntryIndexer | None
    cache: KeyCache

    def __call__(self, x: Activations, q_lora: Tensor, batch: Batch) -> tuple[Entries, Activations]:
        ratio = self.compressor.ratio
        width = self.compressor.input_width
        inputs = self.ops.linear(x.hidden, self.projection)
        entries = self.compressor(inputs[:, :width], batch)  # [rows, head_dim]
        store_keys(self.ops, self.cache, batch.columns[columns.EntrySlots(ratio)], entries)
        selected = self.indexer(inputs[:, width:], q_lora, batch) if self.indexer else None
        return Entries(self.cache, batch.columns[columns.LastEntries(ratio)], selected), x
