"""Passes drafts and activations from one pipeline stage to the next.

Activations travel in the type that they have, so no bit changes.
"""

from itertools import islice
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from kvbaton.engine.distributed.mesh import Axis, reaching_ranks
from kvbaton.engine.models.family import Activations
from kvbaton.engine.runner.sequences import SequenceStep

_NO_DRAFT = -1
_DTYPES = (torch.float32, torch.bfloat16, torch.int32)


class _Send(NamedTuple):
    work: Any
    tensor: Tensor  # which must outlive the send


class StageRing:
    """Takes a batch round the stages once. The last stage drafts, and sends the drafts to the first.

    Every stage has the plan already, so a message is only a header and the activations' tensors.
    The header has a width and a type for each field of `Activations`, and then the drafts. A width
    of 0 stands for None.
    """

    def __init__(self, stages: Axis, device: torch.device) -> None:
        self._process_group = stages.process_group
        self._next = (stages.rank - 1) % stages.size  # the axis counts from the last stage
        self._previous = (stages.rank + 1) % stages.size
        self._device = device
        self._sends: list[_Send] = []

    def wait_for_sends(self) -> None:
        """Waits until the next stage has taken all that was sent, which bounds the memory in transit."""
        for send in self._sends:
            with reaching_ranks():
                send.work.wait()
        self._sends = []

    def send(self, parts: list[SequenceStep], activations: Activations | None) -> None:
        """Sends the parts' drafts. The first stage gets no activations, since it starts from tokens."""
        header: list[int] = []
        tensors = []
        for name in Activations._fields:
            tensor = getattr(activations, name) if activations else None
            if tensor is None:
                header += [0, 0]
            else:
                header += [tensor.shape[1], _DTYPES.index(tensor.dtype)]
                tensors.append(tensor)
        for part in parts:
            if part.num_drafts:  # every stage finds the drafts from the context itself
                num_missing = part.num_drafts - len(part.drafts)  # a drafter may find none
                header += part.drafts + [_NO_DRAFT] * num_missing
        self._send(torch.tensor(header, device="cpu"))
        for tensor in tensors:
            self._send(tensor.contiguous())

    def receive(self, parts: list[SequenceStep]) -> Activations | None:
        """Gives each part its drafts, and returns the activations of the stage before, if any."""
        header_size = 2 * len(Activations._fields) + sum(part.num_drafts for part in parts)
        header_tensor = self._receive(torch.empty(header_size, dtype=torch.int64, device="cpu"))
        header = iter(header_tensor.tolist())
        formats = {name: tuple(islice(header, 2)) for name in Activations._fields}
        num_rows = 0
        for part in parts:
            if part.num_drafts:
                part.drafts = [token for token in islice(header, part.num_drafts) if token != _NO_DRAFT]
            num_rows += part.stop - part.start + len(part.drafts)
        tensors: dict[str, Any] = {}
        for name, (width, dtype_index) in formats.items():
            if width:
                buffer = torch.empty(num_rows, width, dtype=_DTYPES[dtype_index], device=self._device)
                tensors[name] = self._receive(buffer)
        return Activations(**tensors) if tensors else None

    @reaching_ranks()
    def _send(self, tensor: Tensor) -> None:
        work = dist.isend(tensor, group=self._process_group, group_dst=self._next)
        self._sends.append(_Send(work, tensor))

    @reaching_ranks()
    def _receive(self, tensor: Tensor) -> Tensor:
        dist.recv(tensor, group=self._process_group, group_src=self._previous)
        return tensor
