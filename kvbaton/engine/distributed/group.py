"""Tensor parallelism. The model is cut into shards, and each rank runs its share of them, one after another.

Sums over the shards have one order, whichever rank computed them. So the bits depend on the number of shards
(`--tp-slices`), and neither on the number of ranks nor on the batch. An all-reduce would promise neither.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from kvbaton.engine.distributed.mesh import Axis
from kvbaton.kernels.ops import DeviceOps
from kvbaton.rounding import cdiv

T = TypeVar("T")


class Shard(NamedTuple):
    number: int
    num_shards: int

    def part_of(self, total: int) -> slice:
        """Only a vocabulary may divide unevenly; its last shard is then short."""
        size = cdiv(total, self.num_shards)
        return slice(min(self.number * size, total), min((self.number + 1) * size, total))


WHOLE = Shard(0, 1)
_GATHERED_BYTES = 1 << 20  # of one rank's parts. Up to this, a second exchange would cost more than the bytes it saves


def _ranges(x: Tensor, count: int) -> Tensor:
    """The last dimension, cut into that many equal ranges."""
    padding = -x.shape[-1] % count
    return (torch.nn.functional.pad(x, (0, padding)) if padding else x).unflatten(-1, (count, -1))


@dataclass(frozen=True)
class TensorParallelGroup:
    ranks: Axis = field(default_factory=Axis)
    num_shards: int = 1
    device_ops: DeviceOps | None = None  # with these, sums are `tree_sum`s

    def shard(self, make: Callable[[Shard], T]) -> "Sharded[T]":
        """Make this rank's shards of a module."""
        per_rank = self.num_shards // self.ranks.size
        numbers = range(self.ranks.rank * per_rank, (self.ranks.rank + 1) * per_rank)
        return Sharded(self, [make(Shard(number, self.num_shards)) for number in numbers])

    def ordered_sum(self, parts: list[Tensor]) -> Tensor:
        """Of every rank's parts, from first to last. Each rank adds up one range of the elements."""
        ranks = self.ranks
        if ranks.size == 1:
            return reduce(torch.add, parts)
        count = parts[0].numel()
        flat = torch.stack(parts).flatten(1)  # [my shards, elements]
        sent = _ranges(flat, ranks.size).transpose(0, 1)  # [ranks, my shards, range]
        received = ranks.all_to_all(sent, [1] * ranks.size, [1] * ranks.size)  # [ranks, their shards, my range]
        my_range = reduce(torch.add, received.flatten(0, 1))
        return ranks.all_gather(my_range)[:count].view(parts[0].shape)

    def tree_sum(self, ops: DeviceOps, parts: list[Tensor], residual: Tensor | None) -> Tensor:
        """As a binary tree of neighbouring shards, rounded to `--dtype` at every node, and then the residual.

        A rank first adds the subtrees that it has whole. So with a power of two of shards, it sends one tensor.
        """
        ranks, shape, count = self.ranks, parts[0].shape, parts[0].numel()
        parts = [part.to(ops.zero.dtype).flatten() for part in parts]
        while len(parts) % 2 == 0:
            parts = [left + right for left, right in zip(parts[::2], parts[1::2], strict=True)]
        own = torch.stack(parts) if len(parts) > 1 else parts[0][None]
        residual = None if residual is None else residual.flatten()
        if ranks.size == 1 or own.nbytes <= _GATHERED_BYTES:
            return ops.add_parts(ranks.all_gather(own), residual).view(shape)
        sent = _ranges(own, ranks.size).transpose(0, 1)  # [ranks, my subtrees, range]
        received = ranks.all_to_all(sent, [1] * ranks.size, [1] * ranks.size).flatten(0, 1)
        my_range = ops.add_parts(received, None if residual is None else _ranges(residual, ranks.size)[ranks.rank])
        return ranks.all_gather(my_range)[:count].view(shape)

    def deal_rows(self, num_rows: int, run: Callable[[slice], Tensor]) -> Tensor:
        """For work that no shard divides. Each rank does a run of the rows, and all get every row's result."""
        ranks = self.ranks
        if ranks.size == 1 or num_rows == 1:
            return run(slice(None))
        size = cdiv(num_rows, ranks.size)
        start = ranks.rank * size
        overhang = max(0, start + size - num_rows)  # such a run moves back, so that all have the same size
        result = run(slice(start - overhang, start + size - overhang))
        return ranks.all_gather(result.roll(-overhang, 0) if overhang else result)[:num_rows]


@dataclass(frozen=True)
class Sharded(Generic[T]):
    """This rank's shards of one module, and the two ways to combine all the shards' outputs."""

    group: TensorParallelGroup
    shards: list[T]

    def sum(self, run: Callable[[T, Tensor | None], Tensor], residual: Tensor | None) -> Tensor:
        """`run` adds what it is given to its output. In an ordered sum, the very first shard adds the residual."""
        if (ops := self.group.device_ops) and self.group.num_shards > 1:
            return self.group.tree_sum(ops, [run(shard, ops.zero) for shard in self.shards], residual)
        first, *others = self.shards
        outputs = [run(first, residual if self.group.ranks.rank == 0 else None)]
        outputs += [run(shard, None) for shard in others]
        return self.group.ordered_sum(outputs)

    def concat(self, run: Callable[[T], Tensor], width: int) -> Tensor:
        """The shards' columns side by side, without any padding past `width`."""
        if self.group.num_shards == 1:
            return run(self.shards[0])
        own = torch.stack([run(shard) for shard in self.shards]) if self.shards[1:] else run(self.shards[0])[None]
        outputs = self.group.ranks.all_gather(own)  # [shards, rows, columns]
        return outputs.transpose(0, 1).flatten(1)[:, :width]
