"""Shows the pools of a group's ranks as one pool, for the host tier and the store.

Those two keep whole pages, so that workers of any parallel sizes can share them.
"""

import threading
from concurrent.futures import wait
from itertools import groupby

import numpy as np

from kvbaton.server.protocol.rank_messages import ChecksumShare, GivePage, TakePage
from kvbaton.server.protocol.timeouts import RANK_TIMEOUT_S
from kvbaton.server.worker.ranks.group import HeldPart, RankGroup
from kvbaton.server.worker.ranks.links import abort_worker


class GroupPages:
    """Reads a page from the ranks that hold its parts, and writes one to all of them. Both calls wait."""

    def __init__(self, group: RankGroup) -> None:
        runner = group.local.runner
        self.shape = (runner.num_pages, runner.config.layout.page_bytes)
        self._group = group
        self._own_pool = runner.pool.memory
        self._parts_by_host: list[HeldPart] = []  # each has the ranks that hold one part on one host
        ranks_per_host = runner.config.num_local_ranks
        for part, holders in group.parts:
            for _, ranks in groupby(holders, lambda rank: rank // ranks_per_host):
                self._parts_by_host.append(HeldPart(part, list(ranks)))
        self._lock = threading.Lock()  # a follower moves pages' bytes in the order of the requests

    def copy_out(self, page: int, out: np.ndarray) -> None:
        group = self._group
        for part, (rank, *_) in group.parts:
            content = out[part.start : part.stop]
            if rank == group.leader:
                content[:] = group.local.read_part(page, part)
            else:
                with self._lock:
                    group.links.ask(rank, GivePage(page, part))
                    group.local.receive_bytes(content, rank)

    def __getitem__(self, page: int) -> np.ndarray:
        out = np.empty(self.shape[1], np.uint8)
        self.copy_out(page, out)
        return out

    def __setitem__(self, page: int, content: np.ndarray) -> None:
        """Sends each part to one rank on each host, which writes it to the others there."""
        group = self._group
        replies = []
        content = content if content.flags.writeable else content.copy()  # torch wants it writable
        for part, (rank, *_) in self._parts_by_host:
            own = content[part.start : part.stop]
            if rank == group.leader:
                group.local.write_part(page, part, own)
            else:
                with self._lock:
                    replies.append(group.links.ask(rank, TakePage(page, part)))
                    group.local.send_bytes(own, rank)
        for reply in replies:
            reply.result()
        copies = []  # these go from GPU to GPU
        for part, (first, *others) in self._parts_by_host:
            copies += [group.copy_part(page, part, first, rank) for rank in others]
        done, unfinished = wait(copies, RANK_TIMEOUT_S)
        if unfinished or any(copy.exception() for copy in done):
            # To report a miss would free a page that may yet be written.
            abort_worker("a loaded page did not pass between two of its ranks")

    def checksums(self, pages: list[int], part: slice) -> list[int]:
        assert part == slice(None), "the tiers ask only about whole pages"
        task = ChecksumShare(pages, labels=[b""] * len(pages), boundaries=[], part=self._group.whole_page)
        return self._group.checksums(task).result()

    def pinned(self, shape: tuple[int, int]) -> np.ndarray:
        if isinstance(self._own_pool, np.ndarray):
            return np.empty(shape, np.uint8)
        return self._own_pool.pinned(shape)
