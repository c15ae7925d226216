"""GLM-5.3-Flash's indexer, which has one key for each *group* of a few tokens.

A row attends to the tokens of its best whole groups, and to those of the group that is not yet whole. Groups are
counted from the layer's first position. A group's key lies in the page of its last token, so with groups of 4:

    position                 0  1  2  3  4  5  6  7 | 8  9
    the key that it writes   -  -  -  0  -  -  -  1 | -  -     in most layers
    the same                 0  -  -  -  1  -  -  - | 2  -     in the MTP layer, whose key 0 is filler
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from kvbaton.engine.cache.layout import SPARE_RING_SLOTS
from kvbaton.engine.models.layers.compressed_keys import entry_rows
from kvbaton.engine.models.layers.selection import IndexQuery, KeySelector
from kvbaton.engine.runner import columns
from kvbaton.engine.runner.columns import Column, RowLayout
from kvbaton.kernels.operands import CacheWrite, Matrix, NormParams, Rows, Snapshots, TokenGroups
from kvbaton.kernels.ops import Ops

if TYPE_CHECKING:
    from torch import Tensor

    from kvbaton.engine.runner.batch import Batch

# A pass goes on from the snapshot before its first row, which must outlast that row and its drafts.
SNAPSHOT_SLOTS = SPARE_RING_SLOTS + 2


@dataclass(frozen=True)
class PositionsFrom:
    """Counts each row's position from `first`. A row before that is given 0, and its result is never read."""

    first: int

    def values(self, rows: RowLayout) -> np.ndarray:
        return np.maximum(rows.positions - self.first, 0)


@dataclass(frozen=True)
class SpanStartsFrom:
    """Counts the first position of each row's span in the same way."""

    first: int

    def values(self, rows: RowLayout) -> np.ndarray:
        return np.maximum(rows.starts - self.first, 0)


@dataclass(frozen=True)
class DensePositions:
    """Gives the position at which dense attention would see as many keys as the row's selection lists."""

    groups: TokenGroups
    topk: int  # of groups

    def values(self, rows: RowLayout) -> np.ndarray:
        num_whole = (rows.positions + 1 - self.groups.first) // self.groups.size
        return rows.positions - np.maximum(num_whole - self.topk, 0) * self.groups.size


def batch_columns(groups: TokenGroups, topk: int) -> Iterator[Column]:
    yield PositionsFrom(groups.first)
    yield SpanStartsFrom(groups.first)
    yield DensePositions(groups, topk)
    yield columns.RingSlots(SNAPSHOT_SLOTS)
    yield columns.PreviousRingSlots(SNAPSHOT_SLOTS)
    yield columns.EntrySlots(groups.size, groups.lead)
    yield columns.LastEntries(groups.size, groups.lead)


@dataclass(kw_only=True)
class PooledIndexer:
    """For each channel, a group's key is a softmax-weighted mean of its tokens' normed keys."""

    ops: Ops
    selector: KeySelector  # counts in groups
    groups: TokenGroups
    head_weights: Matrix
    key_norm: NormParams
    position_bias: Tensor  # [group size, width], which is added to the softmax's scores
    snapshots: Tensor

    @property
    def input_width(self) -> int:
        return 2 * self.position_bias.shape[1]

    def cache_writes(self, inputs: Tensor, batch: Batch) -> list[CacheWrite]:
        """A row of `inputs` has a token's key, and then its scores."""
        groups = self.groups
        norm = self.key_norm
        keys = inputs[:, : len(norm.weight)]
        self.ops.norm(keys, norm.weight, norm.eps, norm.bias, out=keys)
        snapshots = Snapshots(
            field=self.snapshots,
            previous_slots=batch.columns[columns.PreviousRingSlots(SNAPSHOT_SLOTS)],
            slots=batch.columns[columns.RingSlots(SNAPSHOT_SLOTS)],
            overlap=1,
        )
        positions = batch.columns[PositionsFrom(groups.first)]
        starts = batch.columns[SpanStartsFrom(groups.first)]
        pooled = self.ops.compress(inputs, self.position_bias, snapshots, positions, starts)
        slots = batch.columns[columns.EntrySlots(groups.size, groups.lead)]
        return [CacheWrite(self.selector.key_cache, slots, pooled, None, None)]

    def select(self, x: Tensor, q_lora: Tensor, batch: Batch, first_position: int) -> Tensor | None:
        groups = self.groups

        def complete_query(query: Tensor, part: slice) -> IndexQuery:
            return IndexQuery(query, self.ops.linear(x[part], self.head_weights), rotation=None)

        in_groups = entry_rows(batch, groups.size, groups.lead)
        selected = self.selector(q_lora, in_groups, first_position, complete_query)
        return None if selected is None else self.ops.expand_groups(selected, batch.rows, groups)

    def attending_rows(self, batch: Batch) -> Rows:
        return batch.rows._replace(positions=batch.columns[DensePositions(self.groups, self.selector.topk)])
