"""Simulates CUDA's streams, events and graphs. Work is a list of closures, which run as late as CUDA would allow."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable

from gpu_checks.simulated.memory import Allocation

Work = Callable[[], object]


class DeviceFault(RuntimeError):
    """A real card would raise an error here, or would silently compute something else."""


class Stream:
    """Runs its work in order, on a thread of its own, and only as far as someone needs it.

    So a host that reads a result without having waited for it always finds the memory unwritten.
    """

    THREAD_NAME = "simulated stream"

    def __init__(self) -> None:
        self.num_queued = 0
        self._changed = threading.Condition()
        self._work: deque[Work] = deque()
        self._num_needed = 0
        self._num_done = 0
        self._is_running = False
        self._error: Exception | None = None  # as on a card, an error ends the stream for good

    def put(self, work: Work, is_awaited: bool = False) -> None:
        """Work that another rank awaits must run though this host never waits."""
        with self._changed:
            self._work.append(work)
            self.num_queued += 1
            if is_awaited:
                self._need(self.num_queued)

    def finish(self, count: int) -> None:
        """Returns when the first `count` pieces of work are done."""
        with self._changed:
            self._need(count)
            self._changed.wait_for(lambda: self._num_done >= count or self._error)
        if self._error:
            raise DeviceFault(f"work on the device has failed: {self._error!r}") from self._error

    def _need(self, count: int) -> None:
        self._num_needed = max(self._num_needed, count)
        if self._num_needed > self._num_done and not self._is_running and not self._error:
            self._is_running = True
            threading.Thread(target=self._run, name=self.THREAD_NAME, daemon=True).start()

    def _run(self) -> None:
        is_running = True
        while is_running:
            try:
                self._work.popleft()()
            except Exception as error:
                self._error = error
            with self._changed:
                self._num_done += not self._error
                is_running = self._num_done < self._num_needed and not self._error
                self._is_running = is_running
                self._changed.notify_all()


class Graph:
    """Holds captured work, which runs on the same memory in every replay.

    A real graph keeps no tensor alive. So a replay is a fault if memory that the graph uses has been freed since.
    """

    def __init__(self) -> None:
        self.work: list[tuple[Work, bool]] = []  # each with its `is_awaited`
        self._own: weakref.WeakSet[Allocation] = weakref.WeakSet()
        self._borrowed: dict[weakref.ref[Allocation], str] = {}

    def on_allocated(self, allocation: Allocation) -> None:
        self._own.add(allocation)

    def on_used(self, allocations: Iterable[Allocation]) -> None:
        for allocation in allocations:
            if allocation not in self._own:
                self._borrowed[weakref.ref(allocation)] = allocation.description

    def check_memory(self) -> None:
        for reference, description in self._borrowed.items():
            if reference() is None:
                raise DeviceFault(f"a graph is replayed, though it uses a freed tensor of {description}")


class GraphPool:
    """Stands for the handle of the memory that graphs share."""

    def __init__(self) -> None:
        self._graphs: weakref.WeakSet[Graph] = weakref.WeakSet()
        self._was_used = False

    def add(self, graph: Graph) -> None:
        # torch forgives this only if its cache was emptied after the last graph had gone, which is a matter of luck.
        if self._was_used and not self._graphs:
            raise DeviceFault("a capture names a memory pool whose graphs are all gone")
        self._was_used = True
        self._graphs.add(graph)
