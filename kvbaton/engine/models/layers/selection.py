"""The top-k selection of keys, which the indexers of all sparse attention share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

    from kvbaton.engine.distributed.group import TensorParallelGroup
    from kvbaton.kernels.operands import Cache, Matrix, Rotation, Rows
    from kvbaton.kernels.ops import Ops


class IndexQuery(NamedTuple):
    """What some rows score the keys with."""

    query: Tensor  # [rows, heads, width]
    head_weights: Tensor  # [rows, heads]
    rotation: Rotation | None  # which the op applies to the query first


@dataclass(kw_only=True)
class KeySelector:
    """Picks the `topk` keys with the highest sum over heads of `weight * relu(query . key)`.

    The published score has constant factors too. They are left out, since they change no order.
    """

    ops: Ops
    tp_group: TensorParallelGroup
    num_heads: int
    topk: int
    q_up: Matrix
    key_cache: Cache

    def __call__(
        self,
        q_lora: Tensor,
        rows: Rows,
        first_position: int,
        complete_query: Callable[[Tensor, slice], IndexQuery],
    ) -> Tensor | None:
        """Returns the `[rows, topk]` selection, or None while every key fits in one.

        Each tensor-parallel rank selects for a part of the rows. `complete_query` is given that
        part's projected queries, and adds what the family's indexer does in its own way.
        """
        if rows.context <= self.topk:
            return None

        def select_for(part: slice) -> Tensor:
            projected = self.ops.linear(q_lora[part], self.q_up).unflatten(1, (self.num_heads, -1))
            query, head_weights, rotation = complete_query(projected, part)
            return self.ops.select(
                query,
                head_weights,
                self.key_cache,
                rows.only(part),
                first_position,
                self.topk,
                rotation,
            )

        return self.tp_group.split_rows(len(q_lora), select_for)
