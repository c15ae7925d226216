"""What an administrator has the router do, and waits for."""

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
_ORDER_TIMEOUT_S = 6.0  # beyond the peer timeout, after which the bootstrap service gives up on a silent router
_UNCONFIRMED = Refusal(503, "the bootstrap service does not answer, so other routers may not have obeyed yet")


class Admin:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._dispatcher = router.dispatcher
        self._update_turn = asyncio.Lock()
        self._flush_turn = asyncio.Lock()

    async def update_weights(self, path: str, version: str, abort_running: bool) -> WeightGeneration | Refusal:
        async with self._update_turn:
            if self._dispatcher.ledger is None:
                return Refusal(503, "no worker is ready")
            update = WeightUpdate(self._dispatcher, uuid.uuid4().hex, path, version)
            try:
                outcome = await self._see_through(update, abort_running)
            finally:
                update.close()
                self._dispatcher.poll()
        if isinstance(outcome, Refusal):
            log.warning("the update from %r failed: %r", path, outcome.reason)
        return outcome

    async def _see_through(self, update: WeightUpdate, abort_running: bool) -> WeightGeneration | Refusal:
        num_unanswered = 0
        while (outcome := update.outcome()) is None:
            if update.proposal and update.proposal != self._dispatcher.ledger:
                if abort_running:  # only now is the checkpoint known to be good
                    abort_running = False
                    if isinstance(await self.abort("", "the weights were updated"), Refusal):
                        return Refusal(503, "the bootstrap service does not answer, so the update did not happen")
                    continue
                self._router.send_heartbeat(update.proposal)
                num_unanswered += 1
                if num_unanswered * _POLL_INTERVAL_S > NO_WORKER_TIMEOUT_S:
                    return Refusal(503, "the bootstrap service does not answer, so the update may or may not happen")
            self._dispatcher.poll()
            await asyncio.sleep(_POLL_INTERVAL_S)
        return outcome

    async def switch_role(self, id: str, role: Role) -> Refusal | None:
        """Returns once the worker has reported its new role."""
        deadline = time.monotonic() + _SWITCH_TIMEOUT_S
        while time.monotonic() < deadline:
            if (worker := self._dispatcher.workers.get(id)) is None:
                return Refusal(404, "there is no such worker")
            if worker.info.role == role:
                return None
            if isinstance(switch := propose_switch(self._dispatcher, worker), Refusal):
                return switch
            self._router.bootstrap.propose(switch)
            await asyncio.sleep(_POLL_INTERVAL_S)
            await self._router.refresh_reports()
        return Refusal(503, "the bootstrap service or the worker does not answer, so the switch may or may not happen")

    async def flush_cache(self) -> None:
        """Returns once every worker has flushed, or has been given up on."""
        dispatcher = self._dispatcher
        async with self._flush_turn:
            id = dispatcher.flush_id = uuid.uuid4().hex
            try:
                while any(each.report.flush_id != id and each.state != "lost" for each in dispatcher.workers.values()):
                    await self._router.refresh_reports()
            finally:
                dispatcher.flush_id = ""

    async def abort(self, name: str, reason: str) -> int | Refusal:
        """Ends the requests of that name, or without one all, on every router. Returns how many sequences that was."""
        admin_sync = self._router.admin_sync
        abort = admin_sync.abort(name, reason)
        try:
            is_done = await self._ask_until(lambda: admin_sync.abort_is_done(abort))
        finally:
            abort.is_awaited = False
        return sum(abort.num_aborted.values()) if is_done else _UNCONFIRMED

    async def set_paused(self, is_paused: bool, abort_running: bool = False) -> Refusal | None:
        """Returns once every router has paused, or has resumed."""
        admin_sync, dispatcher = self._router.admin_sync, self._dispatcher
        if not await self._ask_until(lambda: admin_sync.knows_the_routers):
            return Refusal(503, "the bootstrap service has not answered this router yet")
        was_paused = dispatcher.is_paused
        pause = admin_sync.set_paused(is_paused)
        if abort_running and not was_paused and isinstance(await self.abort("", "generation was paused"), Refusal):
            return _UNCONFIRMED
        if not await self._ask_until(lambda: admin_sync.pause_is_done(pause)):
            return _UNCONFIRMED
        await self._router.refresh_reports()  # the workers remember the pause for routers that restart
        if dispatcher.is_paused != is_paused:
            return Refusal(409, "another router was told the opposite at the same time")
        return None

    async def _ask_until(self, is_done: Callable[[], bool]) -> bool:
        """Sends heartbeats until their answers show that. Returns False if they have not in time."""
        deadline = time.monotonic() + self._router.options.peer_timeout + _ORDER_TIMEOUT_S
        while not is_done() and time.monotonic() < deadline:
            self._router.send_heartbeat()
            await asyncio.sleep(_POLL_INTERVAL_S)
        return is_done()
