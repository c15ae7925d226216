"""A leader's handle on its group of ranks."""

import itertools
from concurrent.futures import Future
from functools import reduce
from operator import xor
from typing import Any, NamedTuple

import msgspec

from kvbaton.engine.checkpoint.loader import weights_digest
from kvbaton.engine.checkpoint.source import WeightSource
from kvbaton.engine.runner.step_deltas import StepEncoder
from kvbaton.engine.scheduler.step import ScheduledSequence
from kvbaton.server.protocol import rank_messages as orders
from kvbaton.server.worker.ranks.links import RankLinks
from kvbaton.server.worker.ranks.local import LocalRank


class StageRanks(NamedTuple):
    """Each of them has these bytes of every page."""

    held: range
    ranks: list[int]


class _PeerPool(NamedTuple):
    """One rank's. A group's descriptor is a list of these."""

    descriptor: bytes
    start: int
    stop: int


def _peer_pools(descriptor: bytes) -> list[_PeerPool]:
    return msgspec.msgpack.decode(descriptor, type=list[_PeerPool])


def _when_all(futures: list["Future[Any]"]) -> "Future[None]":
    """Done when all are, and failed if any did."""
    all_done: Future[None] = Future()
    num_done = itertools.count(1)

    def on_done(_: object) -> None:
        if next(num_done) < len(futures):
            return
        if errors := [error for future in futures if (error := future.exception())]:
            all_done.set_exception(errors[0])
        else:
            all_done.set_result(None)

    for future in futures:
        future.add_done_callback(on_done)
    return all_done


def _results(replies: list["Future[list[int]]"]) -> list[list[int]]:
    return [reply.result() for reply in replies]


