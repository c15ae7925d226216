"""One set of weights in memory. A runner has two while an update takes over."""

import ctypes
from typing import NamedTuple

import torch
from torch import Tensor

from kvbaton.engine.distributed.recorded_stage import RecordedStage
from kvbaton.engine.fingerprint import Fingerprint
from kvbaton.engine.models.family import Model
from kvbaton.engine.runner.batch import BatchRunner
from kvbaton.engine.speculative.drafters import Drafter


class LoadedModel(NamedTuple):
    model: Model
    rope_digest: str
    read_digests: list[int]  # this rank's


class WeightSet(NamedTuple):
    """With all that refers to them, such as recorded passes, so that dropping this frees them."""

    fingerprint: Fingerprint
    model: Model
    batch_runner: BatchRunner
    drafter: Drafter
    recorded_stage: RecordedStage | None


class KeepNothing:
    """The ops that building a model calls. With these, a checkpoint is read and digested where it would not fit."""

    device = torch.device("cpu")

    def empty(self, *shape: int) -> Tensor:
        return torch.empty(shape)

    def pack(self, weight: Tensor, bias: Tensor | None = None, scale: Tensor | None = None) -> None:
        return None


def return_freed_memory() -> None:
    """Gives freed memory back to the system.

    It collects no garbage, since a full collection holds the GIL for so long that peers would miss this worker's
    heartbeats. So weights must be in no reference cycle when they are dropped.
    """
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc would keep it
        trim(0)
