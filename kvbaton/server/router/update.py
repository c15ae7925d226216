"""Follows one update of the weights from its router, until it succeeds or fails. It does no I/O."""

from typing import NamedTuple

from msgspec.structs import replace

from kvbaton.engine.checkpoint.source import WeightSource
from kvbaton.server.protocol.generations import Ledger, WeightGeneration
from kvbaton.server.protocol.messages import Prepared, Update
from kvbaton.server.router.dispatcher import Dispatcher


class Refusal(NamedTuple):
    status: int  # an HTTP status
    reason: str


def changed_weights(ledger: Ledger | None) -> bool:
    """Says whether the update that has just succeeded changed the weights that are served."""
    assert ledger is not None
    return ledger.current.weights_id != ledger.superseded[-1].weights_id


class WeightUpdate:
    """An update has two phases, so a checkpoint that one worker refuses changes no other worker.

    1. Each poll asks the workers to prepare the update. A worker that dies meanwhile is not waited
       for.
    2. When all have found the same fingerprint, the router's heartbeats carry `proposal`. Once the
       bootstrap service has taken that as the ledger, the update has happened, and any worker that
       lacks the weights catches up.
    """

    def __init__(self, dispatcher: Dispatcher, id: str, path: str, version: str) -> None:
        assert dispatcher.ledger is not None and dispatcher.update is None
        self._dispatcher = dispatcher
        before = dispatcher.ledger
        self._before = before
        self._version = version or f"update-{before.serial + 1}"
        draft_path = before.current.source.draft_path if before.current.source else None
        self._update = Update(id, before.serial + 1, WeightSource(path, draft_path))
        dispatcher.update = self._update
        self.proposal: Ledger | None = None

    def close(self) -> None:
        self._dispatcher.update = None
        if self.proposal is None:  # an update that was proposed may yet become current
            self._dispatcher.refused_update_id = self._update.id

    def outcome(self) -> WeightGeneration | Refusal | None:
        """Returns None while the update goes on."""
        ledger = self._dispatcher.ledger
        assert ledger is not None
        if ledger.current.update_id == self._update.id:
            return self._once_loaded(ledger.current)
        if ledger is not self._before:
            return Refusal(409, f"other weights, {ledger.current.name!r}, became current meanwhile")
        return None if self.proposal else self._propose_once_prepared()

    def _propose_once_prepared(self) -> Refusal | None:
        workers = self._dispatcher.ready_workers()
        if not self._dispatcher.ready_workers("decode"):
            return Refusal(503, "no decode worker is ready")
        verdicts: dict[str, Prepared] = {}
        for worker in workers:
            prepared = worker.report.prepared
            if prepared and prepared.update_id == self._update.id:
                verdicts[worker.info.id] = prepared
        for id, prepared in verdicts.items():
            if prepared.is_busy:
                return Refusal(409, "another router's update is in progress")
            if prepared.error:
                return Refusal(400, f"{prepared.error} (on {id})")
        if len(verdicts) < len(workers):
            return None
        first, *others = (each.generation for each in verdicts.values() if each.generation)
        if any(other.weights_id != first.weights_id for other in others):
            return Refusal(400, f"the workers found different weights in {self._update.source.path}")
        origin = self._before.current.origin
        generation = replace(first, version=self._version, origin=origin, update_id=self._update.id)
        self.proposal = self._before.followed_by(generation)
        return None

    def _once_loaded(self, generation: WeightGeneration) -> WeightGeneration | Refusal | None:
        """Waits for every worker, since a caller that has its answer may overwrite the files."""
        workers = self._dispatcher.ready_workers()
        lacking = [worker.report.load_failure for worker in workers if not worker.runs(generation)]
        failures = filter(None, lacking)
        reasons = [each.reason for each in failures if each.weights_id == generation.weights_id]
        if len(reasons) < len(lacking):
            return None
        if reasons:
            return Refusal(
                500,
                f"these weights are now current, but a worker could not load them: {reasons[0]}",
            )
        return generation
