"""Carries out tasks on this process's rank, whether it leads or follows."""

import time
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from kvbaton.engine.checkpoint.source import WeightSource
from kvbaton.engine.checkpoint.updates import open_update
from kvbaton.engine.distributed.mesh import RankUnreachableError, make_stage_axis
from kvbaton.engine.runner.model_loader import LoadedModel
from kvbaton.engine.runner.runner import ModelRunner
from kvbaton.engine.runner.warm_up import warm_up_update
from kvbaton.engine.runner.weight_sets import WeightSet, return_freed_memory
from kvbaton.engine.scheduler.step import StepPlan
from kvbaton.server.protocol import rank_messages as tasks
from kvbaton.server.protocol.timeouts import RANK_TIMEOUT_S
from kvbaton.server.worker.events import StepDone
from kvbaton.server.worker.ranks.links import abort_worker
from kvbaton.server.worker.ranks.step_gate import StepGate
from kvbaton.transport.base import Range, Transport, page_checksums


class LocalRank:
    """Owns one rank's runner and transport, and the threads that use the runner and its pool."""

    def __init__(self, runner: ModelRunner, transport: Transport) -> None:
        """Must be called on all the ranks at the same time."""
        sizes = runner.config.parallel_sizes
        self.runner = runner
        self.transport = transport
        self._pool = runner.pool.memory
        self._bytes = self._pool.reshape(-1)
        self._leader = sizes.leader_of(sizes.coordinates_of(runner.mesh.rank).group)
        # Pages have a process group of their own, so that no step waits behind a page.
        self._page_process_group = dist.new_group(backend="gloo") if sizes.num_ranks > 1 else None
        has_graphs = runner.ops.device.type == "cuda"  # if not, nothing pauses the steps
        self._step_gate = StepGate(make_stage_axis(sizes.dp * sizes.tp if has_graphs else 1))
        self._step_thread = ThreadPoolExecutor(1, "step")
        self._checksum_thread = ThreadPoolExecutor(1, "checksum")
        self._page_thread = ThreadPoolExecutor(1, "page")
        self._trim_thread = ThreadPoolExecutor(1, "trim")
        self._weights_thread = ThreadPoolExecutor(1, "weights")
        self._loaded: LoadedModel | None = None  # between `LoadShare` and `KeepShare`

    def start(self, task: tasks.RankTask) -> "Future[Any]":
        """Returns at once. Tasks that share a thread run in the order in which they were started."""
        match task:
            case tasks.RunStep(plan):
                return self._step_thread.submit(self._run_step, plan)
            case tasks.ExpectWrites(expected):
                self.transport.expect_writes(expected)
            case tasks.WriteRanges(descriptor, ranges):
                return self.transport.write(descriptor, [Range(*each) for each in ranges])
            case tasks.PingTransport():
                return self.transport.ping()
            case tasks.ChecksumShare():
                return self._checksum_thread.submit(self._checksums, task)
            case tasks.TakePage(page, part):
                return self._page_thread.submit(self._take_page, page, part)
            case tasks.GivePage(page, part):
                return self._page_thread.submit(self._give_page, page, part)
            case tasks.TrimPage(page, num_tokens):
                return self._trim_thread.submit(self.runner.pool.trim, page, num_tokens)
            case tasks.LoadShare(source, only_read):
                return self._weights_thread.submit(self._load_share, source, only_read)
            case tasks.KeepShare(digest):
                return self._weights_thread.submit(self._keep_share, digest)
            case tasks.DropWeights(weights_id):
                return self._weights_thread.submit(self.runner.weights.drop, weights_id)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def read_part(self, page: int, part: tasks.PagePart) -> np.ndarray:
        """Returns a view of a CPU's pool, or a copy from a GPU's."""
        return self._bytes[self._locate(page, part)]

    def write_part(self, page: int, part: tasks.PagePart, content: np.ndarray) -> None:
        self._bytes[self._locate(page, part)] = content

    def send_bytes(self, content: np.ndarray, rank: int) -> None:
        self._move_bytes(dist.isend, content, rank)

    def receive_bytes(self, content: np.ndarray, rank: int) -> None:
        self._move_bytes(dist.irecv, content, rank)

    def _locate(self, page: int, part: tasks.PagePart) -> slice:
        in_page = self.runner.pool.held.locate(part.offsets)
        page_start = page * self._pool.shape[1]
        return slice(page_start + in_page.start, page_start + in_page.stop)

    def _run_step(self, plan: StepPlan) -> StepDone:
        try:
            with self._step_gate.step():
                began = time.perf_counter()
                output = self.runner.step(plan)
        except RankUnreachableError as error:
            abort_worker(f"a step could not reach another rank ({error})")
        return StepDone(output.results, time.perf_counter() - began, output.groups_are_busy)

    def _checksums(self, task: tasks.ChecksumShare) -> list[int]:
        """XORs the checksums of each page's pieces, so workers with equal boundaries get equal sums."""
        inner_edges = [offset for offset in task.boundaries if offset in task.part.offsets]
        totals = [0] * len(task.pages)
        for start, stop in pairwise(sorted({*task.part, *inner_edges})):
            labels = [b"%s %d" % (label, start) for label in task.labels]
            sums = page_checksums(self._pool, task.pages, labels, self.runner.pool.held.locate(range(start, stop)))
            totals = [total ^ piece_sum for total, piece_sum in zip(totals, sums, strict=True)]
        return totals

    def _load_share(self, source: WeightSource, only_read: bool) -> list[int]:
        """Uses no collective, since steps may run meanwhile."""
        checkpoint, _ = open_update(self.runner.config.checkpoints["target"], source)
        if only_read:
            return self.runner.weights.digest(checkpoint)
        try:
            self._loaded = self.runner.weights.load(checkpoint)
        except Exception as error:
            # The task's future keeps the error, whose frames would keep the half-loaded weights.
            traceback.clear_frames(error.__traceback__)
            raise
        return self._loaded.read_digests

    def _keep_share(self, digest: str | None) -> None:
        added = self.runner.weights.add(self._loaded.model, digest) if self._loaded and digest else None
        self._loaded = None
        return_freed_memory()
        if added:
            self._warm_up(added)

    def _warm_up(self, weights: WeightSet) -> None:
        """Takes turns with the steps, so that requests on the old weights go on."""
        try:
            warm_up_update(self.runner, weights, self._step_gate.pause)
        except Exception as error:  # the other ranks would wait in this rank's collectives for ever
            abort_worker(f"the new weights' graphs could not be captured ({error!r})")

    def _move_bytes(self, start: Any, content: np.ndarray, rank: int) -> None:
        try:
            work = start(torch.from_numpy(content), rank, self._page_process_group)
            work.wait(timedelta(seconds=RANK_TIMEOUT_S))
        except RuntimeError:  # to report a miss would free a page that a rank may yet write
            abort_worker(f"a page did not pass between this rank and rank {rank}")

    def _take_page(self, page: int, part: tasks.PagePart) -> None:
        content = np.empty(len(part.offsets), np.uint8)  # gloo cannot reach a GPU's pool
        self.receive_bytes(content, self._leader)
        self.write_part(page, part, content)

    def _give_page(self, page: int, part: tasks.PagePart) -> None:
        self.send_bytes(self.read_part(page, part), self._leader)
