"""One rank's runner, pool and transport, and what it does with them when it is told to."""

import logging
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from kvbaton.engine.checkpoint.source import WeightSource
from kvbaton.engine.checkpoint.updates import open_update
from kvbaton.engine.distributed.mesh import RankUnreachableError
from kvbaton.engine.runner.runner import ModelRunner
from kvbaton.engine.runner.step_deltas import SequenceDelta, StepDecoder
from kvbaton.engine.runner.weight_sets import LoadedModel, return_freed_memory
from kvbaton.engine.scheduler.step import ScheduledSequence, StepResult
from kvbaton.server.protocol import rank_messages as orders
from kvbaton.server.protocol.timeouts import RANK_TIMEOUT_S
from kvbaton.server.worker.ranks.links import abort_worker
from kvbaton.transport.base import Range, Transport, page_checksums

log = logging.getLogger(__name__)


class LocalRank:
    """`carry_out` runs on the loop that starts this rank's steps, so whatever takes time goes to a thread."""

    def __init__(self, runner: ModelRunner, transport: Transport) -> None:
        """All the ranks must make theirs at the same time."""
        parallel_sizes = runner.config.parallel_sizes
        self.runner = runner
        self.transport = transport
        self._pool = runner.pool.memory
        self._leader = parallel_sizes.leader_of(parallel_sizes.place_of(runner.mesh.rank).group)
        # Pages have a process group of their own, so that no step waits behind one.
        self._page_group = dist.new_group(backend="gloo") if parallel_sizes.num_ranks > 1 else None
        self._step_decoder = StepDecoder(parallel_sizes.pp)
        self._step_thread = ThreadPoolExecutor(1, "step")
        self._checksum_thread = ThreadPoolExecutor(1, "checksum")
        self._page_thread = ThreadPoolExecutor(1, "page")
        self._weights_thread = ThreadPoolExecutor(1, "weights")
        self._loaded: LoadedModel | None = None

    def carry_out(self, order: orders.Order) -> "Future[Any] | None":
        match order:
            case orders.Step(deltas):
                self._step_thread.submit(self._follow_step, deltas)
            case orders.ExpectWrites(expected):
                self.transport.expect_writes(expected)
            case orders.Write(peer, ranges):
                return self.transport.write(peer, [Range(*each) for each in ranges])
            case orders.PingTransport():
                return self.transport.ping()
            case orders.Checksum(pages, labels, cuts):
                return self._checksum_thread.submit(self.checksums, pages, labels, cuts)
            case orders.TakePage(page):
                return self._page_thread.submit(self._take_page, page)
            case orders.GivePage(page):
                return self._page_thread.submit(lambda: self.send_bytes(self._pool[page], self._leader))
            case orders.LoadWeights(source, only_read):
                return self._weights_thread.submit(self.load_weights, source, only_read)
            case orders.KeepWeights(digest):
                return self._weights_thread.submit(self.keep_weights, digest)
            case orders.DropWeights(weights_id):
                return self._weights_thread.submit(self.runner.drop_weights, weights_id)
        return None

    def step(self, sequences: list[ScheduledSequence]) -> list[StepResult]:
        try:
            return self.runner.step(sequences)
        except RankUnreachableError as error:
            abort_worker(f"a step could not reach another rank ({error})")

    def checksums(self, pages: list[int], labels: list[bytes], cuts: list[int]) -> list[int]:
        """A page's checksum is the XOR of its pieces'. So two workers that cut it at the same places get the same."""
        held = self.runner.pool.held
        edges = sorted({held.start, held.stop, *(cut for cut in cuts if cut in held)})
        totals = [0] * len(pages)
        for start, stop in pairwise(edges):
            piece_labels = [b"%s %d" % (label, start) for label in labels]
            sums = page_checksums(self._pool, pages, piece_labels, slice(start - held.start, stop - held.start))
            totals = [total ^ piece for total, piece in zip(totals, sums, strict=True)]
        return totals

    def load_weights(self, source: WeightSource, only_read: bool) -> list[int]:
        """Steps may run meanwhile, so it uses no collective."""
        checkpoint, _ = open_update(self.runner.config.checkpoints["target"], source)
        self._loaded = self.runner.load(checkpoint, only_read=only_read)
        return self._loaded.read_digests

    def keep_weights(self, digest: str | None) -> None:
        if self._loaded and digest:
            self.runner.add_weights(self._loaded.model, digest)
        self._loaded = None
        return_freed_memory()

    def send_bytes(self, content: np.ndarray, rank: int) -> None:
        self._move_bytes(dist.isend, content, rank)

    def receive_bytes(self, content: np.ndarray, rank: int) -> None:
        self._move_bytes(dist.irecv, content, rank)

    def _move_bytes(self, start: Any, content: np.ndarray, rank: int) -> None:
        try:
            start(torch.from_numpy(content), rank, self._page_group).wait(timedelta(seconds=RANK_TIMEOUT_S))
        except RuntimeError:  # to call it a miss would free a page that a rank may yet write
            abort_worker(f"a page did not pass between this rank and rank {rank}")

    def _take_page(self, page: int) -> None:
        content = np.empty(self._pool.shape[1], np.uint8)  # gloo cannot reach a GPU's pool
        self.receive_bytes(content, self._leader)
        self._pool[page] = content

    def _follow_step(self, deltas: list[SequenceDelta]) -> None:
        try:
            self.step(self._step_decoder.decode(deltas))
        except Exception:
            log.exception("a step failed")
            abort_worker("this rank is out of step")
