"""The embedding and the output head, sharded by token id."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kvbaton.rounding import cdiv

if TYPE_CHECKING:
    from torch import Tensor

    from kvbaton.engine.checkpoint.loader import WeightLoader
    from kvbaton.engine.distributed.group import Shard
    from kvbaton.kernels.ops import Matrix


class Embedding:
    def __init__(self, weights: WeightLoader, name: str, size: int) -> None:
        self._shards = weights.group.shard(lambda shard: _EmbeddingShard(weights, name, size, shard))

    def __call__(self, tokens: Tensor) -> Tensor:
        return self._shards.sum(lambda shard, _: shard(tokens), residual=None)


class OutputHead:
    """Drafts get a head of only `draft_size` ids."""

    def __init__(self, weights: WeightLoader, name: str, size: int, draft_size: int) -> None:
        self._ops = weights.ops
        self._size = size
        self._draft_size = draft_size
        self._head = weights.group.shard(lambda shard: _load_head(weights, name, size, shard, force_int8=False))
        self._draft_head = self._head
        if draft_size < size:  # int8 makes drafting cheaper, and a draft changes no answer
            self._draft_head = weights.group.shard(
                lambda shard: _load_head(weights, name, draft_size, shard, force_int8=True)
            )

    def __call__(self, hidden: Tensor, draft: bool) -> Tensor:
        head, size = (self._draft_head, self._draft_size) if draft else (self._head, self._size)
        return head.concat(lambda matrix: self._ops.linear(hidden, matrix), size)


class _EmbeddingShard:
    def __init__(self, weights: WeightLoader, name: str, size: int, shard: Shard) -> None:
        self._ops = weights.ops
        self._ids = shard.part_of(size)
        self._is_whole = shard.num_shards == 1
        rows = weights.read(name, (self._ids,)).to(weights.dtype, copy=True)
        self._table = rows[:, None]  # shaped like a page field with one slot, so that `read` can gather from it

    def __call__(self, tokens: Tensor) -> Tensor:
        """Zeros for the tokens of other shards."""
        if self._is_whole:
            return self._ops.read(self._table, tokens)
        slots = (tokens - self._ids.start).masked_fill(tokens >= self._ids.stop, -1)  # negative slots are skipped
        zeros = self._ops.empty(len(tokens), self._table.shape[2]).zero_()
        return self._ops.read(self._table, slots, out=zeros)


def _load_head(weights: WeightLoader, name: str, size: int, shard: Shard, force_int8: bool) -> Matrix:
    rows = weights.read(name, (shard.part_of(size),))
    shard_size = cdiv(size, shard.num_shards)
    if len(rows) < shard_size:  # the last shard is padded, so that all give the same number of logits
        padded = rows.new_zeros(shard_size, rows.shape[1])
        padded[: len(rows)] = rows
        rows = padded
    return weights.pack(rows, force_int8=force_int8)
