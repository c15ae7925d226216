"""Calls from the leader to a follower, and their replies. They have a gloo group apart from the model's sums."""

import logging
import os
import threading
from datetime import timedelta
from typing import Any, NoReturn

import msgspec
import torch
import torch.distributed as dist

from kvbaton.server.protocol.timeouts import RANK_TIMEOUT_S

log = logging.getLogger(__name__)


def abort_worker(reason: str) -> NoReturn:
    """Exit at once. Peers are told nothing, because another rank's writes may still be in flight."""
    log.error("%s, so this worker goes down", reason)
    os._exit(1)


def new_control_group() -> Any:
    """Every rank must call this. An idle rank waits on the group for ever, so it has no timeout to speak of."""
    return dist.new_group(backend="gloo", timeout=timedelta(days=3650))


class RankLink:
    """To and from one other rank. Any thread may send, and one receives."""

    def __init__(self, group: Any, rank: int) -> None:
        self._group = group
        self._rank = rank
        self._send_lock = threading.Lock()

    def send(self, message: object) -> None:
        content = torch.frombuffer(bytearray(msgspec.msgpack.encode(message)), dtype=torch.uint8)
        size = torch.tensor([len(content)])
        try:
            with self._send_lock:
                for tensor in (size, content):
                    self._group.send([tensor], self._rank, 0).wait(timedelta(seconds=RANK_TIMEOUT_S))
        except RuntimeError:
            abort_worker(f"rank {self._rank} does not answer")

    def receive(self) -> Any:
        size = torch.zeros(1, dtype=torch.int64)
        try:
            dist.recv(size, self._rank, self._group)
            content = torch.empty(int(size), dtype=torch.uint8)
            dist.recv(content, self._rank, self._group)
        except RuntimeError:
            abort_worker(f"rank {self._rank} has gone")
        return msgspec.msgpack.decode(content.numpy().data)
