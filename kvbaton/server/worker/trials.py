"""Runs the suspects in a worker's death so that another death can have only one cause.

It does no I/O.
"""

from dataclasses import dataclass

from kvbaton.engine.scheduler.sequence import Sequence, SequenceStatus, Standing
from kvbaton.server.protocol.messages import (
    TRIAL_STEPS,
    Floor,
    FloorStatus,
    Peer,
    Suspect,
    Trial,
    TrialSeen,
)
from kvbaton.server.protocol.timeouts import ORPHAN_PEER_TIMEOUTS
from kvbaton.server.worker.groups import OtherGroups
from kvbaton.server.worker.state import WorkerState


@dataclass
class _Notice:
    """Tells a suspect's router that its trial begins, or that it is over."""

    seq: Sequence
    router_id: str
    message: Trial
    first_sent: float
    is_seen: bool = False

    @property
    def begins_the_trial(self) -> bool:
        return self.message.id is not None


class Trials:
    """Decides when each suspect is tried, since only a worker sees every router's suspects.

    A sequence is a *newcomer* until it has sampled in a few steps here. Any newcomer may be a
    culprit that left another worker just before that one died. So a suspect runs only on trial, and
    then beside no other newcomer:

        worker                                          router
           | one more step for the newcomers, then none    |
           | -- Trial(id) -------------------------------> |   from now on, a death convicts it
           | <-- TrialSeen ------------------------------- |
           | the suspect runs, beside established streams  |
           | -- Trial(None) -----------------------------> |   until now
           | <-- TrialSeen ------------------------------- |
           | the newcomers go on                           |

    The worker waits for each answer, so a lost message cannot put another request's crash inside a
    trial.

    Data-parallel groups die together, so they have one *floor*, which group 0 gives to one group at
    a time. That group's trial begins when every group is *quiet*, which means that it has stopped
    its newcomers.
    """

    def __init__(self, state: WorkerState, groups: OtherGroups) -> None:
        self._state = state
        self._scheduler = state.scheduler
        self._groups = groups
        self._newcomers: dict[Sequence, int] = {}  # the number of steps that each has yet to pass
        self._suspects: dict[Sequence, Suspect] = {}
        self._notice: _Notice | None = None  # the latest, while a trial goes on
        self._num_notices = 0
        self._floor = Floor()
        self._bars_newcomers = False
        self._quiet_for = 0  # the serial of the latest floor for which the newcomers have stopped
        self._done_with = 0  # the serial of the latest floor that this group has given back

    def add(self, seq: Sequence, suspect: Suspect | None) -> None:
        self._newcomers[seq] = TRIAL_STEPS
        if suspect:
            self._suspects[seq] = suspect
            # Other suspects are waiting for this one.
            self._scheduler.set_standing(seq, Standing.SUSPECT)

    def drop(self, seq: Sequence) -> None:
        self._newcomers.pop(seq, None)
        self._clear(seq)

    def on_sampled(self, seq: Sequence) -> None:
        if seq in self._newcomers:
            self._newcomers[seq] -= 1
            if not self._newcomers[seq]:
                self.drop(seq)

    def on_seen(self, message: TrialSeen) -> None:
        if self._notice and self._notice.message.serial == message.serial:
            self._notice.is_seen = True

    def barred(self) -> set[Sequence]:
        """Returns the sequences that the next step must leave out."""
        barred = set(self._newcomers if self._bars_newcomers else self._suspects)
        if self._notice and self._notice.begins_the_trial and self._notice.is_seen:
            barred.discard(self._notice.seq)
        return barred

    def on_step_planned(self) -> None:
        """Call this whenever a step could begin, even if the plan is empty."""
        if self._floor.group is None:
            return
        self._bars_newcomers = True
        if not any(map(self._may_be_a_culprit, self._scheduler.in_flight)):
            self._quiet_for = self._floor.serial
            self.advance()

    def tick(self) -> None:
        notice = self._notice
        state = self._state
        if notice is None or notice.is_seen:
            return
        waited = state.now - notice.first_sent
        if notice.begins_the_trial and waited > state.peer_timeout_s:
            # No router is there to judge the suspect, so it runs as any newcomer does.
            self._clear(notice.seq)
        elif waited > ORPHAN_PEER_TIMEOUTS * state.peer_timeout_s:
            notice.is_seen = True  # that router has gone, and convicts nobody
        else:
            state.send(Peer(notice.router_id), notice.message)

    def advance(self) -> None:
        """Call this after every event."""
        state = self._state
        if not (self._suspects or self._floor.group is not None or state.other_groups):
            return
        if self._notice:
            self._continue_trial(self._notice)
        next_suspect = next(filter(self._can_be_tried, self._suspects), None)
        if self._has_the_floor and not (self._notice or next_suspect):
            self._done_with = self._floor.serial
        if state.group == 0:
            floor = self._decide_floor(wants_floor=bool(next_suspect))
        else:
            floor = self._groups.floor_statuses[0].floor
        if floor.serial != self._floor.serial:
            self._bars_newcomers = False
        self._floor = floor
        if self._has_the_floor and floor.is_quiet and next_suspect and not self._notice:
            # The suspect may need other sequences' pages.
            self._scheduler.set_standing(next_suspect, Standing.ON_TRIAL)
            suspect = self._suspects[next_suspect]
            self._notify(next_suspect, suspect.router_id, suspect.id)
        self._groups.state_floor(self._status(bool(next_suspect)))

    @property
    def _has_the_floor(self) -> bool:
        return self._floor.group == self._state.group and self._done_with != self._floor.serial

    def _may_be_a_culprit(self, seq: Sequence) -> bool:
        """A sequence that was removed during its step may have been a newcomer."""
        return seq in self._newcomers or seq.status is SequenceStatus.REMOVED

    def _can_be_tried(self, seq: Sequence) -> bool:
        has_work = seq.params is not None or seq.num_missing > 0
        return seq in self._suspects and seq.status is SequenceStatus.RUNNING and has_work

    def _clear(self, seq: Sequence) -> None:
        if self._suspects.pop(seq, None):
            self._scheduler.set_standing(seq, Standing.NORMAL)

    def _continue_trial(self, notice: _Notice) -> None:
        if notice.begins_the_trial and not self._can_be_tried(notice.seq):
            if notice.seq in self._suspects:
                self._scheduler.set_standing(notice.seq, Standing.SUSPECT)
            self._notify(notice.seq, notice.router_id, None)
        elif notice.is_seen and not notice.begins_the_trial:
            self._notice = None
            self._done_with = self._floor.serial

    def _notify(self, seq: Sequence, router_id: str, id: str | None) -> None:
        self._num_notices += 1
        self._notice = _Notice(seq, router_id, Trial(self._num_notices, id), self._state.now)
        self._state.send(Peer(router_id), self._notice.message)

    def _status(self, wants_floor: bool) -> FloorStatus:
        return FloorStatus(
            self._state.group,
            self._floor,
            wants_floor,
            self._quiet_for,
            self._done_with,
        )

    def _decide_floor(self, wants_floor: bool) -> Floor:
        """Runs on group 0.

        When a group is done with the floor, the next one that wants it has its turn.
        """
        floor = self._floor
        statuses = [self._status(wants_floor), *self._groups.floor_statuses]
        is_given_back = any(status.done_with == floor.serial for status in statuses)
        if floor.group is not None and not is_given_back:
            is_quiet = all(status.quiet_for == floor.serial for status in statuses)
            return floor._replace(is_quiet=is_quiet)
        wanting = sorted(status.group for status in statuses if status.wants_floor)
        later = [group for group in wanting if group > (floor.group or 0)]
        group = next(iter(later + wanting), None)
        if group is None and floor.group is None:
            return floor
        return Floor(floor.serial + 1, group)
