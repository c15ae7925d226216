"""`kvbaton bootstrap`: the registry behind a channel."""

import asyncio
import logging

from kvbaton.server.bootstrap.registry import WorkerRegistry
from kvbaton.server.health import serve_health
from kvbaton.server.protocol.addresses import join_address, listen
from kvbaton.server.protocol.channel import BOOTSTRAP_ID, Channel
from kvbaton.server.protocol.clock import AwakeClock
from kvbaton.server.protocol.messages import Message
from kvbaton.server.protocol.timeouts import BOOTSTRAP_GRACE_S, POLL_INTERVAL_S

log = logging.getLogger(__name__)


async def run_bootstrap(
    host: str, port: int, secret: str | None, peer_timeout_s: float, health_port: int | None
) -> None:
    clock = AwakeClock()

    def receive(sender: str, message: Message) -> None:
        registry.receive(sender, message, clock())

    channel = Channel(BOOTSTRAP_ID, secret, receive)
    registry = WorkerRegistry(channel.send, peer_timeout_s)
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
