"""Tracks the workers that a router knows of, and which of them are alive. It does no I/O."""

from collections.abc import Callable

from kvbaton.server.protocol.generations import WeightGeneration
from kvbaton.server.protocol.messages import Role, WorkerInfo
from kvbaton.server.router.placement import RemoteWorker

# A lost worker stays listed for at least this long, so that whoever watches `/workers` can tell
# silence from death.
_SHOWN_AS_LOST_S = 4.0


class Fleet:
    """The bootstrap service introduces a worker.

    From then on, only its silence or its death removes it.
    """

    def __init__(self, clock: Callable[[], float], peer_timeout_s: float) -> None:
        self._clock = clock
        self._peer_timeout_s = peer_timeout_s
        self.workers: dict[str, RemoteWorker] = {}
        self.has_had_prefill = False
        # The bootstrap service may list these dead workers for a while yet.
        self._died_at: dict[str, float] = {}

    def fitting(self, role: Role, generation: WeightGeneration, num_tokens: int) -> list[RemoteWorker]:
        """Returns the ready workers of a role that have those weights, and room for the tokens."""
        return [
            worker
            for worker in self.workers.values()
            if worker.info.role == role
            and worker.state == "ready"
            and worker.capacity >= num_tokens
            and worker.runs(generation)
        ]

    def update_members(self, members: list[WorkerInfo]) -> list[RemoteWorker]:
        """Returns the new workers.

        Being left off the list is not death, since the service may just have restarted.
        """
        now = self._clock()
        # A worker that is still listed long after it refused a connection is behind a firewall, and
        # is tried again.
        for id, died_at in list(self._died_at.items()):
            if now - died_at >= 2 * self._peer_timeout_s:
                del self._died_at[id]
        listed_ids = {info.id for info in members}
        for id, worker in self.workers.items():
            worker.listed = id in listed_ids
        new_workers = [
            RemoteWorker(info, last_heard=now, capacity=info.context_length)
            for info in members
            if info.id not in self.workers and info.whole_id not in self._died_at
        ]
        for worker in new_workers:
            self.workers[worker.info.id] = worker
            self.has_had_prefill |= worker.info.role == "prefill"
        return new_workers

    def take_silent(self) -> list[RemoteWorker]:
        """Returns the workers that have just timed out, and forgets those lost long ago."""
        now = self._clock()
        newly_silent = []
        for worker in list(self.workers.values()):
            silence_s = now - worker.last_heard
            if silence_s > self._peer_timeout_s and worker.state != "lost":
                newly_silent.append(worker)
            if silence_s > self._peer_timeout_s + _SHOWN_AS_LOST_S and not worker.listed:
                del self.workers[worker.info.id]
        return newly_silent

    def remove_dead(self, worker: RemoteWorker) -> list[RemoteWorker]:
        """Removes and returns a worker and its other data-parallel groups, which die with it."""
        # The worker may be alive at a wrong address, which `/workers` should show.
        if not worker.has_reported:
            worker.state = "lost"
            return []
        whole_id = worker.info.whole_id
        self._died_at[whole_id] = self._clock()
        ids = [id for id, other in self.workers.items() if other.info.whole_id == whole_id]
        return [self.workers.pop(id) for id in ids]
