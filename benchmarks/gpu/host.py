"""Times the host's side of a GPU's decode step, on the real runner at DeepSeek-V3.2's shapes, with no kernel run.

python -m benchmarks.gpu.host

A time is the CPU time of all the rank's threads, and so includes gloo's. The other data-parallel groups are processes
that only answer. Neither the driver's share of a launch nor any time on the device is counted.
"""

import gc
import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from statistics import median
from typing import NamedTuple

import torch
import torch.distributed as dist

from benchmarks.gpu.idle import DecodeBatch, HostOnlyAxis, idle_runner
from gpu_checks.geometries import V32
from kvbaton.engine.distributed.lockstep import agree_on_batches
from kvbaton.engine.distributed.mesh import Axis, RankUnreachableError
from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.server.worker.ranks.rendezvous import calm_gloo_threads

_LENGTH = 8192
_NUM_GROUPS = 8
_NUM_STEPS = 100
_TARGET_MS = 2
_TARGET_RATIO = 2  # of a data-parallel step's time to one rank's


class StepCost(NamedTuple):
    whole_ms: float
    exposed_ms: float  # before the device gets the step's first graph
    num_launches: int


def _join(folder: str, rank: int) -> Axis:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=_NUM_GROUPS)
    calm_gloo_threads()  # as a worker does
    return HostOnlyAxis(rank, _NUM_GROUPS, dist.group.WORLD)


def _answer(folder: str, rank: int) -> None:
    """Agrees to every step as an idle group would, and does nothing else."""
    groups = _join(folder, rank)
    with suppress(RankUnreachableError):
        while True:
            with suppress(KeyError):  # it lacks the weights that the first group names
                agree_on_batches(groups, own_bounds={}, loaded_ids=[])


@contextmanager
def _data_parallel_groups() -> Iterator[Axis]:
    forks = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        others = [forks.Process(target=_answer, args=(folder, rank)) for rank in range(1, _NUM_GROUPS)]
        for process in others:
            process.start()
        try:
            yield _join(folder, rank=0)
        finally:
            for process in others:
                process.kill()


def step_cost(count: int, groups: Axis) -> StepCost:
    """Times writing a step's plan and running it."""
    runner, launch = idle_runner(V32, count, 2 * _LENGTH, groups)
    batch = DecodeBatch(count, _LENGTH, SequenceParams(999, temperature=1))
    costs = []
    for _ in range(_NUM_STEPS):
        launch.first_replay = 0.0
        launch.num_launches = 0
        began = time.process_time()
        output = runner.step(batch.next_plan())
        seconds = time.process_time() - began
        costs.append(StepCost(1000 * seconds, 1000 * (launch.first_replay - began), launch.num_launches))
        for seq, result in zip(batch.scheduled, output.results, strict=False):
            seq.tokens.extend(result.tokens)
    return StepCost(*map(median, zip(*costs, strict=True)))


def main() -> None:
    torch.set_num_threads(1)
    gc.set_threshold(50_000)  # as a worker does
    with _data_parallel_groups() as groups:
        cases = {"1, one rank": (1, Axis()), "64, one rank": (64, Axis()), f"64, {groups.size} groups": (64, groups)}
        costs = {name: step_cost(*case) for name, case in cases.items()}
    print("| Batch at 8k | Host, ms | Before the first graph, ms | Kernels and graphs launched |\n|---|---|---|---|")
    for name, cost in costs.items():
        print(f"| {name} | {cost.whole_ms:.2f} | {cost.exposed_ms:.2f} | {cost.num_launches:.0f} |")
    _, one_rank, data_parallel = (cost.whole_ms for cost in costs.values())
    ratio = data_parallel / one_rank
    print(f"\nThe target at 64 is {_TARGET_MS} ms: {'met' if one_rank <= _TARGET_MS else 'MISSED'} on this processor")
    verdict = "met" if ratio <= _TARGET_RATIO else "MISSED"
    print(f"A data-parallel step takes {ratio:.2f} times one rank's, and the target is {_TARGET_RATIO}: {verdict}")


if __name__ == "__main__":
    main()
