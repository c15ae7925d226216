"""Turns each command of a leader's core into tasks for the ranks of its data-parallel group."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from functools import reduce
from operator import xor
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from kvbaton.engine.cache.layout import HeldBytes
from kvbaton.engine.checkpoint.digests import weights_digest
from kvbaton.engine.checkpoint.source import WeightSource
from kvbaton.server.protocol import rank_messages as tasks
from kvbaton.server.protocol.messages import Peer
from kvbaton.server.protocol.rank_messages import PagePart
from kvbaton.server.worker.events import StepDone
from kvbaton.server.worker.ranks.links import RankLinks
from kvbaton.server.worker.ranks.local import LocalRank

T = TypeVar("T")


class HeldPart(NamedTuple):
    """Says which ranks hold a part of every page: all of a stage's, or for a shard's fields only one."""

    part: PagePart
    ranks: list[int]


class _RankPool(NamedTuple):
    """Describes one rank's pool to a writer. A group's descriptor is a list of these."""

    descriptor: bytes
    parts: list[PagePart]  # of every page

    @property
    def held(self) -> HeldBytes:
        return HeldBytes(tuple(part.offsets for part in self.parts))


def _rank_pools(descriptor: bytes) -> list[_RankPool]:
    return msgspec.msgpack.decode(descriptor, type=list[_RankPool])


def _held_parts(pools: dict[int, _RankPool]) -> list[HeldPart]:
    """Divides a page where its holders change."""
    ranks_by_part: defaultdict[PagePart, list[int]] = defaultdict(list)
    for rank, pool in pools.items():
        for part in pool.parts:
            ranks_by_part[part].append(rank)
    return [HeldPart(part, ranks) for part, ranks in sorted(ranks_by_part.items())]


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


def _join_parts(sums_by_part: list[list[int]]) -> list[int]:
    """Returns each page's checksum, from those of its parts."""
    return [reduce(xor, pieces) for pieces in zip(*sums_by_part, strict=True)]


def _agree_on_checksums(sums_by_part_and_rank: list[list[list[int]]]) -> list[int | None]:
    sums: list[int | None] = list(_join_parts([sums_by_rank[0] for sums_by_rank in sums_by_part_and_rank]))
    for sums_by_rank in sums_by_part_and_rank:
        for index, copies in enumerate(zip(*sums_by_rank, strict=True)):
            if len(set(copies)) > 1:
                sums[index] = None
    return sums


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
        self._pools: dict[int, _RankPool] = {}
        for rank in self._ranks:
            place = sizes.coordinates_of(rank)
            held = config.layout.bytes_of(config.stages[place.stage], place.tp_rank)
            parts = [PagePart(each.start, each.stop) for each in held.ranges]
            self._pools[rank] = _RankPool(links.ranks[rank].descriptor, parts)
        self.parts = _held_parts(self._pools)
        self.descriptor = msgspec.msgpack.encode(list(self._pools.values()))
        self.whole_page = PagePart(0, config.layout.page_bytes)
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

    def write(self, descriptor: bytes, sources: list[int], targets: list[int], part: PagePart) -> "Future[None]":
        """Writes that part of some pages to a peer. Each of the peer's ranks gets the bytes that it holds.

        Ranks that hold the same bytes take turns at the pages. But the last page may be partial, and
        those ranks may differ in its unused slots. So that page always goes from the first rank, which
        takes the checksums.
        """
        turn = next(self._write_turns)
        writes = []
        for peer_rank, peer_pool in enumerate(_rank_pools(descriptor)):
            ranges_by_rank: defaultdict[int, list[tasks.ByteRange]] = defaultdict(list)
            for (own_part, ranks), peer_part in itertools.product(self._parts_within(part), peer_pool.parts):
                if common := own_part.common_with(peer_part):
                    # Ranks that share a part have it at the start of their pages, which are equally long.
                    *whole_pages, last_page = _byte_ranges(common, self._pools[ranks[0]], peer_pool, sources, targets)
                    for index, rank in enumerate(ranks):
                        ranges_by_rank[rank] += whole_pages[(index + peer_rank + turn) % len(ranks) :: len(ranks)]
                    ranges_by_rank[ranks[0]].append(last_page)
            for rank, ranges in ranges_by_rank.items():
                if ranges:
                    writes.append(self._start(rank, tasks.WriteRanges(peer_pool.descriptor, ranges)))
        return _when_all(writes, _ignore)

    def copy_part(self, page: int, part: PagePart, source_rank: int, target_rank: int) -> "Future[Any]":
        """Copies a part of a page between two ranks that hold it."""
        target_pool = self._pools[target_rank]
        ranges = _byte_ranges(part, self._pools[source_rank], target_pool, [page], [page])
        return self._start(source_rank, tasks.WriteRanges(target_pool.descriptor, ranges))

    def route_to(self, descriptor: bytes) -> str:
        """Names the ways that this rank's writes take to the ranks of that peer."""
        routes = {self.local.transport.route_to(pool.descriptor) for pool in _rank_pools(descriptor)}
        return ", ".join(sorted(routes - {""}))

    def boundaries(self, descriptor: bytes, part: PagePart) -> list[int]:
        """Returns the offsets at which that part of a page begins, or passes to other ranks here or in the peer."""
        pools = itertools.chain(self._pools.values(), _rank_pools(descriptor))
        starts = {each.start for pool in pools for each in pool.parts if each.start in part.offsets}
        return sorted((starts | {part.start}) - {0})

    def trim_page(self, task: tasks.TrimPage) -> "Future[None]":
        return _when_all([self._start(rank, task) for rank in self._ranks], _ignore)

    def ping_transports(self) -> "Future[None]":
        return _when_all([self._start(rank, tasks.PingTransport()) for rank in self._ranks], _ignore)

    def checksums(self, task: tasks.ChecksumShare) -> "Future[list[int]]":
        """Takes the checksums of the task's part of each page, as the first rank that holds each byte has it."""
        parts = self._parts_within(task.part)
        return _when_all([self._start(ranks[0], replace(task, part=part)) for part, ranks in parts], _join_parts)

    def agreed_checksums(self, task: tasks.ChecksumShare) -> "Future[list[int | None]]":
        """Takes the checksums on every rank. A page gets None if two ranks that hold the same bytes differ."""
        sums_by_part: list[Future[list[list[int]]]] = [
            _when_all([self._start(rank, replace(task, part=part)) for rank in ranks], list)
            for part, ranks in self._parts_within(task.part)
        ]
        return _when_all(sums_by_part, _agree_on_checksums)

    def _parts_within(self, wanted: PagePart) -> list[HeldPart]:
        return [HeldPart(common, ranks) for part, ranks in self.parts if (common := part.common_with(wanted))]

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


def _byte_ranges(
    part: PagePart,
    source_pool: _RankPool,
    target_pool: _RankPool,
    sources: list[int],
    targets: list[int],
) -> list[tasks.ByteRange]:
    """Returns, for each page, where a part that both pools hold lies in each of them."""
    source_starts = _starts_in(source_pool.held, part, sources)
    target_starts = _starts_in(target_pool.held, part, targets)
    size = len(part.offsets)
    return [tasks.ByteRange(*starts, size) for starts in zip(source_starts, target_starts, strict=True)]


def _starts_in(held: HeldBytes, part: PagePart, pages: list[int]) -> list[int]:
    page_bytes = len(held)
    start = held.locate(part.offsets).start
    return [page * page_bytes + start for page in pages]
