"""The same writes over plain sockets, for platforms without NIXL."""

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

_HEADER = struct.Struct("<16sQQ")  # the target's token, an offset and a size; size 0 asks for an acknowledgement
_MAX_PEERS = 256


class _Descriptor(msgspec.Struct, array_like=True):
    host: str
    port: int
    token: bytes


def _receive(connection: socket.socket, into: memoryview) -> None:
    while len(into):
        count = connection.recv_into(into)
        if count == 0:
            raise ConnectionError("the peer closed the connection")
        into = into[count:]


class _Link:
    """A connection and a thread for one peer, so that a frozen peer holds up only its own writes."""

    def __init__(self, peer: _Descriptor, region: Region, timeout_s: float) -> None:
        self.thread = ThreadPoolExecutor(1, "tcp-write")
        self._peer = peer
        self._region = region
        self._timeout_s = timeout_s
        self._connection: socket.socket | None = None

    def write(self, ranges: list[Range]) -> None:
        try:
            if self._connection is None:
                self._connection = socket.create_connection((self._peer.host, self._peer.port), self._timeout_s)
                self._connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                # Closing, or dying, discards what is unsent instead of delivering it late.
                self._connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            for source, target, size in ranges:
                self._connection.sendall(_HEADER.pack(self._peer.token, target, size))
                self._connection.sendall(self._region[source : source + size].data)
            self._connection.sendall(_HEADER.pack(self._peer.token, 0, 0))
            _receive(self._connection, memoryview(bytearray(1)))
        except OSError:
            self._disconnect()
            raise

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
        self._listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self.descriptor = msgspec.msgpack.encode(
            _Descriptor(advertised_host, self._listener.getsockname()[1], self._token)
        )
        self._links: LRU[bytes, _Link] = LRU()
        self._acceptor = threading.Thread(target=self._accept, name="tcp-accept", daemon=True)
        self._acceptor.start()

    def write(self, peer: bytes, ranges: list[Range]) -> "Future[None]":
        link = self._links.get(peer)
        if link is None:
            link = _Link(msgspec.msgpack.decode(peer, type=_Descriptor), self._region, self._timeout_s)
        self._links.use(peer, link)
        if len(self._links) > _MAX_PEERS:
            self._links.evict()[1].close()
        return link.thread.submit(link.write, ranges)

    def route_to(self, peer: bytes) -> str:
        return "tcp"

    def expect_writes(self, expected: bool) -> None:
        """The kernel wakes the receiving threads."""

    def ping(self) -> "Future[None]":
        """Writes have timeouts of their own, so only the thread that accepts connections could be lost."""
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
        while self._links:
            self._links.evict()[1].close()

    def _accept(self) -> None:
        while self._listener.fileno() >= 0:
            with suppress(OSError):
                connection, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(connection,), name="tcp-read", daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        header = bytearray(_HEADER.size)
        with connection, suppress(OSError):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            while True:
                _receive(connection, memoryview(header))
                token, offset, size = _HEADER.unpack(header)
                if not hmac.compare_digest(token, self._token) or offset + size > self._region.nbytes:
                    return
                if isinstance(self._region, np.ndarray):
                    _receive(connection, self._region[offset : offset + size].data)
                else:
                    content = np.empty(size, np.uint8)
                    _receive(connection, content.data)
                    self._region[offset : offset + size] = content
                if size == 0:
                    connection.sendall(b"\x01")
