"""Turns each command of a leader's core into tasks for the ranks of its data-parallel group."""

import itertools
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial, reduce
from operator import xor
from typing import Any, NamedTuple, TypeVar

import msgspec

from kvbaton.engine.checkpoint.digests import weights_digest
from kvbaton.engine.checkpoint.source import WeightSource
from kvbaton.server.protocol import rank_messages as tasks
from kvbaton.server.protocol.messages import Peer
from kvbaton.server.worker.events import StepDone
from kvbaton.server.worker.ranks.links import RankLinks
from kvbaton.server.worker.ranks.local import LocalRank

T = TypeVar("T")


class StageRanks(NamedTuple):
    held: range  # the bytes of every page that each of these ranks has
    ranks: list[int]


class _RankPool(NamedTuple):
    """Describes one rank's pool to a writer. A group's descriptor is a list of these."""

    descriptor: bytes
    start: int  # the rank has the bytes from `start` to `stop` of every page
    stop: int


def _rank_pools(descriptor: bytes) -> list[_RankPool]:
    return msgspec.msgpack.decode(descriptor, type=list[_RankPool])


def _when_all(futures: list["Future[Any]"], combine: Callable[[list[Any]], T]) -> "Future[T]":
    """Combines the futures' results. If any has failed, it still waits for all, and then fails."""
    combined: Future[T] = Future()
    num_done = itertools.count(1)

    def on_done(_: object) -> None:
        if next(num_done) < len(futures):
            return
        try:
            result = combine([future.result() for future in futures])
        except Exception as error:
            combined.set_exception(error)
        else:
            combined.set_result(result)

    for future in futures:
        future.add_done_callback(on_done)
    return combined


def _ignore(results: list[Any]) -> None:
    return None


def _join_stages(sums_by_stage: list[list[int]]) -> list[int]:
    """Returns each page's checksum, from those of its stages' bytes."""
    return [reduce(xor, pieces) for pieces in zip(*sums_by_stage, strict=True)]


def _agree_on_checksums(num_stages: int, sums_by_rank: list[list[int]]) -> list[int | None]:
    """Takes all the stages' sums for the first tensor-parallel rank, then for the second, and so on."""
    starts = range(0, len(sums_by_rank), num_stages)
    copies = [_join_stages(sums_by_rank[start : start + num_stages]) for start in starts]
    return [sums[0] if len(set(sums)) == 1 else None for sums in zip(*copies, strict=True)]


