"""`kvbaton worker`, on a rank that leads no group."""

import asyncio
from typing import NoReturn

from kvbaton.engine.config import EngineConfig
from kvbaton.server.options import ServerOptions
from kvbaton.server.protocol.addresses import join_address
from kvbaton.server.protocol.channel import Channel
from kvbaton.server.protocol.messages import Message
from kvbaton.server.protocol.timeouts import POLL_INTERVAL_S
from kvbaton.server.worker.ranks import startup


async def run_follower(options: ServerOptions, rank: int) -> NoReturn:
    def on_message(sender: str, message: Message) -> None:
        links.receive(sender, message)

    # While its port is open, peers know that this rank could still write to them.
    channel = Channel("rank", options.cluster_secret, on_message)
    address = join_address(startup.advertised_host(options), channel.listen(options.host, 0))
    _, links = startup.start_rank(options, EngineConfig(options), rank, channel, address)
    while True:
        links.tick()
        channel.tick()
        await asyncio.sleep(POLL_INTERVAL_S)
