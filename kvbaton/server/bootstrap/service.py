"""The bootstrap service: a list of the workers that are heartbeating and agree with each other.

It only introduces processes. They judge each other's health for themselves, so it can restart at any time.
"""

import asyncio
import logging

from kvbaton.server.protocol.addresses import join_address
from kvbaton.server.protocol.channel import BOOTSTRAP, Clock, Mailbox
from kvbaton.server.protocol.messages import (
    ASK_EVERY,
    PATIENCE,
    Heartbeat,
    Leave,
    Member,
    Members,
    Message,
    Peer,
    Refused,
)

log = logging.getLogger(__name__)

_GRACE = 3 * ASK_EVERY  # after a restart, the workers that had joined come back before a newcomer can set the terms


def mismatch(theirs: dict[str, str], ours: dict[str, str]) -> str | None:
    for name in [*ours, *theirs]:
        if theirs.get(name) != ours.get(name):
            hint = " (give every worker a --tp-slices that all their degrees divide)" * (name == "tp_slices")
            return f"its {name} is {theirs.get(name)!r}, and the deployment's is {ours.get(name)!r}{hint}"
    return None


class Registry:
    def __init__(self) -> None:
        self._members: dict[str, tuple[Member, float]] = {}

    def expire(self, now: float) -> None:
        for id in [id for id, (_, heard) in self._members.items() if now - heard > PATIENCE]:
            log.warning("%s has gone silent", id)
            del self._members[id]

    def answer(self, sender: str, message: Message, now: float) -> Message | None:
        if isinstance(message, Leave) and sender in self._members:
            del self._members[sender]
            log.info("%s has left", sender)
        if not isinstance(message, Heartbeat):
            return None
        members = [member for member, _ in self._members.values()]
        if message.member is None:
            return Members(members)
        if sender not in self._members:
            if now < _GRACE and not message.joined:
                return None
            if members and (reason := mismatch(message.member.fingerprint, members[0].fingerprint)):
                log.warning("refused %s: %s", sender, reason)
                return Refused(reason)
            log.info("%s has joined, at %s", sender, message.member.address)
        self._members[sender] = message.member, now
        return Members([])


class Registration:
    """A process's line to the bootstrap service."""

    def __init__(self, mailbox: Mailbox, address: str) -> None:
        self._mailbox, self._peer = mailbox, Peer(BOOTSTRAP, address)
        self._unanswered = 0
        self.joined = False

    def beat(self, member: Member | None = None) -> None:
        self._mailbox.send(self._peer, Heartbeat(member, self.joined))
        self._unanswered += 1
        if self._unanswered == int(PATIENCE / ASK_EVERY):
            log.warning(
                "waiting for the bootstrap service at %s (is it up, with this cluster secret?)", self._peer.address
            )

    def answered(self) -> None:
        self.joined, self._unanswered = True, 0

    def leave(self) -> None:
        self._mailbox.send(self._peer, Leave())


async def run_bootstrap(host: str, port: int, secret: str | None) -> None:
    registry, clock = Registry(), Clock()

    def deliver(sender: str, message: Message) -> None:
        if (reply := registry.answer(sender, message, clock())) is not None:
            mailbox.send(Peer(sender), reply)

    mailbox = Mailbox(BOOTSTRAP, secret, deliver)
    try:
        log.info("listening on %s", join_address(host, mailbox.listen(host, port)))
        while True:
            await asyncio.sleep(ASK_EVERY)
            registry.expire(clock())
    finally:
        mailbox.close()
