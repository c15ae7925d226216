"""Multi-head latent attention (MLA), and the indexer that makes it sparse."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from kvbaton.engine.models.layers.selection import IndexQuery, KeySelector
from kvbaton.kernels.operands import Cache, CacheWrite, Matrix, NormParams, Rotation, Rows
from kvbaton.kernels.ops import Ops

if TYPE_CHECKING:
    from torch import Tensor

    from kvbaton.engine.distributed.group import Sharded
    from kvbaton.engine.models.family import Activations
    from kvbaton.engine.models.layers.norm import FusedRMSNorm
    from kvbaton.engine.runner.batch import Batch


class Indexer(Protocol):
    """Picks the tokens that each row of a sparse layer sees."""

    @property
    def input_width(self) -> int:
        """Counts its own columns of the layer's `down` matrix."""

    def cache_writes(self, inputs: Tensor, batch: Batch) -> list[CacheWrite]:
        """Takes those columns, and returns the writes that the layer should make along with its own."""

    def select(self, x: Tensor, q_lora: Tensor, batch: Batch, first_position: int) -> Tensor | None:
        """Returns the `[rows, topk]` selection, or None while every token fits in one."""

    def attending_rows(self, batch: Batch) -> Rows:
        """Returns rows whose positions tell attention how many keys each has, in a selection or without one."""


@dataclass(kw_only=True)
class TokenIndexer:
    """Keeps a small key for each token, and uses those to pick the tokens that a row sees."""

    ops: Ops
    selector: KeySelector
    head_dim: int
    head_weights: Matrix
    key_norm: NormParams
    rope_table: Tensor
    interleaved: bool  # whether RoPE pairs adjacent channels, or the two halves

    @property
    def input_width(self) -> int:
        return self.head_dim

    def cache_writes(self, inputs: Tensor, batch: Batch) -> list[CacheWrite]:
        rotation = Rotation(batch.rows.positions, self.rope_table, self.interleaved)
        return [CacheWrite(self.selector.key_cache, batch.slots, inputs, self.key_norm, rotation)]

    def select(self, x: Tensor, q_lora: Tensor, batch: Batch, first_position: int) -> Tensor | None:
        def complete_query(query: Tensor, part: slice) -> IndexQuery:
            head_weights = self.ops.linear(x[part], self.head_weights)
            rotation = Rotation(batch.rows.positions[part], self.rope_table, self.interleaved)
            return IndexQuery(query, head_weights, rotation)

        return self.selector(q_lora, batch.rows, first_position, complete_query)

    def attending_rows(self, batch: Batch) -> Rows:
        return batch.rows


@dataclass(kw_only=True)
class MlaHeads:
    """One tensor-parallel shard of a layer's heads."""

    num_heads: int
    q_up: Matrix
    k_up: Matrix | None  # for each head, from its query to the latent. None if a query is all RoPE
    v_up: Matrix  # for each head, from the latent to its value
    out: Matrix
    gate: Matrix | None = None  # from the layer's input to a logit for each channel of each value


@dataclass(kw_only=True)
class MlaAttention:
    """Runs MLA in its absorbed form: heads attend to the cached latent, which every rank has."""

    ops: Ops
    q_lora_rank: int  # 0 if queries come straight from the layer's input
    kv_lora_rank: int
    nope_dim: int
    rope_dim: int  # may be 0
    down: Matrix  # gives the low-rank query, latent, RoPE key and any index key, side by side
    q_norm: FusedRMSNorm | None
    latent_norm: NormParams
    heads: Sharded[MlaHeads]
    is_sparse: bool  # whether a long context has a selection
    indexer: Indexer | None  # without one, a sparse layer reuses the last indexer's selection
    rope_table: Tensor | None  # without one, the RoPE channels are not rotated
    interleaved: bool  # whether RoPE pairs adjacent channels, or the two halves
    softmax_scale: float
    latent_cache: Cache
    rope_cache: Cache
    first_position: int  # the first position that has a key

    @property
    def input_matrix(self) -> Matrix:
        return self.down

    def __call__(self, x: Activations, batch: Batch, residual: Tensor | None) -> Activations:
        ops = self.ops
        q_input = self._project_and_cache(x.hidden, batch)  # [rows, q_lora_rank or hidden]
        selected = x.selected
        if self.indexer:
            selected = self.indexer.select(x.hidden, q_input, batch, self.first_position)

        def attend(heads: MlaHeads, residual: Tensor | None) -> Tensor:
            query = ops.linear(q_input, heads.q_up)
            query = query.unflatten(1, (heads.num_heads, -1))  # [rows, heads, nope + rope]
            q_nope, q_rope = query.split([self.nope_dim, self.rope_dim], 2)
            q_latent = q_nope if heads.k_up is None else ops.linear(q_nope, heads.k_up)
            attended = self._attend((q_latent, q_rope), batch, selected)  # [rows, heads, latent]
            if heads.gate is None:
                return ops.join_heads(attended, heads.v_up, heads.out, residual)  # [rows, hidden]
            gated = ops.gate_heads(ops.linear(attended, heads.v_up), ops.linear(x.hidden, heads.gate), None)
            return ops.linear(gated, heads.out, residual)

        return x._replace(hidden=self.heads.sum(attend, residual), selected=selected)

    def write_cache(self, x: Tensor, batch: Batch) -> None:
        self._project_and_cache(x, batch)

    def _attend(self, query: tuple[Tensor, Tensor], batch: Batch, selected: Tensor | None) -> Tensor:
        cache = (self.latent_cache, self.rope_cache)
        first = self.first_position
        scale = self.softmax_scale
        rotation = self._rotation(batch)
        if self.is_sparse:
            rows = self.indexer.attending_rows(batch) if self.indexer else batch.rows
            return self.ops.attend(query, cache, rows, first, selected, scale, rotation)
        return self.ops.attend_to_all(query, cache, batch.rows, first, scale, rotation)

    def _project_and_cache(self, x: Tensor, batch: Batch) -> Tensor:
        """Writes the rows' keys to their pages, and returns what the queries are projected from."""
        index_dim = self.indexer.input_width if self.indexer else 0
        widths = [self.q_lora_rank, self.kv_lora_rank, self.rope_dim, index_dim]
        q_lora, latent, k_rope, index_inputs = self.ops.linear(x, self.down).split(widths, 1)
        cache_writes = [CacheWrite(self.latent_cache, batch.slots, latent, self.latent_norm, None)]
        if self.rope_dim:
            cache_writes.append(CacheWrite(self.rope_cache, batch.slots, k_rope, None, self._rotation(batch)))
        if self.indexer:
            cache_writes += self.indexer.cache_writes(index_inputs, batch)
        if self.q_norm:
            return self.q_norm(q_lora, cache_writes)
        for cache_write in cache_writes:
            self.ops.store(*cache_write)
        return x

    def _rotation(self, batch: Batch) -> Rotation | None:
        if self.rope_table is None:
            return None
        return Rotation(batch.rows.positions, self.rope_table, self.interleaved)
