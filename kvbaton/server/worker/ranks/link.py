"""What ranks send one another besides the model's sums: calls with their replies, and pages.

Each kind has a gloo group of its own, so that the call for a step never waits behind a page.
"""

import logging
import os
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any, NoReturn

import msgspec
import numpy as np
import torch
import torch.distributed as dist

from kvbaton.server.protocol.timeouts import RANK_STALL_S, RANK_TIMEOUT_S

log = logging.getLogger(__name__)


def abort_worker(reason: str) -> NoReturn:
    """Exit at once. Peers are told nothing, because another rank's writes may still be in flight."""
    log.error("%s, so this worker goes down", reason)
    os._exit(1)


def new_group() -> Any:
    """Every rank must call this. An idle rank waits on the group for ever, so it has no timeout to speak of."""
    return dist.new_group(backend="gloo", timeout=timedelta(days=3650))


def broadcast_page(content: np.ndarray, group: Any) -> None:
    """From rank 0 into every other rank's `content`. All must call it, for the same pages in the same order."""
    try:
        dist.broadcast(torch.from_numpy(content), 0, group, async_op=True).wait(timedelta(seconds=RANK_TIMEOUT_S))
    except RuntimeError:
        abort_worker("a page did not reach every rank")


class RankLink:
    """To and from one other rank. Any thread may send, without waiting, and one receives."""

    def __init__(self, group: Any, rank: int) -> None:
        self._group = group
        self._rank = rank
        self._send_thread = ThreadPoolExecutor(1, "rank-send")
        self._sending_since: float | None = None

    @property
    def is_stalled(self) -> bool:
        """The other rank takes nothing, so it is frozen or cut off."""
        since = self._sending_since
        return since is not None and time.monotonic() - since > RANK_STALL_S

    def send(self, message: object) -> None:
        self._send_thread.submit(self._send, bytearray(msgspec.msgpack.encode(message)))

    def _send(self, encoded: bytearray) -> None:
        """gloo's send waits until the other rank receives."""
        self._sending_since = time.monotonic()
        try:
            for tensor in (torch.tensor([len(encoded)]), torch.frombuffer(encoded, dtype=torch.uint8)):
                self._group.send([tensor], self._rank, 0).wait(timedelta(seconds=RANK_TIMEOUT_S))
        except RuntimeError:
            abort_worker(f"rank {self._rank} does not answer")
        self._sending_since = None

    def receive(self) -> Any:
        size = torch.zeros(1, dtype=torch.int64)
        try:
            dist.recv(size, self._rank, self._group)
            content = torch.empty(int(size), dtype=torch.uint8)
            dist.recv(content, self._rank, self._group)
        except RuntimeError:
            abort_worker(f"rank {self._rank} has gone")
        return msgspec.msgpack.decode(content.numpy().data)
