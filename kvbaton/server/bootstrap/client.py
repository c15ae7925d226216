"""Talks to the bootstrap service for a worker or a router."""

import logging

from msgspec.structs import replace

from kvbaton.server.protocol.channel import BOOTSTRAP_ID, Channel
from kvbaton.server.protocol.messages import Heartbeat, Leave, Peer, Switch
from kvbaton.server.protocol.timeouts import PEER_TIMEOUT_S, POLL_INTERVAL_S

log = logging.getLogger(__name__)


class BootstrapClient:
    def __init__(self, channel: Channel, address: str) -> None:
        self._channel = channel
        self._service = Peer(BOOTSTRAP_ID, address)
        self._num_unanswered = 0
        self.joined = False

    def send(self, heartbeat: Heartbeat) -> None:
        """Sends a heartbeat. Call this at least once in each poll interval."""
        self._channel.send(self._service, replace(heartbeat, joined=self.joined))
        self._num_unanswered += 1
        if self._num_unanswered == int(PEER_TIMEOUT_S / POLL_INTERVAL_S):
            address = self._service.address
            log.warning(
                "waiting for the bootstrap service at %s (is it up, with this cluster secret?)",
                address,
            )

    def propose(self, switch: Switch) -> None:
        self._channel.send(self._service, switch)

    def on_answer(self) -> None:
        self.joined = True
        self._num_unanswered = 0

    def leave(self) -> None:
        self._channel.send(self._service, Leave())
