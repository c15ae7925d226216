"""Records how writes to each peer have gone, for `/workers` and `kvbaton verify`."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from kvbaton.lru import LRU
from kvbaton.server.protocol.messages import OutboundLink

_MAX_PEERS = 256
_WRITES_IN_A_RATE = 8


class _TimedWrite(NamedTuple):
    num_bytes: int
    seconds: float


@dataclass
class _LinkHistory:
    transport: str
    error: str | None = None
    is_connected: bool = False
    recent_writes: deque[_TimedWrite] = field(default_factory=lambda: deque(maxlen=_WRITES_IN_A_RATE))

    @property
    def bytes_per_second(self) -> float | None:
        seconds = sum(write.seconds for write in self.recent_writes)
        return sum(write.num_bytes for write in self.recent_writes) / seconds if seconds else None


class OutboundLinks:
    """Only the event loop may use this.

    `backend` names a link's transport until a write has shown its exact route.
    """

    def __init__(self, backend: str) -> None:
        self._backend = backend
        self._links: LRU[str, _LinkHistory] = LRU()

    def on_written(self, peer_id: str, route: str, num_bytes: int, seconds: float) -> None:
        """A link's first write also has to connect, so it is left out of the rate."""
        link = self._use(peer_id)
        if link.is_connected:
            link.recent_writes.append(_TimedWrite(num_bytes, seconds))
        link.transport = route or link.transport
        link.is_connected = True
        link.error = None

    def on_failed(self, peer_id: str, error: str) -> None:
        link = self._use(peer_id)
        link.recent_writes.clear()
        link.is_connected = False
        link.error = error

    def report(self) -> dict[str, OutboundLink]:
        return {
            peer_id: OutboundLink(link.transport, link.bytes_per_second, link.error)
            for peer_id, link in self._links.items()
        }

    def _use(self, peer_id: str) -> _LinkHistory:
        self._links.use(peer_id, self._links.get(peer_id) or _LinkHistory(self._backend))
        if len(self._links) > _MAX_PEERS:
            self._links.evict()
        return self._links[peer_id]
