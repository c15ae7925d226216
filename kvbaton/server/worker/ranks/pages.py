"""Shows the pools of a group's ranks as one pool, for the host tier and the store.

Those two keep whole pages, so that workers of any parallel sizes can share them.
"""

import threading
from concurrent.futures import wait
from itertools import groupby

import numpy as np

from kvbaton.server.protocol.rank_messages import ChecksumShare, GivePage, TakePage
from kvbaton.server.protocol.timeouts import RANK_TIMEOUT_S
from kvbaton.server.worker.ranks.group import RankGroup, StageRanks
from kvbaton.server.worker.ranks.links import abort_worker


class GroupPages:
    """Reads a page from all the stages, and writes one to all the ranks. Both calls wait."""

    def __init__(self, group: RankGroup) -> None:
        runner = group.local.runner
        self.shape = (runner.num_pages, runner.config.layout.page_bytes)
        self._group = group
        self._own_pool = runner.pool.memory
        self._stages_by_host: list[StageRanks] = []  # each has the ranks of one stage on one host
        ranks_per_host = runner.config.num_local_ranks
        for stage in group.stages:
            for _, ranks in groupby(stage.ranks, lambda rank: rank // ranks_per_host):
                self._stages_by_host.append(StageRanks(stage.held, list(ranks)))
        self._lock = threading.Lock()  # a follower moves pages' bytes in the order of the requests

    def copy_out(self, page: int, out: np.ndarray) -> None:
        group = self._group
        for held, (rank, *_) in group.stages:
            part = out[held.start : held.stop]
            if rank == group.leader:
                part[:] = self._own_pool[page]
            else:
                with self._lock:
                    group.links.ask(rank, GivePage(page))
                    group.local.receive_bytes(part, rank)

    def __getitem__(self, page: int) -> np.ndarray:
        out = np.empty(self.shape[1], np.uint8)
        self.copy_out(page, out)
        return out

    def __setitem__(self, page: int, content: np.ndarray) -> None:
        """Sends a stage's bytes to one rank on each host, which writes them to the others there."""
        group = self._group
        replies = []
        content = content if content.flags.writeable else content.copy()  # torch wants it writable
        for held, (rank, *_) in self._stages_by_host:
            part = content[held.start : held.stop]
            if rank == group.leader:
                self._own_pool[page] = part
            else:
                with self._lock:
                    replies.append(group.links.ask(rank, TakePage(page)))
                    group.local.send_bytes(part, rank)
        for reply in replies:
            reply.result()
        copies = []  # these go from GPU to GPU
        for held, (first, *others) in self._stages_by_host:
            copies += [group.copy_page(page, len(held), first, rank) for rank in others]
        done, unfinished = wait(copies, RANK_TIMEOUT_S)
        if unfinished or any(copy.exception() for copy in done):
            # To report a miss would free a page that may yet be written.
            abort_worker("a loaded page did not pass between two of its ranks")

    def checksums(self, pages: list[int], part: slice) -> list[int]:
        assert part == slice(None), "the tiers ask only about whole pages"
        task = ChecksumShare(pages, labels=[b""] * len(pages), boundaries=[])
        return self._group.checksums(task).result()

    def pinned(self, shape: tuple[int, int]) -> np.ndarray:
        if isinstance(self._own_pool, np.ndarray):
            return np.empty(shape, np.uint8)
        return self._own_pool.pinned(shape)
