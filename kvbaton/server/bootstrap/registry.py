"""The list of workers that are sending heartbeats and agree with each other. No I/O.

It only introduces processes. They judge each other's health for themselves, so it can restart at any time.
"""

import logging
from typing import NamedTuple

from kvbaton.server.protocol.messages import Heartbeat, Leave, Members, Message, Refused, WorkerInfo
from kvbaton.server.protocol.timeouts import BOOTSTRAP_GRACE_S

log = logging.getLogger(__name__)


class _Entry(NamedTuple):
    info: WorkerInfo
    last_heard: float


def _first_difference(theirs: dict[str, str], ours: dict[str, str]) -> str | None:
    for name in [*ours, *theirs]:
        if theirs.get(name) != ours.get(name):
            hint = " (give every worker a --tp-slices that all their degrees divide)" if name == "tp_slices" else ""
            return f"its {name} is {theirs.get(name)!r}, and the deployment's is {ours.get(name)!r}{hint}"
    return None


class WorkerRegistry:
    """`now` counts from the service's start."""

    def __init__(self, peer_timeout_s: float) -> None:
        self._peer_timeout_s = peer_timeout_s
        self._workers: dict[str, _Entry] = {}

    def expire(self, now: float) -> None:
        for id, entry in list(self._workers.items()):
            if now - entry.last_heard > self._peer_timeout_s:
                log.warning("%s has gone silent", id)
                del self._workers[id]

    def answer(self, sender: str, message: Message, now: float) -> Message | None:
        match message:
            case Leave() if sender in self._workers:
                del self._workers[sender]
                log.info("%s has left", sender)
            case Heartbeat(member=None):
                return Members([entry.info for entry in self._workers.values()])
            case Heartbeat(member=WorkerInfo() as info, joined=joined):
                return self._register(sender, info, joined, now)
        return None

    def _register(self, sender: str, info: WorkerInfo, joined_before: bool, now: float) -> Message | None:
        if sender not in self._workers:
            if now < BOOTSTRAP_GRACE_S and not joined_before:
                return None
            other = next(iter(self._workers.values()), None)
            if other and (reason := _first_difference(info.fingerprint, other.info.fingerprint)):
                log.warning("refused %s: %s", sender, reason)
                return Refused(reason)
            log.info("%s has joined, at %s", sender, info.address)
        self._workers[sender] = _Entry(info, now)
        return Members([])
