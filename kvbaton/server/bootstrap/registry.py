"""Keeps the list of live processes, the ledger of weights, and the routers' pauses and aborts.

The registry does no I/O, and only introduces processes. They judge each other's health for
themselves, so the service can restart at any time.
"""

import logging
from collections.abc import Callable
from typing import NamedTuple

from kvbaton.server.protocol.admin_state import Pause, RouterStatus
from kvbaton.server.protocol.generations import Ledger, WeightGeneration
from kvbaton.server.protocol.messages import (
    Heartbeat,
    Leave,
    Members,
    Message,
    Peer,
    Refused,
    Switch,
    WorkerInfo,
)
from kvbaton.server.protocol.timeouts import BOOTSTRAP_GRACE_S, LATE_WRITE_WINDOW_S

log = logging.getLogger(__name__)

_NEW_VERSION_HINT = "a new --weight-version would make them the deployment's"
_TP_SLICES_HINT = " (give every worker a --tp-slices that all their --tp-size values divide)"


class _Member(NamedTuple):
    info: WorkerInfo | None  # None for a router
    last_heard: float
    status: RouterStatus  # is passed on only if this is a router
    doubted_ids: list[str]


def _first_difference(theirs: dict[str, str], ours: dict[str, str]) -> str | None:
    for name in [*ours, *theirs]:
        if theirs.get(name) != ours.get(name):
            hint = _TP_SLICES_HINT if name == "tp_slices" else ""
            their_value = f"its {name} is {theirs.get(name)!r}"
            return f"{their_value}, and the deployment's is {ours.get(name)!r}{hint}"
    return None


def _may_replace(started: WeightGeneration, current: WeightGeneration) -> bool:
    """Once every worker has gone, any model may come.

    Only a version's name must go on meaning the same weights.
    """
    has_same_weights = started.fingerprint["weights"] == current.fingerprint["weights"]
    return not started.version or (started.version == current.version and has_same_weights)


def _is_outdated(started: WeightGeneration, ledger: Ledger) -> bool:
    is_current = started.weights_id == ledger.current.weights_id
    return ledger.has_superseded(started.weights_id) and not is_current


def _follows(theirs: Ledger, ours: Ledger | None) -> bool:
    return ours is None or (theirs.deployment == ours.deployment and theirs.serial > ours.serial)


