"""Carries out an administrator's requests, and waits until each has taken effect."""

import asyncio
import logging
import time
import uuid
from collections.abc import Callable

from kvbaton.server.protocol.generations import WeightGeneration
from kvbaton.server.protocol.messages import Role
from kvbaton.server.protocol.timeouts import NO_WORKER_TIMEOUT_S
from kvbaton.server.router.process import Router
from kvbaton.server.router.roles import propose_switch
from kvbaton.server.router.update import Refusal, WeightUpdate

log = logging.getLogger(__name__)

_POLL_INTERVAL_S = 0.05  # someone is waiting, so the workers are asked more often than usual
_SWITCH_TIMEOUT_S = 10.0
# An administrator waits this much beyond the peer timeout, after which the bootstrap service gives
# up on a silent router.
_CONFIRM_TIMEOUT_S = 6.0
_UNCONFIRMED = Refusal(
    503,
    "the bootstrap service does not answer, so other routers may not have obeyed yet",
)


class Admin:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._dispatcher = router.dispatcher
        self._update_lock = asyncio.Lock()
        self._flush_lock = asyncio.Lock()

    async def update_weights(
        self,
        path: str,
        version: str,
        abort_running: bool,
    ) -> WeightGeneration | Refusal:
        async with self._update_lock:
            if self._dispatcher.ledger is None:
                return Refusal(503, "no worker is ready")
            update = WeightUpdate(self._dispatcher, uuid.uuid4().hex, path, version)
            try:
                outcome = await self._await_outcome(update, abort_running)
            finally:
                update.close()
                self._dispatcher.poll()
        if isinstance(outcome, Refusal):
            log.warning("the update from %r failed: %r", path, outcome.reason)
        return outcome

    async def _await_outcome(
        self,
        update: WeightUpdate,
        abort_running: bool,
    ) -> WeightGeneration | Refusal:
        num_unanswered = 0
        while True:
            outcome = update.outcome()
            if outcome is not None:
                return outcome
            if update.proposal and update.proposal != self._dispatcher.ledger:
                if abort_running:  # only now is the checkpoint known to be good
                    abort_running = False
                    if isinstance(await self.abort("", "the weights were updated"), Refusal):
                        return Refusal(
                            503,
                            "the bootstrap service does not answer, so the update did not happen",
                        )
                    continue
                self._router.send_heartbeat(update.proposal)
                num_unanswered += 1
                if num_unanswered * _POLL_INTERVAL_S > NO_WORKER_TIMEOUT_S:
                    return Refusal(
                        503,
                        "the bootstrap service does not answer, so the update may or may not happen",
                    )
            self._dispatcher.poll()
            await asyncio.sleep(_POLL_INTERVAL_S)

    async def switch_role(self, id: str, role: Role) -> Refusal | None:
        """Returns once the worker has reported its new role."""
        deadline = time.monotonic() + _SWITCH_TIMEOUT_S
        while time.monotonic() < deadline:
            worker = self._dispatcher.workers.get(id)
            if worker is None:
                return Refusal(404, "there is no such worker")
            if worker.info.role == role:
                return None
            switch = propose_switch(self._dispatcher, worker)
            if isinstance(switch, Refusal):
                return switch
            self._router.bootstrap.propose(switch)
            await asyncio.sleep(_POLL_INTERVAL_S)
            await self._router.refresh_reports()
        return Refusal(
            503,
            "the bootstrap service or the worker does not answer, so the switch may or may not happen",
        )

    async def flush_cache(self) -> None:
        """Returns once every worker has flushed, or has been given up on."""
        dispatcher = self._dispatcher
        async with self._flush_lock:
            dispatcher.flush_id = uuid.uuid4().hex
            try:
                while not self._all_have_flushed():
                    await self._router.refresh_reports()
            finally:
                dispatcher.flush_id = ""

    def _all_have_flushed(self) -> bool:
        live = [worker for worker in self._dispatcher.workers.values() if worker.state != "lost"]
        return all(worker.report.flush_id == self._dispatcher.flush_id for worker in live)

    async def abort(self, name: str, reason: str) -> int | Refusal:
        """Ends the requests of that name on every router, and returns the number of sequences.

        An empty name ends every request.
        """
        admin_sync = self._router.admin_sync
        abort = admin_sync.abort(name, reason)
        try:
            is_done = await self._ask_until(lambda: admin_sync.abort_is_done(abort))
        finally:
            abort.is_awaited = False
        return sum(abort.num_aborted.values()) if is_done else _UNCONFIRMED

    async def set_paused(self, is_paused: bool, abort_running: bool = False) -> Refusal | None:
        """Returns once every router has paused, or has resumed."""
        admin_sync = self._router.admin_sync
        dispatcher = self._dispatcher
        if not await self._ask_until(lambda: admin_sync.knows_the_routers):
            return Refusal(503, "the bootstrap service has not answered this router yet")
        was_paused = dispatcher.is_paused
        pause = admin_sync.set_paused(is_paused, time.time())
        if abort_running and not was_paused:
            aborted = await self.abort("", "generation was paused")
            if isinstance(aborted, Refusal):
                return _UNCONFIRMED
        if not await self._ask_until(lambda: admin_sync.pause_is_done(pause)):
            return _UNCONFIRMED
        # The workers remember the pause for routers that restart.
        await self._router.refresh_reports()
        if dispatcher.is_paused != is_paused:
            return Refusal(409, "another router was told the opposite at the same time")
        return None

    async def _ask_until(self, is_done: Callable[[], bool]) -> bool:
        """Sends heartbeats until their answers make `is_done` true. Returns False on a timeout."""
        deadline = time.monotonic() + self._router.options.peer_timeout + _CONFIRM_TIMEOUT_S
        while not is_done() and time.monotonic() < deadline:
            self._router.send_heartbeat()
            await asyncio.sleep(_POLL_INTERVAL_S)
        return is_done()
