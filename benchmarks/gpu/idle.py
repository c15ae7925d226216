"""Runs the real runner on a Triton backend that launches nothing, so that only the host's work is left."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gpu_checks.allocator import CachingAllocator
from gpu_checks.geometries import Config, write_config
from gpu_checks.meta_memory import META, MetaMemory
from gpu_checks.meta_rank import EchoMesh, unread_weights
from kvbaton.engine.cache.pool import PagePool
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.distributed.mesh import Axis
from kvbaton.engine.options import EngineOptions
from kvbaton.engine.runner import runner as runner_module
from kvbaton.engine.runner.model_loader import ModelLoader
from kvbaton.engine.runner.runner import ModelRunner
from kvbaton.engine.scheduler.sequence import Sequence, SequenceParams
from kvbaton.engine.scheduler.slots import SequenceSlots
from kvbaton.engine.scheduler.step import ScheduledSequence, StepPlan
from kvbaton.kernels.cards import CARDS
from kvbaton.kernels.triton.backend import TritonOps
from kvbaton.kernels.triton.launch import Launcher

DRAFTS = 3
_PAGE = 64
_ROOM = 1 << 50  # bytes, so that one rank may have any model
_READS = ("tolist", "item", "nonzero", "cpu", "__bool__", "__int__", "__index__", "__float__")


class HostReads(TorchFunctionMode):
    """Counts the calls that would make the host wait for a device."""

    count = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += function.__name__ in _READS
        return function(*args, **kwargs or {})


class IdleLauncher(Launcher):
    """Every token is 0, so every draft is right. Other results are left unwritten, since a GPU would write them."""

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"), CARDS[90])
        self.num_captures = 0
        self.num_launches = 0  # of kernels and graphs
        self.first_replay = 0.0  # the process's CPU time then, since this was last set to zero
        # As in torch's allocator for GPUs, a large result then costs no system call.
        self._cached_memory = cache(lambda shape, dtype: torch.empty(shape, dtype=dtype))

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        if dtype == torch.int32:
            return torch.zeros(shape, dtype=dtype)
        return self._cached_memory(shape, dtype)[:]

    def run(self, kernel: Any, grid: tuple[int, ...], arguments: list[Any], options: dict[str, Any]) -> None:
        self.num_launches += 1

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        self.num_captures += 1
        result = function()

        def replay() -> Tensor:
            self.num_launches += 1
            self.first_replay = self.first_replay or time.process_time()
            return self.empty(*result.shape, dtype=result.dtype)

        return replay


@dataclass(frozen=True)
class HostOnlyAxis(Axis):
    """The hosts' messages really travel, and those that NCCL would carry do not."""

    def all_gather(self, x: Tensor) -> Tensor:
        return x.new_empty(self.size * len(x), *x.shape[1:])

    def all_to_all(self, rows: Tensor, num_sent: list[int], num_received: list[int]) -> Tensor:
        return rows.new_empty(sum(num_received), *rows.shape[1:])


def _without_memory(ops: TritonOps, function: Callable[..., Any]) -> Callable[..., Any]:
    """Has a function allocate on the meta device. That will do for whatever only kernels read."""

    @contextmanager
    def on_meta() -> Iterator[None]:
        with (
            patch.object(ops, "device", META),
            patch.object(ops.launch, "device", META),
            MetaMemory(CachingAllocator(_ROOM)),
            unread_weights(),
        ):
            yield

    return on_meta()(function)


def idle_runner(model: Config, max_running: int, context: int, groups: Axis) -> tuple[ModelRunner, IdleLauncher]:
    """Returns the first rank of the data-parallel `groups`."""
    launch = IdleLauncher()
    ops = TritonOps(launch, "bfloat16")
    finite_rows = ops.finite_rows  # torch's own ops read all the logits here, which is the device's work
    ops.finite_rows = lambda logits: finite_rows(torch.zeros(len(logits), 1))
    flags = {"max_running_requests": max_running, "speculative_num_steps": str(DRAFTS), "page_size": _PAGE}
    with tempfile.TemporaryDirectory() as folder, patch.dict("os.environ", TRITON_INTERPRET="1"):
        path = write_config(model, Path(folder))
        options = EngineOptions(path, context, "dummy", kernel_backend="triton", dp_size=groups.size, **flags)
        config = EngineConfig(options)
    replacements = {
        "load_backend": lambda *_: ops,
        "make_mesh": lambda **_: EchoMesh(dp=groups),
        "free_memory": lambda *_: _ROOM,
        "PagePool": _without_memory(ops, PagePool),
    }
    load = _without_memory(ops, ModelLoader.load)
    with patch.multiple(runner_module, **replacements), patch.object(ModelLoader, "load", load):
        return ModelRunner(config), launch


class DecodeBatch:
    """Writes the plans of sequences that all decode in every step."""

    def __init__(self, count: int, length: int, params: SequenceParams, num_drafts: int = DRAFTS) -> None:
        self._slots = SequenceSlots(count)
        self.scheduled: dict[Sequence, ScheduledSequence] = {}
        for number in range(count):
            seq = Sequence(str(number), [0] * length, length, params, _PAGE, weights_id=b"", chain_start=b"")
            seq.pages = [0] * (length // _PAGE + 8)
            self._slots.assign(seq)
            self.scheduled[seq] = self._slots.schedule(seq, chunk=None, num_drafts=num_drafts, copy_from=None)

    def next_plan(self) -> StepPlan:
        return self._slots.write_plan(self.scheduled)
