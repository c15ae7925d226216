"""Settles what a worker's data-parallel groups do together: steps, weights, trials and the exit."""

from collections.abc import Callable

from kvbaton.server.protocol.messages import (
    FloorStatus,
    GroupStatus,
    LoadFailure,
    Prepared,
    WeightsStatus,
)
from kvbaton.server.worker.state import WorkerState


class OtherGroups:
    """Tracks the worker's other data-parallel groups, of which there are usually none.

    Each group has a `WorkerCore` of its own, and needs the other groups' experts. Group 0 exchanges
    a status with each other group in every poll interval, and at once if the news cannot wait.

    Groups step together for as long as any has rows, which all learn in the step itself. Then they
    pause. The first group to have work again says so, and each group that it wakes passes that on.
    """

    def __init__(self, state: WorkerState, weights_ids_in_use: Callable[[], set[bytes]]) -> None:
        self._state = state
        self._own_weights_ids_in_use = weights_ids_in_use
        self._statuses = {peer.id: GroupStatus() for peer in state.other_groups}
        self._serial = 0
        self._num_steps = 0  # that this group has begun
        self._is_paused = True
        self.weights = WeightsStatus(weights_ids=list(state.weights_ids))  # as group 0 last said
        self._floor_status = FloorStatus(state.group)

    @property
    def need_a_step(self) -> bool:
        """Says whether the other groups need this one to take a step, even an empty one."""
        if not self._is_paused:
            return True
        return any(status.num_steps > self._num_steps for status in self._statuses.values())

    @property
    def any_is_draining(self) -> bool:
        return any(status.is_draining for status in self._statuses.values())

    @property
    def all_have_drained(self) -> bool:
        return all(status.has_drained for status in self._statuses.values())

    @property
    def weights_ids_in_use(self) -> set[bytes]:
        """Gives the weights that any group is using."""
        in_other_groups = (status.weights_ids_in_use for status in self._statuses.values())
        return self._own_weights_ids_in_use().union(*in_other_groups)

    @property
    def floor_statuses(self) -> list[FloorStatus]:
        """Gives group 0 every other group's status in the trials, and any other group only group 0's."""
        return [status.floor for status in self._statuses.values()]

    def state_floor(self, status: FloorStatus) -> None:
        if status != self._floor_status:
            self._floor_status = status
            self.send_status()

    def know_the_weights(self) -> bool:
        """Tells group 0 whether all the other groups know which weights it serves.

        Once they do, none will take a new sequence on weights that group 0 has given up.
        """
        is_stated = self.weights.weights_ids == self._state.weights_ids
        serials = (status.weights.serial for status in self._statuses.values())
        return all(is_stated and serial == self.weights.serial for serial in serials)

    def on_step_begun(self) -> None:
        self._num_steps += 1
        if self._is_paused:
            self.send_status()

    def on_step_done(self, groups_are_busy: bool) -> None:
        self._is_paused = not groups_are_busy

    def on_status(self, sender: str, status: GroupStatus) -> None:
        if sender not in self._statuses or status.serial <= self._statuses[sender].serial:
            return
        self._statuses[sender] = status
        if self._state.group > 0:
            self.weights = status.weights
            self._state.weights_ids = list(status.weights.weights_ids)

    def state_weights(
        self,
        weights_ids: list[bytes],
        is_loading: bool,
        failure: LoadFailure | None,
        prepared: Prepared | None,
    ) -> None:
        """Takes the status of group 0's weight manager, which speaks for all the groups."""
        serial = self.weights.serial
        if weights_ids != self.weights.weights_ids:
            serial += 1
        self.weights = WeightsStatus(serial, weights_ids, is_loading, failure, prepared)

    def send_status(self) -> None:
        self._serial += 1
        for peer in self._state.other_groups:
            status = GroupStatus(
                serial=self._serial,
                num_steps=self._num_steps,
                weights=self.weights,
                weights_ids_in_use=sorted(self._own_weights_ids_in_use()),
                is_draining=self._state.draining,
                has_drained=self._state.has_drained,
                floor=self._floor_status,
            )
            self._state.send(peer, status)
