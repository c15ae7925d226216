"""A worker's ranks as a device mesh, and the collectives along one of its axes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from kvbaton.refusals import InputError

T = TypeVar("T")

# Before torch 2.13, this function is named `all_gather_into_tensor`.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


class RankUnreachableError(Exception):
    """Another rank has ended or is cut off, so the cause is in that rank's log."""


@contextmanager
def reaching_ranks() -> Iterator[None]:
    """Wraps calls of `torch.distributed`, whose errors have no type of their own."""
    try:
        yield
    except torch.OutOfMemoryError:  # this is a RuntimeError too, but its cause is here
        raise
    except RuntimeError as error:
        raise RankUnreachableError(str(error)) from None


@dataclass(frozen=True)
class Axis:
    """The ranks that differ from this rank in only one coordinate of the mesh.

    They must all make the same calls in the same order.
    """

    rank: int = 0
    size: int = 1
    process_group: Any = None

    def all_gather(self, x: Tensor) -> Tensor:
        """Returns every rank's tensor, joined along the first dimension."""
        if self.size == 1:
            return x
        out = x.new_empty(self.size * len(x), *x.shape[1:])
        with reaching_ranks():
            all_gather_single(out, x.contiguous(), self.process_group)
        return out

    def all_gather_ints(self, values: list[int]) -> list[list[int]]:
        return self.all_gather(torch.tensor([values], dtype=torch.int64, device="cpu")).tolist()

    def all_to_all(self, rows: Tensor, num_sent: list[int], num_received: list[int]) -> Tensor:
        """Sends `num_sent[i]` rows to rank i, and returns the `num_received[i]` rows from each."""
        received = rows.new_empty(sum(num_received), *rows.shape[1:])
        with reaching_ranks():
            dist.all_to_all_single(
                received,
                rows.contiguous(),
                num_received,
                num_sent,
                self.process_group,
            )
        return received

    def barrier(self) -> None:
        if self.size > 1:
            self.all_gather_ints([0])  # this waits on the host, unlike NCCL's `dist.barrier`


@dataclass(frozen=True)
class Mesh:
    """Has an axis for each kind of parallelism. `pp` counts from the last stage, as ranks do."""

    rank: int = 0
    pp: Axis = field(default_factory=Axis)
    dp: Axis = field(default_factory=Axis)
    tp: Axis = field(default_factory=Axis)

    def gather_from_all(self, value: T) -> list[T]:
        """Returns every rank's value, in the ranks' order.

        It is meant for start-up, and waits until the slowest rank has loaded its weights.
        """
        values = [value] * (self.pp.size * self.dp.size * self.tp.size)
        if len(values) > 1:
            dist.all_gather_object(values, value)
        return values


def make_mesh(*, pp: int, dp: int, tp: int) -> Mesh:
    """Makes this rank's mesh. With several ranks, `torch.distributed` must be initialised."""
    if pp * dp * tp == 1:
        return Mesh()
    from torch.distributed.device_mesh import init_device_mesh

    shape = (pp, dp, tp)
    shape_by_rank = [shape] * dist.get_world_size()
    dist.all_gather_object(shape_by_rank, shape)
    if len(set(shape_by_rank)) > 1:
        # Such ranks would wait for each other in different process groups, for ever.
        raise InputError(
            "the ranks of this worker were started with different --tp-size, --dp-size or --pp-size",
        )
    # The mesh's process groups take the default group's backends, so GPU tensors still go by NCCL.
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("pp", "dp", "tp"))

    def axis(name: str) -> Axis:
        return Axis(mesh.get_local_rank(name), mesh[name].size(), mesh.get_group(name))

    return Mesh(dist.get_rank(), pp=axis("pp"), dp=axis("dp"), tp=axis("tp"))
