"""Decides which weights a worker loads and drops, and when. It does no I/O."""

import logging
from dataclasses import dataclass
from typing import NamedTuple

from kvbaton.engine.checkpoint.source import WeightSource
from kvbaton.server.protocol.generations import Ledger, WeightGeneration
from kvbaton.server.protocol.messages import LoadFailure, Poll, Prepared, Update
from kvbaton.server.protocol.timeouts import LOAD_RETRY_S
from kvbaton.server.worker import commands, events
from kvbaton.server.worker.groups import OtherGroups
from kvbaton.server.worker.state import WorkerState

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Load:
    source: WeightSource
    update: Update | None = None  # None: these weights are current already
    router_id: str = ""
    # This says whether both sets fit at once. It is None until the files have been checked.
    fits_beside: bool | None = None
    checked_at: float = 0.0
    prepared: Prepared | None = None

    @property
    def only_reads(self) -> bool:
        """Nothing is given up for an update before every worker has found it good."""
        return self.update is not None and not self.fits_beside


class _RouterNeeds(NamedTuple):
    weights_ids: list[bytes]
    last_polled: float


class WeightManager:
    """A worker has at most two sets of weights.

    It loads for two reasons, in the same way: check, make room, load.

    - A router is **preparing** an update. If two sets do not fit, the new set is only read, for its
      fingerprint.
    - The ledger's current weights are not here, so the worker is **catching up**. It has just
      restarted, or had no room to prepare. Now the worker makes room even if that takes its last
      weights.

    Old weights stay while any router has a request on them, since that request may yet move here.
    When their room is needed, they stay for at most the drain timeout.
    """

    def __init__(self, state: WorkerState, groups: OtherGroups) -> None:
        self._state = state
        self._groups = groups
        self.ledger: Ledger | None = None
        self.failure: LoadFailure | None = None
        self._failed_at = 0.0
        self._routers: dict[str, _RouterNeeds] = {}
        self._preparing: _Load | None = None
        self._catching_up: _Load | None = None
        # This load's command has not ended. The load may have been given up meanwhile.
        self._running: _Load | None = None
        # These weights take no new sequences, and are dropped when their last sequence has gone.
        self._leaving: list[bytes] = []

    @property
    def is_loading(self) -> bool:
        return self._catching_up is not None

    def on_ledger(self, ledger: Ledger | None) -> None:
        if ledger and ledger.is_news_to(self.ledger):
            self.ledger = ledger
            self.failure = None
            self._catching_up = None
            self._state.commands.append(commands.RemoveOldCopies(ledger))
            self._advance()

    def on_poll(self, router_id: str, poll: Poll) -> Prepared | None:
        self._routers[router_id] = _RouterNeeds(poll.weights_ids, self._state.now)
        load = self._preparing
        if load and load.router_id == router_id and load.update != poll.update:
            if self.ledger and poll.refused_update_id:
                self._state.commands.append(
                    commands.RemoveOldCopies(self.ledger, poll.refused_update_id),
                )
            self._preparing = None
        if poll.update and not self._preparing:
            self._preparing = _Load(poll.update.source, poll.update, router_id)
        self._advance()
        if poll.update is None or self._preparing is None:
            return None
        if self._preparing.router_id != router_id:
            return Prepared(poll.update.id, is_busy=True)
        return self._preparing.prepared

    def tick(self) -> None:
        now = self._state.now
        for id, needs in list(self._routers.items()):
            if now - needs.last_polled > self._state.peer_timeout_s:
                del self._routers[id]
        if self._preparing and self._preparing.router_id not in self._routers:
            self._preparing = None
        self._advance()
        prepared = self._preparing.prepared if self._preparing else None
        self._groups.state_weights(
            list(self._state.weights_ids),
            self.is_loading,
            self.failure,
            prepared,
        )

    def on_event(self, event: events.WeightEvent) -> None:
        load = self._running
        self._running = None
        assert load is not None
        match event:
            case events.WeightsChecked():
                load.source = event.source
                load.fits_beside = event.fits_beside
                load.checked_at = self._state.now
            case events.WeightsLoaded():
                self._on_loaded(load, event)
            case events.WeightsFailed(reason):
                self._on_failed(load, reason)
        self._advance()

    def _on_loaded(self, load: _Load, event: events.WeightsLoaded) -> None:
        state = self._state
        state.counters["weight_cache_fallbacks_total"] = event.num_cache_fallbacks
        if not load.only_reads and event.weights_id not in state.weights_ids:
            state.weights_ids.append(event.weights_id)
            state.counters["weight_loads_total"] += 1
        if load.update:
            fingerprint = state.started_with.fingerprint | {"weights": event.digest}
            generation = WeightGeneration(
                fingerprint=fingerprint,
                weights_id=event.weights_id,
                source=load.source,
            )
            load.prepared = Prepared(load.update.id, generation)
        elif self.ledger and event.weights_id != self.ledger.current.weights_id:
            self._on_failed(
                load,
                f"{load.source.path} has changed since the update (see --weight-copy-dir)",
            )

    def _on_failed(self, load: _Load, reason: str) -> None:
        if load.update:
            load.prepared = Prepared(load.update.id, error=reason)
        elif load is self._catching_up and self.ledger:
            log.error(
                "cannot load the current weights, so this worker is idle until it can, or others come: %s",
                reason,
            )
            self._state.counters["weight_load_failures_total"] += 1
            self._catching_up = None
            self.failure = LoadFailure(self.ledger.current.weights_id, reason)
            self._failed_at = self._state.now

    def _advance(self) -> None:
        if self._running:
            return
        self._catch_up_if_behind()
        load = self._catching_up or self._preparing
        if load is None or load.prepared:
            self._drop_down_to(1)
        elif load.fits_beside is None:
            self._start(load, commands.CheckWeights(load.source, load.update))
        elif load.only_reads or self._make_room(load):
            self._start(load, commands.LoadWeights(load.source, load.only_reads))

    def _start(self, load: _Load, command: commands.Command) -> None:
        self._running = load
        self._state.commands.append(command)

    def _catch_up_if_behind(self) -> None:
        state = self._state
        ledger = self.ledger
        has_just_failed = self.failure and state.now - self._failed_at < LOAD_RETRY_S
        if ledger is None or ledger.current.weights_id in state.weights_ids:
            self._catching_up = None
            self.failure = None
        elif ledger.current.source and ledger.has_use_for(state.started_with) and not has_just_failed:
            self._catching_up = self._catching_up or _Load(ledger.current.source)

    def _make_room(self, load: _Load) -> bool:
        num_kept = 1 if load.fits_beside else 0
        waited_s = self._state.now - load.checked_at
        self._drop_down_to(num_kept, force=waited_s > self._state.drain_timeout_s)
        return len(self._state.weights_ids) <= num_kept and not self._leaving

    def _drop_down_to(self, num_kept: int, force: bool = False) -> None:
        state = self._state
        if len(state.weights_ids) <= num_kept and not self._leaving:
            return
        in_use = self._groups.weights_ids_in_use
        kept = self._current_and_prepared_ids()
        if not force:
            kept |= in_use
            for needs in self._routers.values():
                kept.update(needs.weights_ids)
        for weights_id in list(state.weights_ids):
            if weights_id not in kept and len(state.weights_ids) > num_kept:
                state.weights_ids.remove(weights_id)
                self._leaving.append(weights_id)
        for weights_id in list(self._leaving):
            if weights_id not in in_use and self._groups.know_the_weights():
                self._leaving.remove(weights_id)
                state.commands.append(commands.DropWeights(weights_id))

    def _current_and_prepared_ids(self) -> set[bytes]:
        """Without a ledger, any of the worker's weights may be the current ones."""
        ids = {self.ledger.current.weights_id} if self.ledger else set(self._state.weights_ids)
        prepared = self._preparing.prepared if self._preparing else None
        if prepared and prepared.generation and not self.is_loading:
            ids.add(prepared.generation.weights_id)
        return ids