class RankGroup:
    """Gives each task to this rank and to its followers, of which there are usually none.

    Weights belong to the whole worker, so rank 0 alone loads and drops them, on every group's ranks.
    """

    def __init__(self, local: LocalRank, links: RankLinks) -> None:
        config = local.runner.config
        sizes = config.parallel_sizes
        self.local = local
        self.links = links
        self.number = sizes.coordinates_of(local.runner.mesh.rank).group
        self._ranks = sizes.ranks_of(self.number)
        self.leader, *self.followers = self._ranks
        self.stages: list[StageRanks] = []
        pools = []
        for index, stage in enumerate(config.stages):
            held = config.layout.bytes_of(stage)
            ranks = [rank for rank in self._ranks if sizes.coordinates_of(rank).stage == index]
            self.stages.append(StageRanks(held, ranks))
            pools += [_RankPool(links.ranks[rank].descriptor, held.start, held.stop) for rank in ranks]
        self.descriptor = msgspec.msgpack.encode(pools)
        self._ranks_of_all_groups = range(sizes.num_ranks)
        self._write_turns = itertools.count()
        self._expecting_writes = False

    def peer_of(self, group: int) -> Peer:
        """Names a data-parallel group as routers do, so that all calls to it share one connection."""
        ranks = self.local.runner.config.parallel_sizes.ranks_of(group)
        leader, *followers = (self.links.ranks[rank].peer for rank in ranks)
        return leader._replace(rank_addresses=tuple(follower.address for follower in followers))

    def run_step(self, task: tasks.RunStep) -> "Future[StepDone]":
        return self._start_on_all(task)

    def expect_writes(self, expected: bool) -> None:
        if expected != self._expecting_writes:
            self._expecting_writes = expected
            self._start_on_all(tasks.ExpectWrites(expected))

    def load_weights(self, source: WeightSource, only_read: bool) -> str:
        """Waits until every rank has loaded its share, and returns the weights' digest."""
        digest = None
        try:
            read_digests = self._run_on_whole_worker(tasks.LoadShare(source, only_read))
            digest = weights_digest(list(itertools.chain(*read_digests)))
            return digest
        finally:
            self._run_on_whole_worker(tasks.KeepShare(digest))

    def drop_weights(self, task: tasks.DropWeights) -> None:
        """Waits until every rank has freed its share."""
        self._run_on_whole_worker(task)

    def write(self, descriptor: bytes, sources: list[int], targets: list[int]) -> "Future[None]":
        """Writes pages to a peer. Each of our stages sends each of its ranks the bytes that both hold.

        A stage's ranks take turns at the pages. But the last page may be partial, and those ranks may
        differ in its unused slots. So that page always goes from the first rank, which takes the
        checksums.
        """
        turn = next(self._write_turns)
        peer_pools = _rank_pools(descriptor)
        writes = []
        for stage in self.stages:
            num_writers = len(stage.ranks)
            for peer_rank, peer_pool in enumerate(peer_pools):
                ranges = _common_ranges(stage.held, peer_pool, sources, targets)
                if not ranges:
                    continue
                *whole_pages, last_page = ranges
                for index, rank in enumerate(stage.ranks):
                    first = (index + peer_rank + turn) % num_writers
                    share = whole_pages[first::num_writers]
                    if index == 0:
                        share.append(last_page)
                    if share:
                        writes.append(self._start(rank, tasks.WriteRanges(peer_pool.descriptor, share)))
        return _when_all(writes, _ignore)

    def copy_page(self, page: int, size: int, source_rank: int, target_rank: int) -> "Future[Any]":
        """Copies a page between two ranks of one stage, whose pages have `size` bytes."""
        whole = tasks.ByteRange(source=page * size, target=page * size, size=size)
        descriptor = self.links.ranks[target_rank].descriptor
        return self._start(source_rank, tasks.WriteRanges(descriptor, [whole]))

    def route_to(self, descriptor: bytes) -> str:
        """Names the ways that this rank's writes take to the ranks of that peer."""
        routes = {self.local.transport.route_to(pool.descriptor) for pool in _rank_pools(descriptor)}
        return ", ".join(sorted(routes - {""}))

    def stage_boundaries(self, descriptor: bytes) -> list[int]:
        """Returns the offsets in a page where a later stage's bytes begin, here or in that peer."""
        own_starts = {stage.held.start for stage in self.stages}
        peer_starts = {pool.start for pool in _rank_pools(descriptor)}
        return sorted((own_starts | peer_starts) - {0})

    def ping_transports(self) -> "Future[None]":
        return _when_all([self._start(rank, tasks.PingTransport()) for rank in self._ranks], _ignore)

    def checksums(self, task: tasks.ChecksumShare) -> "Future[list[int]]":
        """Takes the checksums of whole pages, as the first rank of each stage has them."""
        return _when_all([self._start(stage.ranks[0], task) for stage in self.stages], _join_stages)

    def agreed_checksums(self, task: tasks.ChecksumShare) -> "Future[list[int | None]]":
        """Takes the checksums on every rank. A page on which a stage's ranks differ gets None."""
        replies = []
        for tp_rank in range(len(self.stages[0].ranks)):
            replies += [self._start(stage.ranks[tp_rank], task) for stage in self.stages]
        return _when_all(replies, partial(_agree_on_checksums, len(self.stages)))

    def _start(self, rank: int, task: tasks.RankTask) -> "Future[Any]":
        return self.local.start(task) if rank == self.leader else self.links.ask(rank, task)

    def _start_on_all(self, task: tasks.RankTask) -> "Future[Any]":
        """Returns the future of this rank's task. The followers send no reply."""
        for rank in self.followers:
            self.links.tell(rank, task)
        return self.local.start(task)

    def _run_on_whole_worker(self, task: tasks.RankTask) -> list[Any]:
        replies = [self._start(rank, task) for rank in self._ranks_of_all_groups]
        return [reply.result() for reply in replies]


def _common_ranges(
    held: range,
    peer_pool: _RankPool,
    sources: list[int],
    targets: list[int],
) -> list[tasks.ByteRange]:
    """Returns, for each page, the bytes that both a rank here and the peer's rank hold, if any."""
    start = max(held.start, peer_pool.start)
    stop = min(held.stop, peer_pool.stop)
    if start >= stop:
        return []
    peer_page_bytes = peer_pool.stop - peer_pool.start
    return [
        tasks.ByteRange(
            source=source * len(held) + start - held.start,
            target=target * peer_page_bytes + start - peer_pool.start,
            size=stop - start,
        )
        for source, target in zip(sources, targets, strict=True)
    ]
