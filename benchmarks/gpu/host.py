"""The host's side of a GPU step, on the real runner with no kernel run: its time, its waits, and its captures.

python -m benchmarks.gpu.host
"""

import gc
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gpu_checks.geometries import TINY, write_config
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.options import EngineOptions
from kvbaton.engine.runner.runner import ModelRunner
from kvbaton.engine.runner.warm_up import capture_graphs
from kvbaton.engine.scheduler.sequence import Sequence, SequenceParams
from kvbaton.engine.scheduler.slots import SequenceSlots
from kvbaton.engine.scheduler.step import ScheduledSequence, StepPlan
from kvbaton.kernels.cards import CARDS
from kvbaton.kernels.triton.backend import TritonOps
from kvbaton.kernels.triton.launch import Launcher

_DRAFTS, _PAGE, _TARGET_MS = 3, 64, 2
_READS = ("tolist", "item", "nonzero", "cpu", "__bool__", "__int__", "__index__", "__float__")


class HostReads(TorchFunctionMode):
    """Counts the calls that would make the host wait for a device."""

    count = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += function.__name__ in _READS
        return function(*args, **kwargs or {})


class IdleLauncher(Launcher):
    """Every result is zeros, so every draft is right."""

    num_captures = 0
    first_replay = 0.0  # its time, since this was last set to zero

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.zeros(shape, dtype=dtype)

    def run(self, kernel: Any, grid: tuple[int, ...], arguments: list[Any], options: dict[str, Any]) -> None:
        pass

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        self.num_captures += 1
        result = function()

        def replay() -> Tensor:
            self.first_replay = self.first_replay or time.perf_counter()
            return result.clone()

        return replay


def idle_runner(max_running: int, context: int) -> tuple[ModelRunner, IdleLauncher]:
    """With its graphs captured, as at start."""
    launch = IdleLauncher(torch.device("cpu"), CARDS[90])
    flags = {"max_running_requests": max_running, "speculative_num_steps": str(_DRAFTS), "page_size": _PAGE}
    with tempfile.TemporaryDirectory() as folder, patch.dict("os.environ", TRITON_INTERPRET="1"):
        path = write_config(TINY, Path(folder))
        config = EngineConfig(EngineOptions(path, context, "dummy", kernel_backend="triton", **flags))
    with patch("kvbaton.engine.runner.runner.load_backend", lambda *_: TritonOps(launch, "bfloat16")):
        runner = ModelRunner(config)
    capture_graphs(runner, runner.newest)
    return runner, launch


class DecodeBatch:
    """Writes the plans of sequences that all decode in every step."""

    def __init__(self, count: int, length: int, params: SequenceParams, num_drafts: int = _DRAFTS) -> None:
        self._slots = SequenceSlots(count)
        self.scheduled: dict[Sequence, ScheduledSequence] = {}
        for number in range(count):
            seq = Sequence(str(number), [0] * length, length, params, _PAGE, weights_id=b"", chain_start=b"")
            seq.pages = [0] * (length // _PAGE + 8)
            self._slots.assign(seq)
            self.scheduled[seq] = self._slots.schedule(seq, chunk=None, num_drafts=num_drafts, copy_from=None)

    def next_plan(self) -> StepPlan:
        return self._slots.write_plan(self.scheduled)


def step_milliseconds(count: int, length: int) -> tuple[float, float]:
    """Times writing a step's plan and running it, and the part of that before the device gets its first graph."""
    (runner, launch), times = idle_runner(count, 2 * length), []
    batch = DecodeBatch(count, length, SequenceParams(999, temperature=1))
    for _ in range(100):
        began, launch.first_replay = time.perf_counter(), 0.0
        output = runner.step(batch.next_plan())
        times.append((time.perf_counter() - began, launch.first_replay - began))
        for seq, result in zip(batch.scheduled, output.results, strict=False):
            seq.tokens.extend(result.tokens)
    whole, exposed = (1000 * median(column) for column in zip(*times, strict=True))
    return whole, exposed


def main() -> None:
    torch.set_num_threads(1)
    gc.set_threshold(50_000)  # as a worker does
    for count in 1, 64:
        whole, exposed = step_milliseconds(count, 8192)
        print(f"A step of {count} x 8k: {whole:.2f} ms of the host, of which {exposed:.2f} before its first graph")
    print(f"The target at 64 is {_TARGET_MS} ms: {'met' if whole <= _TARGET_MS else 'MISSED'} on this processor")


if __name__ == "__main__":
    main()
