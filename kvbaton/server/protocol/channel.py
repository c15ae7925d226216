"""Carries typed messages over ZeroMQ, on an asyncio loop.

Sending never blocks, and may lose the message.
"""

import asyncio
import errno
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

from kvbaton.refusals import InputError
from kvbaton.server.protocol import timeouts
from kvbaton.server.protocol.addresses import join_address, resolve, resolve_address, split_address
from kvbaton.server.protocol.messages import Gone, Message, Peer

log = logging.getLogger(__name__)

Socket = zmq.Socket[bytes]
SocketOptions = dict[int, int | bytes]

BOOTSTRAP_ID = "bootstrap"  # the one id that stays the same across restarts
_MAX_MESSAGE_BYTES = 256 << 20
_MESSAGES_PER_TURN = 64  # read from one socket before the loop's other work gets a turn
_READABLE = int(zmq.POLLIN)  # a plain integer, since `&` with an enum flag is slow
_SOCKET_OPTIONS: SocketOptions = {
    zmq.LINGER: 200,
    zmq.MAXMSGSIZE: _MAX_MESSAGE_BYTES,
    zmq.SNDHWM: 100_000,
    zmq.HEARTBEAT_IVL: int(1000 * timeouts.CONNECTION_PING_S),
    zmq.CONNECT_TIMEOUT: int(1000 * timeouts.CONNECT_TIMEOUT_S),
    zmq.RECONNECT_IVL_MAX: int(1000 * timeouts.POLL_INTERVAL_S),
}


def _curve_keys(secret: str) -> SocketOptions:
    """Derives the one key pair that every process with this secret uses.

    A caller must know the public key, which CURVE never sends in the clear. So only holders of the
    secret get in.
    """
    stretched = hashlib.scrypt(secret.encode(), salt=b"kvbaton", n=1 << 14, r=8, p=1, dklen=32)
    private = z85.encode(stretched)
    return {zmq.CURVE_SECRETKEY: private, zmq.CURVE_PUBLICKEY: zmq.curve_public(private)}


async def _refuses_connections(address: str) -> bool:
    """A frozen process still accepts connections, and a cut link answers nothing.

    A dead process refuses.
    """
    host, port = split_address(await asyncio.to_thread(resolve_address, address))
    try:
        async with asyncio.timeout(timeouts.CONNECT_TIMEOUT_S):
            _, writer = await asyncio.open_connection(host, port)
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    writer.close()
    return False


@dataclass
class _Connection:
    peer: Peer
    address: str  # what the peer's host name resolved to when we connected
    socket: Socket
    last_used: float
    unanswered_since: float | None = None
    replaced: bool = False  # another process answers at the peer's address
    probe: "asyncio.Task[None] | None" = None


