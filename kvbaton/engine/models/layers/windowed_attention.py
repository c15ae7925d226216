"""Attention over a sliding window and over entries that each stand for a group of tokens, as in DeepSeek-V4.

Each page has a ring of its own for the window, and one for the compressors' snapshots. So any page is a place to go
on from, and nothing is freed or rolled back: the rings are longer than they need be by more than a run of drafts,
and a rejected draft spoils only slots that are too old to matter or are rewritten before they are read.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvbaton.engine.runner import columns
from kvbaton.kernels.ops import Cache, Entries, Matrix, Ops, Scaled, Snapshots, Window
from kvbaton.rounding import cdiv

if TYPE_CHECKING:
    from torch import Tensor

    from kvbaton.engine.distributed.group import Sharded, TensorParallelGroup
    from kvbaton.engine.models.layers.norm import RMSNorm
    from kvbaton.engine.runner.batch import Batch

KeyCache = tuple[Cache, "Tensor"]  # a key's latent, and its RoPE part, which is never FP8


@dataclass
class TrailingRope:
    """Interleaved RoPE on the last channels."""

    ops: Ops
    table: Tensor

    def __call__(self, x: Tensor, positions: Tensor, inverse: bool = False) -> Tensor:
        heads = x if x.ndim == 3 else x[:, None]
        self.ops.rope(heads[..., -self.table.shape[1] :], positions, self.table, True, inverse)
        return x


def _store_keys(ops: Ops, cache: KeyCache, slots: Tensor, keys: Tensor) -> None:
    latent_cache, rope_cache = cache
    rope_dim = rope_cache.shape[2]
    ops.store(latent_cache, slots, keys[:, :-rope_dim], None, None)
    ops.write(rope_cache, slots, keys[:, -rope_dim:])


@dataclass(kw_only=True)
class Compressor:
    """Pools each group of `ratio` tokens into an entry. With an overlap of 2, the group before it counts too."""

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
        """A row for each token. Only those that finish a group are entries."""
        ring_size = self.snapshots.shape[1]
        previous_slots = batch.columns[columns.PreviousRingSlots(ring_size)]
        snapshots = Snapshots(self.snapshots, previous_slots, batch.columns[columns.RingSlots(ring_size)], self.overlap)
        starts = batch.columns[columns.SpanStarts()]
        pooled = self.ops.compress(values_and_scores, self.position_bias, snapshots, batch.rows.positions, starts)
        return self.rope(self.norm(pooled), batch.columns[columns.GroupStarts(self.ratio)])


@dataclass(kw_only=True)
class EntryIndexer:
    """Picks the `topk` entries that a row attends to. Constant factors are left out, since they change no order."""

    ops: Ops
    group: TensorParallelGroup
    num_heads: int
    topk: int
    query: Matrix
    compressor: Compressor
    key_cache: Cache

    def __call__(self, inputs: Tensor, q_lora: Tensor, batch: Batch) -> Tensor | None:
        """`inputs` is the compressor's, then the heads' weights. Returns None while every entry fits."""
        ops, ratio = self.ops, self.compressor.ratio
        keys = self.compressor(inputs[:, : -self.num_heads], batch)
        ops.store(self.key_cache, batch.columns[columns.EntrySlots(ratio)], keys, None, None)
        most_entries = cdiv(batch.rows.context, ratio)
        if most_entries <= self.topk:
            return None
        by_entry = batch.rows._replace(positions=batch.columns[columns.LastEntries(ratio)], context=most_entries)

        def select_for(part: slice) -> Tensor:
            query = ops.linear(q_lora[part], self.query).unflatten(1, (self.num_heads, -1))
            self.compressor.rope(query, batch.rows.positions[part])
            head_weights = inputs[part, -self.num_heads :]
            return ops.select(query, head_weights, self.key_cache, by_entry.only(part), 0, self.topk)

        return self.group.deal_rows(len(inputs), select_for)


@dataclass(kw_only=True)
class CompressedHistory:
    """What a layer sees beyond its window: every entry, or those that its indexer picks."""

    ops: Ops
    projection: Matrix  # to the compressor's inputs and any indexer's, side by side
    compressor: Compressor
    indexer: EntryIndexer | None
    cache: KeyCache

    def __call__(self, x: Tensor, q_lora: Tensor, batch: Batch) -> Entries:
        ratio, width = self.compressor.ratio, self.compressor.input_width
        inputs = self.ops.linear(x, self.projection)
        entries = self.compressor(inputs[:, :width], batch)
        _store_keys(self.ops, self.cache, batch.columns[columns.EntrySlots(ratio)], entries)
        selected = self.indexer(inputs[:, width:], q_lora, batch) if self.indexer else None
        return Entries(self.cache, batch.columns[columns.LastEntries(ratio)], selected)


@dataclass(kw_only=True)
class GroupedHeads:
    """One shard of a layer's heads, in whole groups."""

    num_groups: int
    q_up: Matrix
    sinks: Tensor
    out_down: Matrix  # for each group, from its heads to a low rank
    out_up: Matrix


