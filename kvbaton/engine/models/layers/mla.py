"""Multi-head latent attention, and the indexer that makes it sparse."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvbaton.kernels.ops import Cache, CacheWrite, Matrix, NormParams, Ops, Rotation

if TYPE_CHECKING:
    from torch import Tensor

    from kvbaton.engine.distributed.group import Sharded, TensorParallelGroup
    from kvbaton.engine.models.layers.norm import RMSNorm
    from kvbaton.engine.runner.batch import Batch


@dataclass(kw_only=True)
class Indexer:
    """Picks the `topk` positions that a row attends to. Constant factors are left out, since they change no order."""

    ops: Ops
    group: TensorParallelGroup
    num_heads: int
    head_dim: int
    topk: int
    query: Matrix
    head_weights: Matrix
    key_norm: NormParams
    rotations: Tensor
    interleaved: bool  # whether RoPE pairs adjacent channels, or the two halves
    key_cache: Cache

    def store_of(self, key: Tensor, batch: Batch) -> CacheWrite:
        rotation = Rotation(batch.rows.positions, self.rotations, self.interleaved)
        return CacheWrite(self.key_cache, batch.slots, key, self.key_norm, rotation)

    def select(self, x: Tensor, q_lora: Tensor, batch: Batch, first_position: int) -> Tensor | None:
        """`[rows, topk]` positions, or None while every position fits."""
        ops = self.ops
        if batch.rows.context <= self.topk:
            return None

        def select_for(part: slice) -> Tensor:
            rows = batch.rows.only(part)
            query = ops.linear(q_lora[part], self.query).unflatten(1, (self.num_heads, self.head_dim))
            rotation = Rotation(rows.positions, self.rotations, self.interleaved)
            head_weights = ops.linear(x[part], self.head_weights)
            return ops.select(query, head_weights, self.key_cache, rows, first_position, self.topk, rotation)

        return self.group.deal_rows(len(x), select_for)


@dataclass(kw_only=True)
class MlaHeads:
    """One shard of a layer's heads."""

    num_heads: int
    q_up: Matrix
    k_up: Matrix | None  # for each head, from its query to the latent's space. None if all of a query is RoPE
    v_up: Matrix  # for each head, from the latent's space to its value
    out: Matrix


@dataclass(kw_only=True)
class MlaAttention:
    """The absorbed form: heads attend straight to the cached latent, which every rank has."""

    ops: Ops
    q_lora_rank: int  # 0 if queries come straight from the layer's input
    kv_lora_rank: int
    nope_dim: int
    rope_dim: int
    down: Matrix  # to the low-rank query, the latent, the RoPE key and any index key, side by side
    q_norm: RMSNorm | None
    latent_norm: NormParams
    heads: Sharded[MlaHeads]
    indexer: Indexer | None
    rotations: Tensor
    interleaved: bool  # whether RoPE pairs adjacent channels, or the two halves
    softmax_scale: float
    latent_cache: Cache
    rope_cache: Tensor
    first_position: int  # the first that has a key

    def store(self, x: Tensor, batch: Batch) -> Tensor:
        """Write the rows' keys to their pages. Returns what the queries are made from, which the same product gives."""
        ops = self.ops
        widths = [self.q_lora_rank, self.kv_lora_rank, self.rope_dim, self.indexer.head_dim if self.indexer else 0]
        q_lora, latent, k_rope, index_key = ops.linear(x, self.down).split(widths, 1)
        stores = [
            CacheWrite(self.latent_cache, batch.slots, latent, self.latent_norm, None),
            CacheWrite(self.rope_cache, batch.slots, k_rope, None, self._rotation(batch)),
        ]
        if self.indexer:
            stores.append(self.indexer.store_of(index_key, batch))
        if self.q_norm:
            return self.q_norm.before(self.heads.shards[0].q_up, q_lora, stores)
        for store in stores:
            ops.store(*store)
        return x

    def __call__(
        self, x: Tensor, residual: Tensor, batch: Batch, selected: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The residual plus attention, and the positions attended to. Without an indexer, those are the given ones."""
        ops = self.ops
        q_input = self.store(x, batch)
        if self.indexer:
            selected = self.indexer.select(x, q_input, batch, self.first_position)

        def attend(heads: MlaHeads, residual: Tensor | None) -> Tensor:
            query = ops.linear(q_input, heads.q_up).unflatten(1, (heads.num_heads, -1))  # [rows, heads, nope + rope]
            q_nope, q_rope = query.split([self.nope_dim, self.rope_dim], 2)
            q_latent = q_nope if heads.k_up is None else ops.linear(q_nope, heads.k_up)  # [rows, heads, latent]
            keys = ((self.latent_cache, self.rope_cache), batch.rows, self.first_position, selected)
            mixed = ops.attend((q_latent, q_rope), *keys, self.softmax_scale, self._rotation(batch))
            return ops.join_heads(mixed, heads.v_up, heads.out, residual)

        return self.heads.sum(attend, residual), selected

    def _rotation(self, batch: Batch) -> Rotation:
        return Rotation(batch.rows.positions, self.rotations, self.interleaved)
