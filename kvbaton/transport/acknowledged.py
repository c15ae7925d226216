"""Makes the peer acknowledge each write, which NIXL's libfabric backend needs."""

import logging
import time
from contextlib import suppress

import msgspec

from kvbaton.transport.base import Region
from kvbaton.transport.nixl import Descriptor, NixlTransport, PostedWrite

log = logging.getLogger(__name__)


class _WriteSent(msgspec.Struct, tag=True):
    serial: int
    writer: Descriptor


class _WriteLanded(msgspec.Struct, tag=True):
    serial: int


class AcknowledgedTransport(NixlTransport):
    """Ends a write only when the target has answered it.

    libfabric may call a write done while its bytes are still on their way, and the target could
    reuse that page.

    NIXL does deliver a write's notification only after its bytes. So the target answers each
    notification, and the answer ends the write. A write that has been sent, and is not answered
    within `timeout_s`, has failed.
    """

    def __init__(self, region: Region, backend: str, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._landed: set[int] = set()  # the serials of the posted writes that have been answered
        self._sent_at: dict[int, float] = {}  # by serial
        super().__init__(region, backend)

    def _forget_unused_peers(self, now: float) -> None:
        """No peer is forgotten.

        A peer sends its handshake only once, so a second connection would never come up.
        """

    def _notification_for(self, serial: int) -> bytes:
        return msgspec.msgpack.encode(_WriteSent(serial, self._own))

    def _make_progress(self) -> None:
        try:
            notifications = self._agent.get_new_notifs()
        except Exception as error:  # one peer's broken connection is reported here too
            log.warning("%s: %s", self._backend, error)
            return
        for payloads in notifications.values():
            for payload in payloads:
                self._on_notification(msgspec.msgpack.decode(payload, type=_WriteSent | _WriteLanded))

    def _on_notification(self, notification: _WriteSent | _WriteLanded) -> None:
        if isinstance(notification, _WriteSent):
            with suppress(Exception):  # a writer that gets no answer reports the failure
                self._connect(notification.writer)
                answer = msgspec.msgpack.encode(_WriteLanded(notification.serial))
                self._agent.send_notif(notification.writer.agent, answer)
        elif any(posted.serial == notification.serial for posted in self._posted):
            self._landed.add(notification.serial)

    def _state_of(self, posted: PostedWrite) -> str:
        state = super()._state_of(posted)
        if state == "DONE" and posted.serial not in self._landed:
            now = time.monotonic()
            sent_at = self._sent_at.setdefault(posted.serial, now)
            is_overdue = now - sent_at > self._timeout_s
            state = "the peer did not acknowledge a write" if is_overdue else "PROC"
        if state != "PROC":
            self._landed.discard(posted.serial)
            self._sent_at.pop(posted.serial, None)
        return state
