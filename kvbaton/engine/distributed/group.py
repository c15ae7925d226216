"""Tensor parallelism. The model is split into shards, and each rank runs its own shards in turn.

Sums over the shards have one order, whichever rank computed them. So the bits depend on the number
of shards (`--tp-slices`), and neither on the number of ranks nor on the batch. An all-reduce would
promise neither.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from kvbaton.engine.distributed.even_exchange import EvenExchange
from kvbaton.engine.distributed.experts import ExpertParallel, Experts, RoutedExchange
from kvbaton.engine.distributed.mesh import Axis
from kvbaton.kernels.ops import DeviceOps, HostOps, Ops
from kvbaton.rounding import cdiv

T = TypeVar("T")

# If a rank's parts of a sum have at most this many bytes, every rank gathers them whole. A second
# exchange would cost more than the bytes that it saves.
_GATHERED_BYTES = 1 << 20


class Shard(NamedTuple):
    number: int
    num_shards: int

    def part_of(self, total: int) -> slice:
        """Returns this shard's range. Only a vocabulary's last range may be short."""
        size = cdiv(total, self.num_shards)
        return slice(min(self.number * size, total), min((self.number + 1) * size, total))


WHOLE = Shard(0, 1)


def _split_evenly(x: Tensor, num_ranges: int) -> Tensor:
    """Splits the last dimension into equal ranges, after padding it with zeros if need be."""
    padding = -x.shape[-1] % num_ranges
    if padding:
        x = torch.nn.functional.pad(x, (0, padding))
    return x.unflatten(-1, (num_ranges, -1))


@dataclass(frozen=True)
class TensorParallelGroup:
    ranks: Axis = field(default_factory=Axis)
    num_shards: int = 1
    device_ops: DeviceOps | None = None  # if set, shards are added by `tree_sum`

    def shard(self, make: Callable[[Shard], T]) -> "Sharded[T]":
        """Makes this rank's shards of a module."""
        per_rank = self.num_shards // self.ranks.size
        numbers = range(self.ranks.rank * per_rank, (self.ranks.rank + 1) * per_rank)
        return Sharded(self, [make(Shard(number, self.num_shards)) for number in numbers])

    def spread_experts(
        self,
        ops: Ops,
        data_parallel: Axis,
        num_experts: int,
        hidden_size: int,
        experts_per_token: int,
        load_experts: Callable[[slice], Experts],
    ) -> ExpertParallel | None:
        """Spreads this rank's share of a layer's experts over the data-parallel groups.

        Returns None if there is only one such group.
        """
        if data_parallel.size == 1:
            return None
        shards = self.shard(lambda shard: range(num_experts)[shard.part_of(num_experts)]).shards
        if self.device_ops:
            return EvenExchange(self.device_ops, data_parallel, shards, hidden_size, experts_per_token, load_experts)
        assert isinstance(ops, HostOps)
        return RoutedExchange(ops, data_parallel, range(shards[0].start, shards[-1].stop), hidden_size, load_experts)

    def ordered_sum(self, parts: list[Tensor]) -> Tensor:
        """Adds every rank's parts, from first to last. Each rank adds one range of the elements."""
        if self.ranks.size == 1:
            return reduce(torch.add, parts)
        own_parts = torch.stack(parts).flatten(1)  # [own shards, elements]
        range_sum = reduce(torch.add, self._scatter_ranges(own_parts))
        return self._gather_ranges(range_sum, parts[0].shape)

    def tree_sum(self, ops: DeviceOps, parts: list[Tensor], residual: Tensor | None) -> Tensor:
        """Adds every rank's parts as a binary tree of neighbours, and then adds the residual.

        Every node is rounded to `--dtype`. A rank first adds the subtrees that it has whole, so
        with a power of two of shards it sends only one tensor.
        """
        ranks = self.ranks
        shape = parts[0].shape
        parts = [part.to(ops.zero.dtype).flatten() for part in parts]
        while len(parts) % 2 == 0:
            parts = [left + right for left, right in zip(parts[::2], parts[1::2], strict=True)]
        subtrees = torch.stack(parts) if len(parts) > 1 else parts[0][None]  # [subtrees, elements]
        if residual is not None:
            residual = residual.flatten()
        if ranks.size == 1 or subtrees.nbytes <= _GATHERED_BYTES:
            return ops.add_parts(ranks.all_gather(subtrees), residual).view(shape)

        own_range = self._scatter_ranges(subtrees)
        if residual is not None:
            residual = _split_evenly(residual, ranks.size)[ranks.rank]
        return self._gather_ranges(ops.add_parts(own_range, residual), shape)

    def _scatter_ranges(self, own_parts: Tensor) -> Tensor:
        """Trades `[own parts, elements]` for `[all parts, this rank's range of elements]`."""
        sent = _split_evenly(own_parts, self.ranks.size).transpose(0, 1)  # [ranks, own parts, range]
        return self.ranks.even_all_to_all(sent).flatten(0, 1)

    def _gather_ranges(self, own_range: Tensor, shape: torch.Size) -> Tensor:
        """Joins every rank's range of the elements, and drops the padding."""
        return self.ranks.all_gather(own_range)[: shape.numel()].view(shape)

    def split_rows(self, num_rows: int, run: Callable[[slice], Tensor]) -> Tensor:
        """Has each rank `run` a range of the rows, and returns every row's result on every rank.

        This is for work that is not split into shards.
        """
        ranks = self.ranks
        if ranks.size == 1 or num_rows == 1:
            return run(slice(None))
        size = cdiv(num_rows, ranks.size)
        start = ranks.rank * size
        # A range that would pass the last row moves back, so that all ranges have the same size.
        overhang = max(0, start + size - num_rows)
        result = run(slice(start - overhang, start + size - overhang))
        if overhang:
            result = result.roll(-overhang, 0)
        return ranks.all_gather(result)[:num_rows]


@dataclass(frozen=True)
class Sharded(Generic[T]):
    """This rank's shards of one module, and the two ways to combine all the shards' outputs."""

    group: TensorParallelGroup
    shards: list[T]

    @property
    def first(self) -> T:
        return self.shards[0]

    def sum(self, run: Callable[[T, Tensor | None], Tensor], residual: Tensor | None) -> Tensor:
        """Returns the residual plus the outputs of every rank's shards.

        `run(shard, addend)` must return the shard's output plus the addend, if there is one.
        """
        ops = self.group.device_ops
        if ops and self.group.num_shards > 1:
            return self.group.tree_sum(
                ops,
                [run(shard, ops.zero) for shard in self.shards],
                residual,
            )
        # In an ordered sum, the first shard of the first rank adds the residual.
        first, *others = self.shards
        outputs = [run(first, residual if self.group.ranks.rank == 0 else None)]
        outputs += [run(shard, None) for shard in others]
        return self.group.ordered_sum(outputs)

    def concat(self, run: Callable[[T], Tensor], width: int) -> Tensor:
        """Returns all the shards' outputs side by side, without the padding past `width`."""
        if self.group.num_shards == 1:
            return run(self.first)
        outputs = [run(shard) for shard in self.shards]
        own = torch.stack(outputs) if len(outputs) > 1 else outputs[0][None]
        gathered = self.group.ranks.all_gather(own)  # [shards, rows, columns]
        return gathered.transpose(0, 1).flatten(1)[:, :width]
