"""Tensor parallelism. The model is cut into slices, and each rank runs its share of them, one after another.

Sums run over the slices in order, whoever computed them. So the bits depend on the number of slices, and neither
on the number of ranks nor on the batch; an all-reduce would promise neither.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Generic, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


class Slice(NamedTuple):
    number: int = 0
    of: int = 1

    def cut(self, total: int) -> slice:
        """Only a vocabulary may divide unevenly; its last slice is then short."""
        size = -(-total // self.of)
        return slice(min(self.number * size, total), min((self.number + 1) * size, total))


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1
    slices: int = 1

    def gather(self, x: Tensor) -> Tensor:
        """Every rank's tensor, joined along the first dimension."""
        if self.size == 1:
            return x
        out = x.new_empty(self.size * len(x), *x.shape[1:])
        dist.all_gather(list(out.chunk(self.size)), x.contiguous())
        return out

    def everyones(self, values: list[int]) -> list[int]:
        return self.gather(torch.tensor(values, dtype=torch.int64, device="cpu")).tolist()

    def total(self, parts: list[Tensor]) -> Tensor:
        """Each rank adds up one stretch of the elements, which moves as few bytes as a ring would."""
        if self.size == 1:
            return reduce(torch.add, parts)
        count = parts[0].numel()
        padded = torch.nn.functional.pad(torch.stack(parts).flatten(1), (0, -count % self.size))
        sent = padded.unflatten(1, (self.size, -1)).transpose(0, 1).contiguous()  # [rank, my slices, stretch]
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent)
        return self.gather(reduce(torch.add, received.flatten(0, 1)))[:count].view(parts[0].shape)


class Sliced(Generic[T]):
    """This rank's slices of one module."""

    def __init__(self, group: Group, make: Callable[[Slice], T]) -> None:
        each = group.slices // group.size
        self.group = group
        self.parts = [make(Slice(group.rank * each + n, group.slices)) for n in range(each)]

    def total(self, run: Callable[[T, Tensor | None], Tensor], residual: Tensor | None) -> Tensor:
        """The first slice of all adds the residual."""
        first = residual if self.group.rank == 0 else None
        return self.group.total([run(part, None if n else first) for n, part in enumerate(self.parts)])

    def joined(self, run: Callable[[T], Tensor], width: int) -> Tensor:
        """The slices' columns, side by side."""
        if self.group.slices == 1:
            return run(self.parts[0])
        return self.group.gather(torch.stack([run(part) for part in self.parts])).transpose(0, 1).flatten(1)[:, :width]
