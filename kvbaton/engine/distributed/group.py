"""Tensor parallelism. The model is cut into shards, and each rank runs its share of them, one after another.

Sums run over the shards in order, whichever rank computed them. So the bits depend on the number of shards
(`--tp-slices`), and neither on the number of ranks nor on the batch. An all-reduce would promise neither.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Generic, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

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
    rank: int = 0
    size: int = 1
    num_shards: int = 1

    def shard(self, make: Callable[[Shard], T]) -> "Sharded[T]":
        """Make this rank's shards of a module."""
        per_rank = self.num_shards // self.size
        numbers = range(self.rank * per_rank, (self.rank + 1) * per_rank)
        return Sharded(self, [make(Shard(number, self.num_shards)) for number in numbers])

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's tensor, joined along the first dimension."""
        if self.size == 1:
            return x
        out = x.new_empty(self.size * len(x), *x.shape[1:])
        dist.all_gather(list(out.chunk(self.size)), x.contiguous())
        return out

    def all_gather_ints(self, values: list[int]) -> list[int]:
        return self.all_gather(torch.tensor(values, dtype=torch.int64, device="cpu")).tolist()

    def ordered_sum(self, parts: list[Tensor]) -> Tensor:
        """Of every rank's parts. Each rank adds up one range of the elements, so as few bytes move as in a ring."""
        if self.size == 1:
            return reduce(torch.add, parts)
        count = parts[0].numel()
        flat = torch.stack(parts).flatten(1)  # [my shards, elements]
        padded = torch.nn.functional.pad(flat, (0, round_up(count, self.size) - count))
        sent = padded.unflatten(1, (self.size, -1)).transpose(0, 1).contiguous()  # [ranks, my shards, range]
        received = torch.empty_like(sent)  # [ranks, their shards, my range]
        dist.all_to_all_single(received, sent)
        my_range = reduce(torch.add, received.flatten(0, 1))
        return self.all_gather(my_range)[:count].view(parts[0].shape)


@dataclass(frozen=True)
class Sharded(Generic[T]):
    """This rank's shards of one module, and the two ways to combine all the shards' outputs."""

    group: TensorParallelGroup
    shards: list[T]

    def sum(self, run: Callable[[T, Tensor | None], Tensor], residual: Tensor | None) -> Tensor:
        """The very first shard is given the residual to add, and the others None."""
        first, *others = self.shards
        outputs = [run(first, residual if self.group.rank == 0 else None)]
        outputs += [run(shard, None) for shard in others]
        return self.group.ordered_sum(outputs)

    def concat(self, run: Callable[[T], Tensor], width: int) -> Tensor:
        """The shards' columns side by side, without any padding past `width`."""
        if self.group.num_shards == 1:
            return run(self.shards[0])
        outputs = self.group.all_gather(torch.stack([run(shard) for shard in self.shards]))  # [shards, rows, columns]
        return outputs.transpose(0, 1).flatten(1)[:, :width]
