"""Typed messages over ZeroMQ, on an asyncio loop. Sending never blocks, and may lose the message."""

import asyncio
import hashlib
import logging
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import msgspec
import zmq
from zmq.utils import z85

from kvbaton.server.protocol.addresses import family, join_address, resolve, split_address
from kvbaton.server.protocol.messages import ASK_EVERY, Gone, Message, Peer

log = logging.getLogger(__name__)

BOOTSTRAP = "bootstrap"  # the one id that stays the same across restarts
_LARGEST_MESSAGE = 256 << 20
_HANG_UP_AFTER = 30.0
_OPTIONS: dict[int, int | bytes] = {
    zmq.LINGER: 200,
    zmq.MAXMSGSIZE: _LARGEST_MESSAGE,
    zmq.SNDHWM: 100_000,
    zmq.HEARTBEAT_IVL: 2000,  # replace a dead connection, rather than wait out TCP's back-off
    zmq.HEARTBEAT_TIMEOUT: 6000,
    zmq.CONNECT_TIMEOUT: 2000,
    zmq.RECONNECT_IVL_MAX: 500,
}


async def _refuses(address: str) -> bool:
    """A frozen process still accepts connections, and a cut link answers nothing. Only a dead process refuses."""
    host, port = split_address(address)
    try:
        async with asyncio.timeout(2):
            (await asyncio.open_connection(host, port, family=family(host)))[1].close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


class Clock:
    """Seconds that this process has been awake. After a freeze, its peers have not been silent all that time."""

    def __init__(self) -> None:
        self._last, self._total = time.monotonic(), 0.0

    def __call__(self) -> float:
        now = time.monotonic()
        self._total += min(now - self._last, 2 * ASK_EVERY)
        self._last = now
        return self._total


@dataclass
class _Line:
    peer: Peer
    socket: zmq.Socket[bytes]
    used: float
    unanswered: float | None = None  # since when
    displaced: bool = False  # another process answers at its address
    probe: "asyncio.Task[None] | None" = None


