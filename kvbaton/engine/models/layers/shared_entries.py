"""DeepSeek-V4.1's compressed history, which layers share.

A *source* layer writes entries and their index keys, and the layers after it read them from its page fields. A layer
with an indexer selects entries, and those without one use its selection. One indexer also picks *candidate* blocks of
entries, and the later indexers score only those.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvbaton.engine.models.layers.compressed_keys import entry_rows, store_keys
from kvbaton.engine.runner import columns
from kvbaton.kernels.operands import Cache, Candidates, Entries, Matrix
from kvbaton.kernels.ops import Ops

if TYPE_CHECKING:
    from torch import Tensor

    from kvbaton.engine.distributed.group import TensorParallelGroup
    from kvbaton.engine.models.family import Activations
    from kvbaton.engine.models.layers.compressed_keys import Compressor, KeyCache, TrailingRope
    from kvbaton.engine.models.layers.norm import RMSNorm
    from kvbaton.engine.runner.batch import Batch


@dataclass(kw_only=True)
class EntryWriter:
    ops: Ops
    ratio: int
    compressor: Compressor | None  # None if each token is an entry
    norm: RMSNorm
    rope: TrailingRope
    index_projection: Matrix  # from an entry before RoPE to its index key
    index_norm: RMSNorm
    cache: KeyCache
    index_cache: Cache

    def __call__(self, inputs: Tensor, batch: Batch) -> None:
        entries = self.norm(self.compressor.pool(inputs, batch) if self.compressor else inputs)  # [rows, head_dim]
        index_keys = self.index_norm(self.ops.linear(entries, self.index_projection))
        positions = batch.columns[columns.EntryStarts(self.ratio)]
        slots = batch.columns[columns.EntrySlots(self.ratio)]
        store_keys(self.ops, self.cache, slots, self.rope(entries, positions))
        self.ops.store(self.index_cache, slots, self.rope(index_keys, positions), None, None)


@dataclass(kw_only=True)
class SharedIndexer:
    ops: Ops
    tp_group: TensorParallelGroup
    ratio: int
    num_heads: int
    topk: int
    q_up: Matrix
    rope: TrailingRope
    key_cache: Cache
    block_size: int  # of the candidate blocks
    num_blocks_to_pick: int  # 0 unless this is the indexer that picks them

    def __call__(self, x: Activations, q_lora: Tensor, head_weights: Tensor, batch: Batch) -> Activations:
        """Returns `x` with a new selection. That is None while every entry fits in one, and so are the candidates."""
        ops = self.ops
        keys = self.key_cache
        rows = entry_rows(batch, self.ratio)
        if rows.context <= self.topk:
            return x._replace(selected=None)

        def on_own_rows(op: Callable[..., Tensor], last_arguments: Callable[[slice], tuple[object, ...]]) -> Tensor:
            """Each tensor-parallel rank takes a part of the rows."""

            def run(part: slice) -> Tensor:
                query = ops.linear(q_lora[part], self.q_up).unflatten(1, (self.num_heads, -1))
                query = self.rope(query, batch.rows.positions[part])
                return op(query, head_weights[part], keys, rows.only(part), *last_arguments(part))

            return self.tp_group.split_rows(len(q_lora), run)

        num_blocks = self.num_blocks_to_pick
        if 0 < num_blocks * self.block_size < rows.context:
            x = x._replace(candidates=on_own_rows(ops.pick_blocks, lambda _: (self.block_size, num_blocks)))
        # The indexer that picks the blocks selects among all entries. But if it picks more blocks than it selects
        # entries, its best entries are sure to lie in those blocks.
        if x.candidates is None or 0 < num_blocks <= self.topk:
            return x._replace(selected=on_own_rows(ops.select, lambda _: (0, self.topk)))
        among = Candidates(x.candidates, self.block_size)
        return x._replace(selected=on_own_rows(ops.select_among, lambda part: (among.only(part), self.topk)))


@dataclass(kw_only=True)
class SharedHistory:
    ops: Ops
    ratio: int
    cache: KeyCache  # the source's
    projection: Matrix | None  # gives any writer's inputs, and then a weight for each of the indexer's heads
    writer: EntryWriter | None  # a layer that has one has an indexer too
    indexer: SharedIndexer | None
    is_last_reader: bool  # no later layer needs the selection or the candidates, so no stage sends them on

    def __call__(self, x: Activations, q_lora: Tensor, batch: Batch) -> tuple[Entries, Activations]:
        if self.indexer:
            inputs = self.ops.linear(x.hidden, self.projection)
            num_heads = self.indexer.num_heads
            if self.writer:
                self.writer(inputs[:, :-num_heads], batch)
            x = self.indexer(x, q_lora, inputs[:, -num_heads:], batch)
        entries = Entries(self.cache, batch.columns[columns.LastEntries(self.ratio)], x.selected)
        return entries, x._replace(selected=None, candidates=None) if self.is_last_reader else x
