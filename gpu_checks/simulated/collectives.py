"""Plays NCCL: a collective on device tensors is work on a stream, and has a communicator apart from the host's."""

from collections.abc import Callable
from datetime import timedelta
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gpu_checks.simulated.card import Card, caller
from gpu_checks.simulated.streams import DeviceFault
from gpu_checks.simulated.tensors import DeviceTensor, allocations_of

_TIMEOUT = timedelta(minutes=5)


def _bytes_of(tensor: Tensor) -> Tensor:
    """Returns `[rows, bytes]` of the same memory."""
    if not isinstance(tensor, DeviceTensor) or not tensor.is_contiguous():
        raise DeviceFault(f"NCCL is given a tensor that is on the host or not contiguous, at {caller()}")
    return tensor.host.view(len(tensor), -1).view(torch.uint8)


@cache
def _communicator(group: Any, peer: int | None = None) -> Any:
    """Is made through the store at its first use, as NCCL's is. Sends have one for each pair of ranks, as in torch."""
    group = group or dist.group.WORLD
    ranks = dist.get_process_group_ranks(group)
    if peer is not None:
        ranks = sorted([dist.get_rank(), ranks[peer]])
    prefix = f"simulated/{group.group_name}/{ranks}/{peer is None}"
    store = dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())
    return dist.ProcessGroupGloo(store, ranks.index(dist.get_rank()), len(ranks), _TIMEOUT)


def _start_with_peer(operation: str, memory: Tensor, group: Any, peer: int) -> Any:
    pair = _communicator(group, peer)
    return getattr(pair, operation)([memory], 1 - pair.rank(), 0)


class _Send:
    """Runs beside the stream's later work. `wait` makes the stream wait, and not the host."""

    def __init__(self, card: Card, start: Callable[[], Any]) -> None:
        self._card = card
        self._started: list[Any] = []
        card.launch(lambda: self._started.append(start()), is_awaited=True)

    def wait(self) -> None:
        self._card.launch(lambda: self._started.pop().wait())


class Collectives:
    """Has replacements for functions of `torch.distributed`. Host tensors still go to the real ones."""

    def __init__(self, card: Card, all_gather: Callable[..., Any]) -> None:
        self._card = card
        self._all_gather = all_gather
        self._all_to_all = dist.all_to_all_single
        self._isend = dist.isend
        self._recv = dist.recv
        self._init_process_group = dist.init_process_group

    def init_process_group(self, backend: str, *args: Any, **kwargs: Any) -> None:
        if "nccl" not in backend:
            raise DeviceFault(f"the process groups have no backend for the device, but only {backend}")
        self._init_process_group("gloo", *args, **kwargs)

    def all_gather(self, out: Tensor, x: Tensor, group: Any = None) -> None:
        if x.is_cpu:
            return self._all_gather(out, x, group)
        target = _bytes_of(out)
        source = _bytes_of(x)
        return self._launch(lambda: _communicator(group)._allgather_base(target, source).wait(), [out, x])

    def all_to_all(
        self, out: Tensor, x: Tensor, num_received: list[int], num_sent: list[int], group: Any = None
    ) -> None:
        if x.is_cpu:
            return self._all_to_all(out, x, num_received, num_sent, group)
        target = _bytes_of(out)
        source = _bytes_of(x)
        sizes = (list(num_received), list(num_sent))
        return self._launch(lambda: _communicator(group).alltoall_base(target, source, *sizes).wait(), [out, x])

    def isend(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if x.is_cpu:
            return self._isend(x, *args, **kwargs)
        return _Send(self._card, partial(_start_with_peer, "send", _bytes_of(x), kwargs["group"], kwargs["group_dst"]))

    def recv(self, out: Tensor, *args: Any, **kwargs: Any) -> Any:
        if out.is_cpu:
            return self._recv(out, *args, **kwargs)
        start = partial(_start_with_peer, "recv", _bytes_of(out), kwargs["group"], kwargs["group_src"])
        return self._launch(lambda: start().wait(), [out])

    def _launch(self, work: Callable[[], object], tensors: list[Tensor]) -> None:
        self._card.launch(work, allocations_of(tensors), is_awaited=True)
