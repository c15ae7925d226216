"""What a worker's data-parallel groups settle together: steps, weights, trials and their exit. No I/O."""

from collections.abc import Callable

from kvbaton.server.protocol.messages import FloorStatus, GroupStatus, LoadFailure, Prepared, WeightsStatus
from kvbaton.server.worker.state import WorkerState


class OtherGroups:
    """Each group has a core of its own, and needs the others' experts. Usually there are no others.

    Group 0 and each other group tell one another their status in every poll interval, and at once if it cannot wait.

    Groups step together for as long as any has rows, which all learn in the step itself. Then they pause. The first
    to have work again says so, and each group that is woken by that passes it on.
    """

    def __init__(self, state: WorkerState, weights_ids_in_use: Callable[[], set[bytes]]) -> None:
        self._state = state
        self._own_weights_ids_in_use = weights_ids_in_use
        self._heard: dict[str, GroupStatus] = {peer.id: GroupStatus() for peer in state.other_groups}
        self._serial = 0
        self._num_steps = 0  # begun
        self._is_paused = True
        self.weights = WeightsStatus(weights_ids=list(state.weights_ids))  # as group 0 has last stated them
        self._floor_status = FloorStatus(state.group)

    @property
    def await_a_step(self) -> bool:
        return not self._is_paused or any(status.num_steps > self._num_steps for status in self._heard.values())

    @property
    def any_is_draining(self) -> bool:
        return any(status.is_draining for status in self._heard.values())

    @property
    def all_have_drained(self) -> bool:
        return all(status.has_drained for status in self._heard.values())

    @property
    def weights_ids_in_use(self) -> set[bytes]:
        """By any group."""
        return self._own_weights_ids_in_use().union(*(status.weights_ids_in_use for status in self._heard.values()))

    @property
    def floor_statuses(self) -> list[FloorStatus]:
        """Group 0 has one for each other group, and each of those has group 0's."""
        return [status.floor for status in self._heard.values()]

    def state_floor(self, status: FloorStatus) -> None:
        if status != self._floor_status:
            self._floor_status = status
            self.send_status()

    def know_the_weights(self) -> bool:
        """For group 0. Once they do, none will take a new sequence on weights that it has given up."""
        is_stated = self.weights.weights_ids == self._state.weights_ids
        return all(is_stated and status.weights.serial == self.weights.serial for status in self._heard.values())

    def on_step_begun(self) -> None:
        self._num_steps += 1
        if self._is_paused:
            self.send_status()

    def on_step_done(self, groups_are_busy: bool) -> None:
        self._is_paused = not groups_are_busy

    def on_status(self, sender: str, status: GroupStatus) -> None:
        if sender not in self._heard or status.serial <= self._heard[sender].serial:
            return
        self._heard[sender] = status
        if self._state.group > 0:
            self.weights = status.weights
            self._state.weights_ids = list(status.weights.weights_ids)

    def state_weights(
        self, weights_ids: list[bytes], is_loading: bool, failure: LoadFailure | None, prepared: Prepared | None
    ) -> None:
        """For group 0, whose keeper speaks for all."""
        serial = self.weights.serial + (weights_ids != self.weights.weights_ids)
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
