"""Makes one-sided writes over plain sockets, for platforms without NIXL."""

import hmac
import secrets
import socket
import struct
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import msgspec
import numpy as np

from kvbaton.lru import LRU
from kvbaton.transport.base import Range, Region

# A header has the target's token, an offset and a size. Size 0 asks for an acknowledgement.
_HEADER = struct.Struct("<16sQQ")
_MAX_PEERS = 256


class _TcpDescriptor(msgspec.Struct, array_like=True):
    host: str
    port: int
    token: bytes


def _receive(connection: socket.socket, into: memoryview) -> None:
    while len(into):
        count = connection.recv_into(into)
        if count == 0:
            raise ConnectionError("the peer closed the connection")
        into = into[count:]


class _PeerWriter:
    """Each peer has its own connection and thread, so a frozen peer delays only its own writes."""

    def __init__(self, peer: _TcpDescriptor, region: Region, timeout_s: float) -> None:
        self.thread = ThreadPoolExecutor(1, "tcp-write")
        self._peer = peer
        self._region = region
        self._timeout_s = timeout_s
        self._connection: socket.socket | None = None

    def write(self, ranges: list[Range]) -> None:
        try:
            if self._connection is None:
                self._connection = self._connect()
            for source, target, size in ranges:
                self._connection.sendall(_HEADER.pack(self._peer.token, target, size))
                self._connection.sendall(self._region[source : source + size].data)
            self._connection.sendall(_HEADER.pack(self._peer.token, 0, 0))
            _receive(self._connection, memoryview(bytearray(1)))
        except OSError:
            self._disconnect()
            raise

    def _connect(self) -> socket.socket:
        connection = socket.create_connection((self._peer.host, self._peer.port), self._timeout_s)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Closing, or dying, discards what is unsent instead of delivering it late.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        return connection

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def close(self) -> None:
        self.thread.submit(self._disconnect)
        self.thread.shutdown(wait=False)


class TcpTransport:
    def __init__(self, region: Region, host: str, advertised_host: str, timeout_s: float) -> None:
        self._region = region.reshape(-1)
        self._timeout_s = timeout_s
        self._token = secrets.token_bytes(16)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family)
        port = self._listener.getsockname()[1]
        self.descriptor = msgspec.msgpack.encode(_TcpDescriptor(advertised_host, port, self._token))
        self._writers: LRU[bytes, _PeerWriter] = LRU()
        self._acceptor = threading.Thread(target=self._accept, name="tcp-accept", daemon=True)
        self._acceptor.start()

    def write(self, peer: bytes, ranges: list[Range]) -> "Future[None]":
        writer = self._writers.get(peer)
        if writer is None:
            descriptor = msgspec.msgpack.decode(peer, type=_TcpDescriptor)
            writer = _PeerWriter(descriptor, self._region, self._timeout_s)
        self._writers.use(peer, writer)
        if len(self._writers) > _MAX_PEERS:
            _, oldest = self._writers.evict()
            oldest.close()
        return writer.thread.submit(writer.write, ranges)

    def route_to(self, peer: bytes) -> str:
        return "tcp"

    def expect_writes(self, expected: bool) -> None:
        """Does nothing, since the kernel wakes the receiving threads."""

    def ping(self) -> "Future[None]":
        """Checks only the thread that accepts connections, since writes have their own timeouts."""
        done: Future[None] = Future()
        if self._acceptor.is_alive():
            done.set_result(None)
        else:
            done.set_exception(RuntimeError("the TCP transport's thread has ended"))
        return done

    def close(self) -> None:
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        while self._writers:
            _, oldest = self._writers.evict()
            oldest.close()

    def _accept(self) -> None:
        while self._listener.fileno() >= 0:
            with suppress(OSError):
                connection, _ = self._listener.accept()
                threading.Thread(
                    target=self._serve,
                    args=(connection,),
                    name="tcp-read",
                    daemon=True,
                ).start()

    def _serve(self, connection: socket.socket) -> None:
        header = bytearray(_HEADER.size)
        with connection, suppress(OSError):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            while True:
                _receive(connection, memoryview(header))
                token, offset, size = _HEADER.unpack(header)
                has_token = hmac.compare_digest(token, self._token)
                if not has_token or offset + size > self._region.nbytes:
                    return
                if isinstance(self._region, np.ndarray):
                    _receive(connection, self._region[offset : offset + size].data)
                else:
                    content = np.empty(size, np.uint8)
                    _receive(connection, content.data)
                    self._region[offset : offset + size] = content
                if size == 0:
                    connection.sendall(b"\x01")
