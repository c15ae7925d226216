"""The embedding and the output head. Tensor parallelism shards both by token id."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from kvbaton.engine.checkpoint.loader import WeightLoader
    from kvbaton.engine.distributed.group import Shard


class Embedding:
    def __init__(self, weights: WeightLoader, name: str, vocab_size: int) -> None:
        self._shards = weights.group.shard(partial(_EmbeddingShard, weights, name, vocab_size))

    def __call__(self, tokens: Tensor) -> Tensor:
        return self._shards.sum(lambda shard, _: shard(tokens), residual=None)  # [rows, hidden]


class _EmbeddingShard:
    def __init__(self, weights: WeightLoader, name: str, vocab_size: int, shard: Shard) -> None:
        self._ops = weights.ops
        self._ids = shard.part_of(vocab_size)
        self._is_whole = shard.num_shards == 1
        self._table = weights.embedding(name, shard)
        self._width = weights.shape_of(name)[1]
        self._gather = self._ops.look_up if weights.is_in_blocks(name) else self._ops.read

    def __call__(self, tokens: Tensor) -> Tensor:
        """Returns the tokens' embeddings, with zeros for the tokens of other shards."""
        if self._is_whole:
            return self._gather(self._table, tokens)
        # A gather skips negative slots, which the tokens of earlier shards get by subtraction.
        slots = (tokens - self._ids.start).masked_fill(tokens >= self._ids.stop, -1)
        zeros = self._ops.empty(len(tokens), self._width).zero_()
        return self._gather(self._table, slots, out=zeros)


class OutputHead:
    """Computes logits. A draft's logits cover only the first `draft_vocab_size` ids."""

    def __init__(
        self,
        weights: WeightLoader,
        name: str,
        vocab_size: int,
        draft_vocab_size: int,
    ) -> None:
        self._ops = weights.ops
        self._vocab_size = vocab_size
        self._draft_vocab_size = draft_vocab_size
        load = partial(weights.output_head, name)
        self._head = weights.group.shard(partial(load, vocab_size, force_int8=False))
        self._draft_head = self._head
        if draft_vocab_size < vocab_size:
            # int8 makes drafting cheaper, and a draft changes no answer.
            self._draft_head = weights.group.shard(partial(load, draft_vocab_size, force_int8=True))

    def __call__(self, hidden: Tensor, draft: bool) -> Tensor:
        head = self._draft_head if draft else self._head
        num_ids = self._draft_vocab_size if draft else self._vocab_size
        return head.concat(lambda matrix: self._ops.linear(hidden, matrix), num_ids)  # [rows, ids]
