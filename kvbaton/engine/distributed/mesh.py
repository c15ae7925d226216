"""A worker's ranks as a device mesh, and the collectives along one of its axes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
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
    # If the ranks are several on each of several hosts: those on this host, and those in the same place on each host.
    by_host: "tuple[Axis, Axis] | None" = None

    def all_gather(self, x: Tensor) -> Tensor:
        """Returns every rank's tensor, joined along the first dimension."""
        if self.size == 1:
            return x
        out = x.new_empty(self.size * len(x), *x.shape[1:])
        with reaching_ranks():
            all_gather_single(out, x.contiguous(), self.process_group)
        return out

    def all_gather_ints(self, values: list[int]) -> list[list[int]]:
        """Returns every rank's values, by way of the hosts. No rank waits for its device.

        A step may wait for this, so it takes log2(size) hops (Bruck's algorithm), where gloo's ring would take `size`.
        """
        rows = torch.tensor([values] * self.size, dtype=torch.int64, device="cpu")  # row i is for rank + i
        distance = 1
        while distance < self.size:
            count = min(distance, self.size - distance)
            with reaching_ranks():
                source = (self.rank + distance) % self.size
                receiving = self.process_group.recv([rows[distance : distance + count]], source, 0)
                sending = self.process_group.send([rows[:count]], (self.rank - distance) % self.size, 0)
                receiving.wait()
                sending.wait()
            distance *= 2
        gathered = rows.tolist()
        return gathered[-self.rank :] + gathered[: -self.rank]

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

    def even_all_to_all(self, rows: Tensor) -> Tensor:
        """Sends row i to rank i, and returns a row from each."""
        one_each = [1] * self.size
        return self.all_to_all(rows, one_each, one_each)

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


def make_mesh(*, pp: int, dp: int, tp: int, gpus_per_host: int) -> Mesh:
    """Makes this rank's mesh. With several ranks, `torch.distributed` must be initialised."""
    if pp * dp * tp == 1:
        return Mesh()
    shape = (pp, dp, tp)
    shape_by_rank = [shape] * dist.get_world_size()
    dist.all_gather_object(shape_by_rank, shape)
    if len(set(shape_by_rank)) > 1:
        # Such ranks would wait for each other in different process groups, for ever.
        raise InputError(
            "the ranks of this worker were started with different --tp-size, --dp-size or --pp-size",
        )
    stages, groups, tensor_ranks = _make_axes(shape)
    groups_per_host, left_over = divmod(gpus_per_host, tp)
    if 1 < groups_per_host < dp and dp % groups_per_host == 0 and not left_over:
        _, across_hosts, within_host, _ = _make_axes((pp, dp // groups_per_host, groups_per_host, tp))
        groups = replace(groups, by_host=(within_host, across_hosts))
    return Mesh(dist.get_rank(), pp=stages, dp=groups, tp=tensor_ranks)


def make_stage_axis(ranks_per_stage: int) -> Axis:
    """Links all the ranks of this rank's stage, on the host. It has a process group of its own, for another thread."""
    if ranks_per_stage == 1:
        return Axis()
    process_group, _ = dist.new_subgroups(ranks_per_stage, backend="gloo")
    return Axis(dist.get_rank(process_group), ranks_per_stage, process_group)


def _make_axes(shape: tuple[int, ...]) -> list[Axis]:
    from torch.distributed.device_mesh import init_device_mesh

    # The mesh's process groups take the default group's backends, so GPU tensors still go by NCCL.
    mesh = init_device_mesh("cpu", shape)
    return [Axis(mesh.get_local_rank(number), size, mesh.get_group(number)) for number, size in enumerate(shape)]
