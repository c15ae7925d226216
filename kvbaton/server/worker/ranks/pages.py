"""A group's pools as one, for the host tier and the store. Those have whole pages, so that any degrees can use them."""

import threading
from concurrent.futures import wait
from itertools import groupby

import numpy as np

from kvbaton.server.protocol.rank_messages import GivePage, TakePage
from kvbaton.server.protocol.timeouts import RANK_TIMEOUT_S
from kvbaton.server.worker.ranks.group import RankGroup, StageRanks
from kvbaton.server.worker.ranks.links import abort_worker


class GroupPages:
    """Reading a page gathers each stage's bytes of it, and writing one gives every rank its own. Both wait."""

    def __init__(self, group: RankGroup) -> None:
        runner = group.local.runner
        self.shape = (runner.num_pages, runner.config.layout.page_bytes)
        self._group = group
        self._own_pool = runner.pool.memory
        self._neighbours = [
            StageRanks(held, list(on_one_host))
            for held, ranks in group.stages
            for _, on_one_host in groupby(ranks, lambda rank: rank // runner.config.num_local_ranks)
        ]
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
        """One rank of a stage on each host gets the bytes, and writes them to the others there: GPU to GPU."""
        group, replies = self._group, []
        content = content if content.flags.writeable else content.copy()  # as torch wants it
        for held, (rank, *_) in self._neighbours:
            part = content[held.start : held.stop]
            if rank == group.leader:
                self._own_pool[page] = part
            else:
                with self._lock:
                    replies.append(group.links.ask(rank, TakePage(page)))
                    group.local.send_bytes(part, rank)
        for reply in replies:
            reply.result()
        copies = [
            group.copy_page(page, len(held), first, rank)
            for held, (first, *others) in self._neighbours
            for rank in others
        ]
        done, unfinished = wait(copies, RANK_TIMEOUT_S)
        if unfinished or any(copy.exception() for copy in done):  # a miss would free a page that may yet be written
            abort_worker("a loaded page did not pass between two of its ranks")

    def checksums(self, pages: list[int], part: slice) -> list[int]:
        """Only of whole pages."""
        assert part == slice(None)
        return self._group.checksums(pages, [b""] * len(pages), cuts=[])

    def pinned(self, shape: tuple[int, int]) -> np.ndarray:
        return np.empty(shape, np.uint8) if isinstance(self._own_pool, np.ndarray) else self._own_pool.pinned(shape)
