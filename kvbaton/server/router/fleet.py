"""The workers that a router knows of, and which of them are alive. No I/O."""

from collections.abc import Callable

from kvbaton.server.protocol.generations import WeightGeneration
from kvbaton.server.protocol.messages import Role, WorkerInfo
from kvbaton.server.router.placement import RemoteWorker

_SHOWN_AS_LOST_S = 4.0  # at least, so that whoever watches `/workers` can tell silence from death


class Fleet:
    """The bootstrap service introduces a worker. From then on, only its silence or its death removes it."""

    def __init__(self, clock: Callable[[], float], peer_timeout_s: float) -> None:
        self._clock = clock
        self._peer_timeout_s = peer_timeout_s
        self.workers: dict[str, RemoteWorker] = {}
        self.has_had_prefill = False
        self._died_at: dict[str, float] = {}  # of the workers that the bootstrap service may list for a while yet

    def fitting(self, role: Role, generation: WeightGeneration, num_tokens: int) -> list[RemoteWorker]:
        """Returns the ready workers of that role that have those weights, and room for so many tokens."""
        ready = (worker for worker in self.workers.values() if worker.info.role == role and worker.state == "ready")
        return [worker for worker in ready if worker.capacity >= num_tokens and worker.runs(generation)]

    def take_list(self, members: list[WorkerInfo]) -> list[RemoteWorker]:
        """Returns the new workers. Being left off the list is not death, since the service may just have restarted."""
        now = self._clock()
        # A worker that is still listed long after it refused a connection is behind a firewall, and is tried again.
        self._died_at = {id: time for id, time in self._died_at.items() if now - time < 2 * self._peer_timeout_s}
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
        """Returns the workers that have just been silent for too long, and forgets those that were lost long ago."""
        now = self._clock()
        silent = [worker for worker in self.workers.values() if now - worker.last_heard > self._peer_timeout_s]
        for worker in silent:
            if not worker.listed and now - worker.last_heard > self._peer_timeout_s + _SHOWN_AS_LOST_S:
                del self.workers[worker.info.id]
        return [worker for worker in silent if worker.state != "lost"]

    def remove_dead(self, worker: RemoteWorker) -> list[RemoteWorker]:
        """Removes and returns a worker and its other data-parallel groups, which last only a moment longer."""
        if not worker.has_reported:  # it may be alive at a wrong address, which `/workers` should show
            worker.state = "lost"
            return []
        self._died_at[worker.info.whole_id] = self._clock()
        ids = [id for id, other in self.workers.items() if other.info.whole_id == worker.info.whole_id]
        return [self.workers.pop(id) for id in ids]
