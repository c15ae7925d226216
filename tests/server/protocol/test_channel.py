"""The control channel, on real sockets."""

import asyncio

from kvbaton.server.protocol.channel import Channel
from kvbaton.server.protocol.messages import Abort, Gone, Peer


def test_a_successor_on_the_same_port_proves_a_death_and_loses_no_message():
    async def run():
        heard = []
        caller = Channel("caller", None, lambda *pair: heard.append(pair))
        successor = Channel("worker", None, lambda sender, message: successor.send(Peer(sender), message))
        address = f"127.0.0.1:{successor.listen('127.0.0.1', 0)}"
        async with asyncio.timeout(20):
            for n in range(20):
                caller.send(Peer(successor.id, address), Abort(str(n)))
                caller.send(Peer("worker-dead", address), Abort("not for the successor"))
                await asyncio.sleep(0.01)
            while len(heard) < 21:
                caller.tick()
                await asyncio.sleep(0.05)
        caller.close()
        successor.close()
        assert [message for sender, message in heard if sender == successor.id] == [Abort(str(n)) for n in range(20)]
        assert [pair for pair in heard if pair[0] != successor.id] == [("worker-dead", Gone())]

    asyncio.run(run())
