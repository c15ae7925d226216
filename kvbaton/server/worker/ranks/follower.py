"""Runs `kvbaton worker` on a rank that leads no data-parallel group."""

import asyncio
from typing import NoReturn

from kvbaton.engine.config import EngineConfig
from kvbaton.server.options import ServerOptions
from kvbaton.server.protocol.addresses import join_address, listen
from kvbaton.server.protocol.messages import Peer
from kvbaton.server.protocol.timeouts import POLL_INTERVAL_S
from kvbaton.server.worker.ranks import startup


async def run_follower(options: ServerOptions, rank: int) -> NoReturn:
    # Nothing is served on this port. While it is open, peers know that this rank may still write.
    with listen(options.host, 0) as liveness:
        address = join_address(startup.advertised_host(options), liveness.getsockname()[1])
        _, links = startup.start_rank(options, EngineConfig(options), rank, Peer("", address))
        while True:
            links.tick()
            await asyncio.sleep(POLL_INTERVAL_S)
