"""Tensor parallelism. The model is cut into shards, and each rank runs its share of them, one after another.

Sums run over the shards in order, whichever rank computed them. So the bits depend on the number of shards
(`--tp-slices`), and neither on the number of ranks nor on the batch. An all-reduce would promise neither.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from kvbaton.engine.distributed.mesh import Axis
from kvbaton.rounding import cdiv, round_up

T = TypeVar("T")


class Shard(NamedTuple):
    number: int
    num_shards: int

    def part_of(self, total: int) -> slice:
        """Only a vocabulary may divide unevenly; its last shard is then short."""
        size = cdiv(total, self.num_shards)
        return slice(min(self.number * size, total), min((self.number + 1) * size, total))


WHOLE = Shard(0, 1)


@dataclass(frozen=True)
class TensorParallelGroup:
    ranks: Axis = field(default_factory=Axis)
    num_shards: int = 1

    def shard(self, make: Callable[[Shard], T]) -> "Sharded[T]":
        """Make this rank's shards of a module."""
        per_rank = self.num_shards // self.ranks.size
        numbers = range(self.ranks.rank * per_rank, (self.ranks.rank + 1) * per_rank)
        return Sharded(self, [make(Shard(number, self.num_shards)) for number in numbers])

    def ordered_sum(self, parts: list[Tensor]) -> Tensor:
        """Of every rank's parts. Each rank adds up one range of the elements, so as few bytes move as in a ring."""
        ranks = self.ranks
        if ranks.size == 1:
            return reduce(torch.add, parts)
        count = parts[0].numel()
        flat = torch.stack(parts).flatten(1)  # [my shards, elements]
        padded = torch.nn.functional.pad(flat, (0, round_up(count, ranks.size) - count))
        sent = padded.unflatten(1, (ranks.size, -1)).transpose(0, 1)  # [ranks, my shards, range]
        received = ranks.all_to_all(sent, [1] * ranks.size, [1] * ranks.size)  # [ranks, their shards, my range]
        my_range = reduce(torch.add, received.flatten(0, 1))
        return ranks.all_gather(my_range)[:count].view(parts[0].shape)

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
        """The very first shard is given the residual to add, and the others None."""
        first, *others = self.shards
        outputs = [run(first, residual if self.group.ranks.rank == 0 else None)]
        outputs += [run(shard, None) for shard in others]
        return self.group.ordered_sum(outputs)

    def concat(self, run: Callable[[T], Tensor], width: int) -> Tensor:
        """The shards' columns side by side, without any padding past `width`."""
        if self.group.num_shards == 1:
            return run(self.shards[0])
        own = torch.stack([run(shard) for shard in self.shards])
        outputs = self.group.ranks.all_gather(own)  # [shards, rows, columns]
        return outputs.transpose(0, 1).flatten(1)[:, :width]
