"""Runs `kvbaton bootstrap`, which connects the registry to a channel."""

import asyncio
import logging
from typing import NamedTuple

from kvbaton.server.bootstrap.registry import WorkerRegistry
from kvbaton.server.health import serve_health
from kvbaton.server.protocol.addresses import join_address, listen
from kvbaton.server.protocol.admin_state import Pause
from kvbaton.server.protocol.channel import BOOTSTRAP_ID, Channel
from kvbaton.server.protocol.clock import AwakeClock
from kvbaton.server.protocol.generations import Ledger
from kvbaton.server.protocol.messages import Message, Peer
from kvbaton.server.protocol.timeouts import BOOTSTRAP_GRACE_S, POLL_INTERVAL_S
from kvbaton.server.state_file import StateFile

log = logging.getLogger(__name__)


class SavedState(NamedTuple):
    """This state outlasts the restart of every process, if the service has a state file."""

    ledger: Ledger | None
    pause: Pause


async def run_bootstrap(
    host: str,
    port: int,
    secret: str | None,
    peer_timeout_s: float,
    health_port: int | None,
    state_path: str | None = None,
) -> None:
    clock = AwakeClock()
    state_file = StateFile(state_path, SavedState) if state_path else None

    def receive(sender: str, message: Message) -> None:
        registry.receive(sender, message, clock())

    def send(to: Peer, message: Message) -> None:
        if state_file:  # nobody hears of a change before it is saved
            state_file.save(SavedState(registry.ledger, registry.pause))
        channel.send(to, message)

    channel = Channel(BOOTSTRAP_ID, secret, receive)
    registry = WorkerRegistry(send, peer_timeout_s)
    if state_file and state_file.state:
        registry.ledger = state_file.state.ledger
        registry.pause = state_file.state.pause
    try:
        port = channel.listen(host, port)
        log.info("listening on %s", join_address(host, port))
        if health_port:
            await serve_health(listen(host, health_port), lambda: clock() >= BOOTSTRAP_GRACE_S)
        while True:
            await asyncio.sleep(POLL_INTERVAL_S)
            registry.tick(clock())
    finally:
        channel.close()