@dataclass(kw_only=True)
class WindowedAttention:
    """All heads share one key for each token, which is also its value, and which every rank has."""

    ops: Ops
    q_lora_rank: int
    head_dim: int
    down: Matrix  # to the low-rank query and the key, side by side
    q_norm: RMSNorm
    key_norm: RMSNorm
    head_norm: RMSNorm
    rope: TrailingRope
    heads: Sharded[GroupedHeads]
    history: CompressedHistory | None
    ring: KeyCache
    window_size: int
    page_size: int
    first_position: int  # the first that has a key

    def store(self, x: Tensor, batch: Batch) -> None:
        """Only write the rows' keys. For a layer that has no history."""
        self._write_ring(self._project(x, batch)[1], batch)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        ops, positions = self.ops, batch.rows.positions
        q_lora, keys = self._project(x, batch)
        q_lora = self.q_norm.before(self.heads.shards[0].q_up, q_lora)
        entries = self.history(x, q_lora, batch) if self.history else None
        starts = batch.columns[columns.SpanStarts()]
        window = Window(
            self.ring, self._as_stored(keys, batch), starts, self.window_size, self.first_position, self.page_size
        )

        def attend(heads: GroupedHeads, residual: Tensor | None) -> Tensor:
            query = self.head_norm(ops.linear(q_lora, heads.q_up).unflatten(1, (-1, self.head_dim)))
            self.rope(query, positions)
            mixed = ops.attend_window(query, window, entries, batch.rows, heads.sinks, self.head_dim**-0.5)
            self.rope(mixed, positions, inverse=True)  # the values were rotated too, so this leaves their distances
            by_group = mixed.flatten(1).unflatten(1, (heads.num_groups, -1))
            return ops.join_heads(by_group, heads.out_down, heads.out_up, residual)

        out = self.heads.sum(attend, residual=None)
        self._write_ring(keys, batch)  # only now: a long span's last keys replace those that its first rows needed
        return out

    def _project(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        q_lora, keys = self.ops.linear(x, self.down).split([self.q_lora_rank, self.head_dim], 1)
        return q_lora, self.rope(self.key_norm(keys), batch.rows.positions)

    def _write_ring(self, keys: Tensor, batch: Batch) -> None:
        _store_keys(self.ops, self.ring, batch.columns[columns.RingSlots(self.ring[1].shape[1])], keys)

    def _as_stored(self, keys: Tensor, batch: Batch) -> KeyCache:
        """Rounded as the ring will round them, so that a key is the same in its own step as in a later one."""

        def like(field: Tensor) -> Tensor:
            return self.ops.empty(len(keys), 1, field.shape[2], dtype=field.dtype)

        latents, ropes = self.ring
        fresh = (Scaled(*map(like, latents)) if isinstance(latents, Scaled) else like(latents), like(ropes))
        _store_keys(self.ops, fresh, batch.columns[columns.RowNumbers()], keys)
        return fresh
