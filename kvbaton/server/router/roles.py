"""Decides when a worker may change its role, and with `--auto-roles`, when one should."""

from collections import deque
from statistics import fmean
from typing import NamedTuple

from kvbaton.server.protocol.messages import Role, Switch
from kvbaton.server.router.dispatcher import Dispatcher
from kvbaton.server.router.placement import RemoteWorker
from kvbaton.server.router.update import Refusal

_WINDOW_TICKS = 10  # five seconds of evidence for each switch
_REVERSAL_WAIT_S = 30.0  # before a switch the other way
_LONG_QUEUE = 1.5  # prompts for each prefill worker, counting the one that it computes
_FULL = 0.85  # of a decode worker's batch or pool
_SPARE = 0.7  # a role gives up a worker only if the rest would be less busy than this


def propose_switch(dispatcher: Dispatcher, worker: RemoteWorker) -> Switch | Refusal:
    ready = dispatcher.ready_workers()
    if worker not in ready:
        return Refusal(409, f"{worker.info.id} takes no new requests, so its role cannot change")
    if worker.info.first_group_id:
        return Refusal(
            409,
            f"{worker.info.id} is a data-parallel group, and steps with others that keep their role",
        )
    if dispatcher.ready_workers("decode") == [worker]:
        return Refusal(409, f"{worker.info.id} is the only decode worker")
    return Switch(worker.info.id, seen={each.info.id: each.info.num_switches for each in ready})


class _Sample(NamedTuple):
    """Each field is a sum over the workers of one role."""

    prompts: float
    busy_prefills: float
    decode_occupancy: float


def _reluctance_to_switch(worker: RemoteWorker) -> tuple[bool, bool, int]:
    """A worker was sized for the role that it started in, so one in the other role goes first."""
    cannot_switch = bool(worker.info.first_group_id)
    is_in_first_role = not worker.info.is_switched
    return cannot_switch, is_in_first_role, worker.load


class RolePolicy:
    """Moves a worker to the role that is short of them, from one that can spare it.

    The policy does not flap, because the role that gives a worker up stays well below the load at
    which it would ask for one. Every router may run the policy, since all read the same reports,
    and the bootstrap service takes one switch at a time.
    """

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._samples: deque[_Sample] = deque(maxlen=_WINDOW_TICKS)
        self._roles: dict[str, Role] = {}  # by worker, while the samples were taken
        self._last_gained: dict[Role, float] = {}  # when a switch last gave each role a worker

    def tick(self, now: float) -> Switch | None:
        """Call this once in each poll interval."""
        self._notice_switches(now)
        prefills = self._dispatcher.ready_workers("prefill")
        decodes = self._dispatcher.ready_workers("decode")
        if not (prefills and decodes):
            return None
        grants = [worker.report.num_grants for worker in prefills]
        occupancy = sum(worker.report.occupancy for worker in decodes)
        self._samples.append(_Sample(sum(grants), sum(map(bool, grants)), occupancy))
        if len(self._samples) < _WINDOW_TICKS:
            return None
        mean = _Sample(*map(fmean, zip(*self._samples, strict=True)))
        prefill_is_short = mean.prompts > _LONG_QUEUE * len(prefills)
        decode_is_short = mean.decode_occupancy > _FULL * len(decodes)
        prefill_can_spare = mean.busy_prefills < _SPARE * (len(prefills) - 1)
        decode_can_spare = mean.decode_occupancy < _SPARE * (len(decodes) - 1)
        if prefill_is_short and decode_can_spare:
            return self._take_one_of(decodes, now)
        if decode_is_short and prefill_can_spare:
            return self._take_one_of(prefills, now)
        return None

    def _notice_switches(self, now: float) -> None:
        """Notes every switch, whoever made it.

        Samples from before a change of the workers say nothing about now.
        """
        roles = {worker.info.id: worker.info.role for worker in self._dispatcher.ready_workers()}
        if roles != self._roles:
            for id, role in roles.items():
                if id in self._roles and self._roles[id] != role:
                    self._last_gained[role] = now
            self._roles = roles
            self._samples.clear()

    def _take_one_of(self, workers: list[RemoteWorker], now: float) -> Switch | None:
        last_gained = self._last_gained.get(workers[0].info.role)
        if last_gained is not None and now < last_gained + _REVERSAL_WAIT_S:
            return None
        worker = min(workers, key=_reluctance_to_switch)
        switch = propose_switch(self._dispatcher, worker)
        return switch if isinstance(switch, Switch) else None
