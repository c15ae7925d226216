"""The control channel, on real sockets."""

import asyncio
import os
import resource
import socket
from contextlib import ExitStack, contextmanager, suppress

import pytest

from kvbaton.server.protocol.addresses import listen, route_to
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
                caller.send(Peer(successor.id, address), Abort([str(n)]))
                caller.send(Peer("worker-dead", address), Abort(["not for the successor"]))
                await asyncio.sleep(0.01)
            while len(heard) < 21:
                caller.tick()
                await asyncio.sleep(0.05)
        caller.close()
        successor.close()
        assert [message for sender, message in heard if sender == successor.id] == [Abort([str(n)]) for n in range(20)]
        assert [pair for pair in heard if pair[0] != successor.id] == [("worker-dead", Gone())]

    asyncio.run(run())


@pytest.mark.parametrize("addresses", [["::1"], ["::1", "127.0.0.1"]], ids=["IPv6 only", "both"])
def test_a_name_is_reached_whichever_addresses_it_has_and_after_it_moves(monkeypatch, addresses):
    names, lookup = {"peer.test": addresses}, socket.getaddrinfo

    def getaddrinfo(host, *arguments, **options):
        return [found for ip in names.get(host, [host]) for found in lookup(ip, *arguments, **options)]

    async def run():
        heard = []
        caller = Channel("caller", None, lambda *_: None)
        callee = Channel("bootstrap", None, lambda sender, message: heard.append(message))
        peer = Peer(callee.id, f"peer.test:{callee.listen('peer.test', 0)}")
        names["peer.test"] = ["127.0.0.2"]  # where nothing listens
        caller.send(peer, Abort(["lost"]))
        names["peer.test"] = addresses
        async with asyncio.timeout(20):
            while not heard:
                caller.send(peer, Abort(["found"]))
                caller.tick()
                await asyncio.sleep(0.05)
        caller.close()
        callee.close()
        assert heard[0] == Abort(["found"])

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    asyncio.run(run())
    with listen("peer.test", 0) as listener:
        assert listener.getsockname()[0] == route_to("peer.test:1") == addresses[-1]


@contextmanager
def no_free_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")), limits[1]))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        with suppress(OSError):
            while True:
                stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        yield


def test_without_a_free_descriptor_a_message_is_lost_and_a_later_one_arrives(caplog):
    async def run():
        heard = []
        caller = Channel("caller", None, lambda *_: None)
        old, new = (Channel("worker", None, lambda _, message: heard.append(message)) for _ in range(2))
        old_peer, new_peer = (Peer(each.id, f"127.0.0.1:{each.listen('127.0.0.1', 0)}") for each in (old, new))

        async def deliver(peer, message):
            caller.send(peer, message)
            async with asyncio.timeout(20):
                while message not in heard:
                    caller.tick()
                    await asyncio.sleep(0.01)

        await deliver(old_peer, Abort(["before"]))
        with no_free_descriptors():
            caller.send(new_peer, Abort(["lost"]))
            caller.send(new_peer, Abort(["lost too"]))
            await deliver(old_peer, Abort(["during"]))
        await deliver(new_peer, Abort(["after"]))
        for channel in (caller, old, new):
            channel.close()
        assert heard == [Abort(["before"]), Abort(["during"]), Abort(["after"])]

    asyncio.run(run())
    assert caplog.text.count("until a file descriptor is free") == 1
