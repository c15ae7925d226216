"""`kvbaton bootstrap`: the registry behind a channel."""

import asyncio
import logging

from kvbaton.server.bootstrap.registry import WorkerRegistry
from kvbaton.server.protocol.addresses import join_address
from kvbaton.server.protocol.channel import BOOTSTRAP_ID, Channel
from kvbaton.server.protocol.clock import AwakeClock
from kvbaton.server.protocol.messages import Message
from kvbaton.server.protocol.timeouts import POLL_INTERVAL_S

log = logging.getLogger(__name__)


async def run_bootstrap(host: str, port: int, secret: str | None, peer_timeout_s: float) -> None:
    clock = AwakeClock()

    def receive(sender: str, message: Message) -> None:
        registry.receive(sender, message, clock())

    channel = Channel(BOOTSTRAP_ID, secret, receive)
    registry = WorkerRegistry(channel.send, peer_timeout_s)
    try:
        port = channel.listen(host, port)
        log.info("listening on %s", join_address(host, port))
        while True:
            await asyncio.sleep(POLL_INTERVAL_S)
            registry.expire(clock())
    finally:
        channel.close()