class RankGroup:
    """Each method does its work on this rank and on its followers, of which there are usually none.

    Weights are the whole worker's, so rank 0 alone loads and drops them, on the ranks of every group.
    """

    def __init__(self, local: LocalRank, links: RankLinks) -> None:
        config, parallel_sizes = local.runner.config, local.runner.config.parallel_sizes
        self.local = local
        self.links = links
        self.number = parallel_sizes.place_of(local.runner.mesh.rank).group
        self.leader, *self.followers = ranks = parallel_sizes.ranks_of(self.number)
        self.stages = [
            StageRanks(
                config.layout.bytes_of(stage), [rank for rank in ranks if parallel_sizes.place_of(rank).stage == index]
            )
            for index, stage in enumerate(config.stages)
        ]
        pools = [
            _PeerPool(links.ranks[rank].descriptor, held.start, held.stop)
            for held, stage_ranks in self.stages
            for rank in stage_ranks
        ]
        self.descriptor = msgspec.msgpack.encode(pools)
        self.addresses = tuple(links.ranks[rank].peer.address for rank in self.followers)
        self._other_ranks = range(1, parallel_sizes.num_ranks)
        self._write_turns = itertools.count()
        self._step_encoder = StepEncoder(parallel_sizes.pp)
        self._expecting_writes = False

    def announce_step(self, sequences: list[ScheduledSequence]) -> None:
        if self.followers:
            step = orders.Step(self._step_encoder.encode(sequences))
            for rank in self.followers:
                self.links.tell(rank, step)

    def load_weights(self, source: WeightSource, only_read: bool) -> str:
        """Returns their digest."""
        replies = [self.links.ask(rank, orders.LoadWeights(source, only_read)) for rank in self._other_ranks]
        digest = None
        try:
            own_reads = self.local.load_weights(source, only_read)
            digest = weights_digest(list(itertools.chain(own_reads, *_results(replies))))
            return digest
        finally:
            keep = orders.KeepWeights(None if only_read else digest)
            _results([self.links.ask(rank, keep) for rank in self._other_ranks])
            self.local.keep_weights(keep.digest)

    def drop_weights(self, weights_id: bytes) -> None:
        replies = [self.links.ask(rank, orders.DropWeights(weights_id)) for rank in self._other_ranks]
        self.local.runner.drop_weights(weights_id)
        _results(replies)

    def write(self, descriptor: bytes, sources: list[int], targets: list[int]) -> "Future[None]":
        """Each of our stages sends each rank of the peer the bytes that both hold. A stage's ranks take turns at it.

        The last page may be partial, and those ranks may differ in its unused slots. So it always goes from the first
        of them, which takes the checksums.
        """
        turn, writes = next(self._write_turns), []
        for (held, writers), (peer_rank, peer) in itertools.product(self.stages, enumerate(_peer_pools(descriptor))):
            start, stop = max(held.start, peer.start), min(held.stop, peer.stop)
            if start >= stop:
                continue
            *others, last = (
                orders.ByteRange(
                    source=source * len(held) + start - held.start,
                    target=target * (peer.stop - peer.start) + start - peer.start,
                    size=stop - start,
                )
                for source, target in zip(sources, targets, strict=True)
            )
            for index, rank in enumerate(writers):
                share = others[(index + peer_rank + turn) % len(writers) :: len(writers)]
                if index == 0:
                    share.append(last)
                if share:
                    writes.append(self._ask(rank, orders.Write(peer.descriptor, share)))
        return _when_all(writes)

    def copy_page(self, page: int, size: int, source_rank: int, target_rank: int) -> "Future[Any]":
        """Between two ranks of one stage, whose pages have that many bytes."""
        whole = orders.ByteRange(source=page * size, target=page * size, size=size)
        return self._ask(source_rank, orders.Write(self.links.ranks[target_rank].descriptor, [whole]))

    def route_to(self, descriptor: bytes) -> str:
        """Names the ways that this rank's writes take to the ranks of that peer."""
        routes = {self.local.transport.route_to(pool.descriptor) for pool in _peer_pools(descriptor)}
        return ", ".join(sorted(routes - {""}))

    def cuts_for(self, descriptor: bytes) -> list[int]:
        """Where in a page one stage ends and another begins, here or in that peer."""
        starts = {pool.start for pool in _peer_pools(descriptor)} | {stage.held.start for stage in self.stages}
        return sorted(starts - {0})

    def expect_writes(self, expected: bool) -> None:
        if expected != self._expecting_writes:
            self._expecting_writes = expected
            self.local.transport.expect_writes(expected)
            for rank in self.followers:
                self.links.tell(rank, orders.ExpectWrites(expected))

    def ping_transports(self) -> "Future[None]":
        return _when_all([self._ask(rank, orders.PingTransport()) for rank in (self.leader, *self.followers)])

    def checksums(self, pages: list[int], labels: list[bytes], cuts: list[int]) -> list[int]:
        """Of whole pages, as the first rank of each stage has them. It waits."""
        (sums,) = self._checksums_by_tp_rank(orders.Checksum(pages, labels, cuts), num_tp_ranks=1)
        return sums

    def agreed_checksums(self, pages: list[int], labels: list[bytes], cuts: list[int]) -> list[int | None]:
        """None for a page on which a stage's ranks differ."""
        by_tp_rank = self._checksums_by_tp_rank(orders.Checksum(pages, labels, cuts), len(self.stages[0].ranks))
        return [sums[0] if len(set(sums)) == 1 else None for sums in zip(*by_tp_rank, strict=True)]

    def _checksums_by_tp_rank(self, order: orders.Checksum, num_tp_ranks: int) -> list[list[int]]:
        ranks = [[stage.ranks[tp_rank] for stage in self.stages] for tp_rank in range(num_tp_ranks)]
        replies = {rank: self.links.ask(rank, order) for rank in itertools.chain(*ranks) if rank != self.leader}
        sums = {self.leader: self.local.checksums(order.pages, order.labels, order.cuts)}
        sums |= {rank: reply.result() for rank, reply in replies.items()}
        by_stage = ([sums[rank] for rank in across_stages] for across_stages in ranks)
        return [[reduce(xor, pieces) for pieces in zip(*stages, strict=True)] for stages in by_stage]

    def _ask(self, rank: int, order: orders.Order) -> "Future[Any]":
        future = self.local.carry_out(order) if rank == self.leader else self.links.ask(rank, order)
        assert future is not None
        return future