class WorkerRegistry:
    """Admits workers and answers heartbeats. Every `now` counts from the service's start."""

    def __init__(self, send: Callable[[Peer, Message], None], peer_timeout_s: float) -> None:
        self._send = send
        self._peer_timeout_s = peer_timeout_s
        self._members: dict[str, _Member] = {}
        # The last writes of these processes may still be on the wire.
        self._left_at: dict[str, float] = {}
        self._now = 0.0
        self.ledger: Ledger | None = None
        self.pause = Pause()

    @property
    def _workers(self) -> list[WorkerInfo]:
        return [entry.info for entry in self._members.values() if entry.info]

    def tick(self, now: float) -> None:
        self._now = now
        for id, left_at in list(self._left_at.items()):
            if now - left_at >= LATE_WRITE_WINDOW_S:
                del self._left_at[id]
        for id, entry in list(self._members.items()):
            if now - entry.last_heard > self._peer_timeout_s:
                if entry.info:
                    log.warning("%s has gone silent", id)
                del self._members[id]
        if now >= BOOTSTRAP_GRACE_S:
            self._keep_a_decode_worker()

    def receive(self, sender: str, message: Message, now: float) -> None:
        self._now = now
        match message:
            case Leave() if sender in self._members:
                del self._members[sender]
                self._left_at[sender] = now
                log.info("%s has left", sender)
            case Heartbeat():
                self._on_heartbeat(sender, message, now)
            case Switch() if now >= BOOTSTRAP_GRACE_S:
                self._on_switch(message)

    def _on_switch(self, switch: Switch) -> None:
        """The router has checked that a decode worker remains.

        That is still true if no role has changed since the router looked.
        """
        workers = {info.id: info for info in self._workers}
        seen_ids = workers.keys() & switch.seen.keys()
        is_up_to_date = all(workers[id].num_switches == switch.seen[id] for id in seen_ids)
        if is_up_to_date and switch.worker_id in workers:
            self._switch(workers[switch.worker_id])

    def _keep_a_decode_worker(self) -> None:
        """A worker restarts in its first role.

        So if the last decode worker was a switched one, none may come back.
        """
        if self.ledger is None:
            return
        useful = [info for info in self._workers if self.ledger.has_use_for(info.started_with)]
        switched = [info for info in useful if info.is_switched]
        if switched and all(info.role == "prefill" for info in useful):
            self._switch(switched[0])

    def _switch(self, before: WorkerInfo) -> None:
        info = before.switched()
        log.info("%s becomes a %s worker", info.id, info.role)
        self._members[info.id] = self._members[info.id]._replace(info=info)
        self._inform(info.id)

    def _inform(self, id: str) -> None:
        entry = self._members[id]
        if entry.info:
            lost_ids = [other for other in entry.doubted_ids if self._is_lost(other)]
            members = Members([entry.info], self.ledger, self.pause, lost_ids=lost_ids)
            return self._send(Peer(id), members)
        routers = {id: other.status for id, other in self._members.items() if other.info is None}
        knows_them_all = self._now >= BOOTSTRAP_GRACE_S
        shown = routers if knows_them_all else {}
        self._send(Peer(id), Members(self._workers, self.ledger, self.pause, shown))

    def _is_lost(self, id: str) -> bool:
        """A service that has just restarted has not lost a worker that it has yet to hear."""
        is_known = id in self._members or id in self._left_at
        return self._now > self._peer_timeout_s and not is_known

    def _on_heartbeat(self, sender: str, heartbeat: Heartbeat, now: float) -> None:
        ledger_before = self.ledger
        pause_before = self.pause
        if heartbeat.ledger and _follows(heartbeat.ledger, self.ledger):
            self.ledger = heartbeat.ledger
        self.pause = max(self.pause, heartbeat.pause)
        info = heartbeat.member
        if info and sender not in self._members:
            if now < BOOTSTRAP_GRACE_S and not heartbeat.joined:
                return
            if reason := self._admit(info, heartbeat.joined):
                log.warning("refused %s: %s", sender, reason)
                return self._send(Peer(sender), Refused(reason))
            log.info("%s has joined, at %s", sender, info.address)
        last = self._members.get(sender)
        if info and last and last.info and last.info.num_switches > info.num_switches:
            info = last.info  # the worker has not heard of its switch yet
        status = RouterStatus(heartbeat.pause, heartbeat.aborts)
        self._members[sender] = _Member(info, now, status, heartbeat.doubted_ids)
        if self.ledger and self.ledger is not ledger_before:
            current = self.ledger.current
            log.info("the current weights are %r (%s)", current.name, current.system_fingerprint)
        has_news = self.ledger is not ledger_before or self.pause != pause_before
        has_news_for_routers = last is None or (info is None and status != last.status)
        for id, entry in list(self._members.items()):
            if id == sender or has_news or (has_news_for_routers and entry.info is None):
                self._inform(id)

    def _admit(self, info: WorkerInfo, joined_before: bool) -> str | None:
        """Admits a worker, or returns the reason to refuse it.

        A worker may bring a new generation, or found the deployment.
        """
        started = info.started_with
        ledger = self.ledger
        if ledger and ledger.is_new(started.version):
            return self._admit_new_generation(info, ledger)
        if ledger and ledger.has_use_for(started):
            return None
        if ledger and _is_outdated(started, ledger):
            if joined_before:  # it may still have requests to finish
                return None
            return f"its weights were superseded by {ledger.current.name!r}; {_NEW_VERSION_HINT}"
        if ledger and (self._workers or not _may_replace(started, ledger.current)):
            reason = _first_difference(started.fingerprint, ledger.current.fingerprint)
            has_other_weights = started.differs_only_in_weights(ledger.current)
            return f"{reason}; {_NEW_VERSION_HINT}" if has_other_weights else reason
        self.ledger = Ledger(deployment=info.id, serial=0, current=started)
        return None

    def _admit_new_generation(self, info: WorkerInfo, ledger: Ledger) -> str | None:
        """A generation becomes current when its first decode worker has loaded and joined."""
        started = info.started_with
        generations = (other.started_with for other in self._workers)
        first = next((each for each in generations if each.version == started.version), started)
        agreed = first.fingerprint | {"protocol": ledger.current.fingerprint["protocol"]}
        if reason := _first_difference(started.fingerprint, agreed):
            return reason
        if info.role == "decode":
            self.ledger = ledger.followed_by(started)
        return None
