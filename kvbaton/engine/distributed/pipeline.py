"""What one pipeline stage passes to the next. Activations travel in the type that they have, so no bit changes."""

from itertools import islice
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from kvbaton.engine.distributed.mesh import Axis, reaching_ranks
from kvbaton.engine.models.family import Activations
from kvbaton.engine.scheduler.step import ScheduledSequence

_NO_DRAFT = -1
_NUM_TENSORS = len(Activations._fields)
_DTYPES = (torch.float32, torch.bfloat16, torch.int32)


class IntermediateTensors(NamedTuple):
    """For one batch."""

    drafts: list[list[int]]
    activations: Activations | None = None  # the first stage starts from the tokens


class StageRing:
    """A batch goes round once. The last stage drafts, and gives the drafts to the first; the layers follow.

    Every stage has the step already, so only drafts and activations are sent.
    """

    def __init__(self, stages: Axis, device: torch.device) -> None:
        self._group = stages.process_group
        self._next = (stages.rank - 1) % stages.size  # the axis counts from the last stage
        self._previous = (stages.rank + 1) % stages.size
        self._device = device
        self._sending: list[tuple[Any, Tensor]] = []  # the tensors must outlive their sends

    def begin_step(self) -> None:
        """Waits until the next stage has taken the step before, which bounds the memory of what is on its way."""
        for work, _ in self._sending:
            with reaching_ranks():
                work.wait()
        self._sending = []

    def send(self, sequences: list[ScheduledSequence], handed: IntermediateTensors) -> None:
        tensors = handed.activations or [None] * _NUM_TENSORS
        header = [0 if tensor is None else tensor.shape[1] for tensor in tensors]
        header += [0 if tensor is None else _DTYPES.index(tensor.dtype) for tensor in tensors]
        for seq, drafts in zip(sequences, handed.drafts, strict=True):
            header += drafts + [_NO_DRAFT] * (seq.num_drafts - len(drafts))  # n-grams may find none
        for tensor in (torch.tensor(header, device="cpu"), *tensors):
            if tensor is not None:
                self._send(tensor.contiguous())

    def receive(self, sequences: list[ScheduledSequence]) -> IntermediateTensors:
        size = 2 * _NUM_TENSORS + sum(seq.num_drafts for seq in sequences)
        header = iter(self._receive(torch.empty(size, dtype=torch.int64, device="cpu")).tolist())
        widths = list(islice(header, _NUM_TENSORS))
        dtypes = [_DTYPES[number] for number in islice(header, _NUM_TENSORS)]
        drafts = [[token for token in islice(header, seq.num_drafts) if token != _NO_DRAFT] for seq in sequences]
        num_rows = sum(seq.stop - seq.start for seq in sequences) + sum(map(len, drafts))
        hidden, selected, experts = (
            self._receive(torch.empty(num_rows, width, dtype=dtype, device=self._device)) if width else None
            for width, dtype in zip(widths, dtypes, strict=True)
        )
        return IntermediateTensors(drafts, None if hidden is None else Activations(hidden, selected, experts))

    @reaching_ranks()
    def _send(self, tensor: Tensor) -> None:
        self._sending.append((dist.isend(tensor, group=self._group, group_dst=self._next), tensor))

    @reaching_ranks()
    def _receive(self, tensor: Tensor) -> Tensor:
        dist.recv(tensor, group=self._group, group_src=self._previous)
        return tensor