class Mailbox:
    def __init__(self, name: str, secret: str | None, deliver: Callable[[str, Message], None]) -> None:
        self.id = name if name == BOOTSTRAP else f"{name}-{uuid.uuid4().hex[:8]}"
        self._deliver, self._loop, self._context = deliver, asyncio.get_running_loop(), zmq.Context()
        self._listener: zmq.Socket[bytes] | None = None
        self._lines: dict[Peer, _Line] = {}
        self._decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)
        self._stirred: set[zmq.Socket[bytes]] = set()
        self._options: dict[int, int | bytes] = {**_OPTIONS}
        if secret:
            # Every process derives the same key pair. CURVE never sends the public key in the clear and a caller
            # must know it, so only holders of the secret get in.
            private = z85.encode(hashlib.scrypt(secret.encode(), salt=b"kvbaton", n=1 << 14, r=8, p=1, dklen=32))
            self._options |= {zmq.CURVE_SECRETKEY: private, zmq.CURVE_PUBLICKEY: zmq.curve_public(private)}

    def _open(self, kind: int, host: str, options: dict[int, int | bytes]) -> zmq.Socket[bytes]:
        opened = self._context.socket(kind)
        for option, value in (self._options | options | {zmq.IPV6: int(":" in host)}).items():
            opened.setsockopt(option, value)
        self._loop.add_reader(opened.FD, self._drain, opened)
        return opened

    def listen(self, host: str, port: int) -> int:
        ip, secured = resolve(host), zmq.CURVE_SECRETKEY in self._options
        if not (ip.is_loopback or secured):
            raise ValueError(f"listening on {host} needs --cluster-secret (or KVBATON_CLUSTER_SECRET)")
        self._listener = self._open(zmq.ROUTER, host, {zmq.ROUTER_HANDOVER: 1, zmq.CURVE_SERVER: int(secured)})
        try:
            self._listener.bind(f"tcp://{join_address(str(ip), port)}")
        except zmq.ZMQError as error:
            raise OSError(f"cannot listen on {join_address(host, port)}: {zmq.strerror(error.errno or 0)}") from None
        self._stir(self._listener)
        return int(self._listener.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def send(self, to: Peer, message: Message) -> None:
        via = self._line(to) if to.address else self._listener
        route = [] if to.address else [f"{to.id} {self.id}".encode()]
        if via is not None and not via.closed:
            with suppress(zmq.Again):
                via.send_multipart([*route, msgspec.msgpack.encode(message)], zmq.DONTWAIT)
            self._stir(via)

    def _line(self, peer: Peer) -> zmq.Socket[bytes]:
        now = time.monotonic()
        if peer not in self._lines:
            # Both ids, or our lines to a dead peer and to its successor on that port would displace each other.
            options: dict[int, int | bytes] = {zmq.ROUTING_ID: f"{self.id} {peer.id}".encode()}
            if zmq.CURVE_PUBLICKEY in self._options:
                options[zmq.CURVE_SERVERKEY] = self._options[zmq.CURVE_PUBLICKEY]
            self._lines[peer] = _Line(peer, self._open(zmq.DEALER, split_address(peer.address)[0], options), now)
            self._lines[peer].socket.connect(f"tcp://{peer.address}")
        line = self._lines[peer]
        line.used, line.unanswered = now, line.unanswered or now
        return line.socket

    def _stir(self, stirred: zmq.Socket[bytes]) -> None:
        """ZeroMQ's descriptor signals edges, and sending can swallow one."""
        if stirred not in self._stirred:
            self._stirred.add(stirred)
            self._loop.call_soon(self._drain, stirred)

    def _drain(self, source: zmq.Socket[bytes]) -> None:
        self._stirred.discard(source)
        for _ in range(64):
            if source.closed or not source.get(zmq.EVENTS) & 1:  # type: ignore[operator]
                return
            *route, payload = source.recv_multipart()
            try:
                message = self._decoder.decode(payload)
            except ValueError as error:
                log.warning("dropped a message that this build cannot read: %r", str(error))
                continue
            if source is self._listener:
                self._called(source, route[0], message)
            else:
                self._answered(next(line for line in self._lines.values() if line.socket is source), message)
        self._stir(source)

    def _called(self, listener: zmq.Socket[bytes], route: bytes, message: Message) -> None:
        sender, _, recipient = route.decode(errors="replace").partition(" ")
        if recipient == self.id:
            self._deliver(sender, message)
        else:  # for a process that had this port before us
            listener.send_multipart([route, msgspec.msgpack.encode(Gone())], zmq.DONTWAIT)

    def _answered(self, line: _Line, message: Message) -> None:
        if isinstance(message, Gone):
            line.displaced = True
        else:
            line.unanswered = None
            self._deliver(line.peer.id, message)

    def tick(self) -> None:
        now = time.monotonic()
        for line in list(self._lines.values()):
            if now - line.used > _HANG_UP_AFTER:
                self._close(self._lines.pop(line.peer).socket)
            elif line.unanswered and now - line.unanswered > ASK_EVERY / 2 and (not line.probe or line.probe.done()):
                line.probe = self._loop.create_task(self._probe(line))

    async def _probe(self, line: _Line) -> None:
        addresses = [line.peer.address] * (not line.displaced) + list(line.peer.witnesses)
        if all(await asyncio.gather(*map(_refuses, addresses))):
            self._drain(line.socket)  # its last words come first
            if self._lines.get(line.peer) is line:
                self._close(self._lines.pop(line.peer).socket)
                self._deliver(line.peer.id, Gone())

    def _close(self, opened: zmq.Socket[bytes]) -> None:
        self._loop.remove_reader(opened.FD)
        opened.close()

    def close(self) -> None:
        for line in self._lines.values():
            self._close(line.socket)
            if line.probe:
                line.probe.cancel()
        self._lines.clear()
        if self._listener is not None:
            self._close(self._listener)
        self._context.term()
