"""What an administrator has the router do, and waits for."""

import asyncio
import logging
import time
import uuid

from kvbaton.server.protocol.generations import WeightGeneration
from kvbaton.server.protocol.messages import Role
from kvbaton.server.protocol.timeouts import NO_WORKER_TIMEOUT_S
from kvbaton.server.router.process import Router
from kvbaton.server.router.roles import propose_switch
from kvbaton.server.router.update import Refusal, WeightUpdate

log = logging.getLogger(__name__)

_POLL_INTERVAL_S = 0.05  # someone is waiting, so the workers are asked more often than usual
_SWITCH_TIMEOUT_S = 10.0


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
                if abort_running and not num_unanswered:  # only now is the checkpoint known to be good
                    self.abort(None, "the weights were updated")
                self._router.bootstrap.heartbeat(update.proposal)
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

    def abort(self, name: str | None, reason: str) -> int:
        """Without a name, every request. Returns how many sequences that was."""
        sequences = [seq for seq in self._dispatcher.sequences if name is None or name in seq.names]
        for seq in sequences:
            self._dispatcher.end_as_aborted(seq, reason)
        return len(sequences)