class Channel:
    """A channel is one process's end of the control plane.

    It has a connection to each peer that it calls, and may also listen.

    The channel also notices deaths. When a peer stops answering, its ports are probed, and if they
    all refuse, `deliver` gets `Gone` from that peer. Silence alone never leads to `Gone`. A
    firewall can, so `Gone` alone frees no page.

    A connection that is silent for `dead_connection_s` is replaced, which is quicker than waiting
    out TCP's back-off. The messages that were on their way are lost with it.
    """

    def __init__(
        self,
        name: str,
        secret: str | None,
        deliver: Callable[[str, Message], None],
        dead_connection_s: float = timeouts.DEAD_CONNECTION_S,
    ) -> None:
        self.id = name if name == BOOTSTRAP_ID else f"{name}-{uuid.uuid4().hex[:8]}"
        self._deliver = deliver
        self._loop = asyncio.get_running_loop()
        self._context = zmq.Context()
        self._keys = _curve_keys(secret) if secret else {}
        self._options = _SOCKET_OPTIONS | self._keys
        self._options[zmq.HEARTBEAT_TIMEOUT] = int(1000 * dead_connection_s)
        self._lacks_descriptors = False
        self._listener: Socket | None = None
        self._connections: dict[Peer, _Connection] = {}
        self._decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)
        self._reads_scheduled: set[Socket] = set()

    def listen(self, host: str, port: int) -> int:
        """Returns the port, which the system picks if `port` is 0."""
        ip = resolve(host)
        if not (ip.is_loopback or self._keys):
            raise InputError(f"listening on {host} needs --cluster-secret (or KVBATON_CLUSTER_SECRET)")
        options: SocketOptions = {zmq.ROUTER_HANDOVER: 1, zmq.CURVE_SERVER: int(bool(self._keys))}
        self._listener = self._open(zmq.ROUTER, str(ip), options)
        try:
            self._listener.bind(f"tcp://{join_address(str(ip), port)}")
        except zmq.ZMQError as error:
            reason = zmq.strerror(error.errno or 0)
            raise OSError(f"cannot listen on {join_address(host, port)}: {reason}") from None
        self._read_soon(self._listener)
        return int(self._listener.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def send(self, to: Peer, message: Message) -> None:
        socket: Socket | None
        if to.address:
            socket = self._socket_to(to)
            envelope = []
        else:  # the peer has called us, and is answered on its own connection
            socket = self._listener
            envelope = [_routing_id(caller=to.id, callee=self.id)]
        if socket is not None and not socket.closed:
            with suppress(zmq.Again):
                socket.send_multipart([*envelope, msgspec.msgpack.encode(message)], zmq.DONTWAIT)
            self._read_soon(socket)

    def tick(self) -> None:
        now = time.monotonic()
        for connection in list(self._connections.values()):
            since = connection.unanswered_since
            overdue = since is not None and now - since > timeouts.POLL_INTERVAL_S / 2
            probing = connection.probe is not None and not connection.probe.done()
            if now - connection.last_used > timeouts.IDLE_CONNECTION_S:
                self._disconnect(connection)
            elif overdue and not probing:
                connection.probe = self._loop.create_task(self._probe(connection))

    def close(self) -> None:
        for connection in list(self._connections.values()):
            self._disconnect(connection)
            if connection.probe:
                connection.probe.cancel()
        if self._listener is not None:
            self._close(self._listener)
        self._context.term()

    def _open(self, kind: int, host: str, options: SocketOptions) -> Socket:
        socket = self._context.socket(kind)
        for option, value in (self._options | options | {zmq.IPV6: int(":" in host)}).items():
            socket.setsockopt(option, value)
        self._loop.add_reader(socket.FD, self._read, socket)
        return socket

    def _close(self, socket: Socket) -> None:
        self._loop.remove_reader(socket.FD)
        socket.close()

    def _socket_to(self, peer: Peer) -> Socket | None:
        """Returns None while the process has no descriptor for a new connection.

        The next message tries again.
        """
        if peer not in self._connections:
            try:
                self._connections[peer] = self._connect(peer)
            except zmq.ZMQError as error:
                if error.errno not in (errno.EMFILE, errno.ENFILE):
                    raise
                if not self._lacks_descriptors:
                    log.warning(
                        "cannot connect to %s until a file descriptor is free (see ulimit -n)",
                        peer.id,
                    )
                self._lacks_descriptors = True
                return None
            self._lacks_descriptors = False
        connection = self._connections[peer]
        connection.last_used = time.monotonic()
        connection.unanswered_since = connection.unanswered_since or connection.last_used
        return connection.socket

    def _connect(self, peer: Peer) -> _Connection:
        options: SocketOptions = {zmq.ROUTING_ID: _routing_id(caller=self.id, callee=peer.id)}
        if self._keys:
            options[zmq.CURVE_SERVERKEY] = self._keys[zmq.CURVE_PUBLICKEY]
        # ZeroMQ must be told beforehand which kind of address it is.
        address = resolve_address(peer.address)
        socket = self._open(zmq.DEALER, split_address(address)[0], options)
        socket.connect(f"tcp://{address}")
        return _Connection(peer, address, socket, last_used=time.monotonic())

    def _disconnect(self, connection: _Connection) -> None:
        del self._connections[connection.peer]
        self._close(connection.socket)

    def _read_soon(self, socket: Socket) -> None:
        """ZeroMQ's descriptor is edge-triggered, and any call on the socket can swallow an edge."""
        if socket not in self._reads_scheduled:
            self._reads_scheduled.add(socket)
            self._loop.call_soon(self._read, socket)

    def _read(self, socket: Socket) -> None:
        self._reads_scheduled.discard(socket)
        for _ in range(_MESSAGES_PER_TURN):
            if socket.closed or not socket.get(zmq.EVENTS) & _READABLE:  # type: ignore[operator]
                return
            *envelope, payload = socket.recv_multipart()
            try:
                message = self._decoder.decode(payload)
            except ValueError as error:
                log.warning("dropped a message that this build cannot read: %r", str(error))
                continue
            if socket is self._listener:
                self._on_call(socket, envelope[0], message)
            else:
                connections = self._connections.values()
                connection = next(each for each in connections if each.socket is socket)
                self._on_reply(connection, message)
        self._read_soon(socket)

    def _on_call(self, listener: Socket, routing_id: bytes, message: Message) -> None:
        caller, _, callee = routing_id.decode(errors="replace").partition(" ")
        if callee == self.id:
            self._deliver(caller, message)
        else:  # the message is for a process that had this port before us
            listener.send_multipart([routing_id, msgspec.msgpack.encode(Gone())], zmq.DONTWAIT)

    def _on_reply(self, connection: _Connection, message: Message) -> None:
        if isinstance(message, Gone):
            # The peer's rank 0 has ended; the probe checks the other ranks.
            connection.replaced = True
        else:
            connection.unanswered_since = None
            self._deliver(connection.peer.id, message)

    async def _probe(self, connection: _Connection) -> None:
        peer = connection.peer
        resolved = await asyncio.to_thread(resolve_address, peer.address)
        has_moved = resolved not in (connection.address, peer.address)
        if has_moved and self._connections.get(peer) is connection:
            return self._disconnect(connection)  # the next message goes to its new address
        addresses = list(peer.rank_addresses)
        if not connection.replaced:
            addresses.append(peer.address)
        if all(await asyncio.gather(*map(_refuses_connections, addresses))):
            # The peer's last messages must be delivered before its death is.
            self._read(connection.socket)
            if self._connections.get(peer) is connection:
                self._disconnect(connection)
                self._deliver(peer.id, Gone())


def _routing_id(caller: str, callee: str) -> bytes:
    """Names a connection by both ends.

    With the caller's id alone, its connections to a dead peer and to that peer's successor would
    displace each other.
    """
    return f"{caller} {callee}".encode()
