"""The state of one simulated card: what each thread's work goes to, and a record of the host's waits."""

import sys
import threading
import warnings
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from torch import Tensor

from gpu_checks.simulated.memory import Allocation, CardMemory, PinnedMemory, poison
from gpu_checks.simulated.streams import DeviceFault, Graph, GraphPool, Stream, Work

_LIBRARIES = ("torch", "contextlib", "gpu_checks.simulated")


def caller() -> str:
    """Names the innermost line that is neither torch's nor the simulation's."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


class _ThreadState(threading.local):
    stream: Stream | None = None  # None for the default stream, which all threads share
    graph: Graph | None = None  # which this thread is capturing


class Card:
    def __init__(self, capacity: int) -> None:
        self.memory = CardMemory(capacity)
        self.pinned = PinnedMemory()
        self.waits: list[str] = []  # why and where, for each time that the host has waited
        self.num_captures = 0
        self.num_replays = 0
        self.eager_kernels: list[str] = []  # that were launched outside any graph
        self.runs_kernels = True  # a test may turn this off while no result matters, since kernels are slow
        self.warns_of_waits = False
        self._default_stream = Stream()
        self._streams = weakref.WeakSet([self._default_stream])
        self._thread = _ThreadState()

    @property
    def stream(self) -> Stream:
        return self._thread.stream or self._default_stream

    @property
    def is_capturing(self) -> bool:
        return self._thread.graph is not None

    def clear_record(self) -> None:
        self.waits = []
        self.eager_kernels = []
        self.num_captures = 0
        self.num_replays = 0

    def new_stream(self) -> Stream:
        """As torch's streams are, it is ordered neither before nor after the default stream."""
        stream = Stream()
        self._streams.add(stream)
        return stream

    def allocate(self, host: Tensor) -> Allocation:
        allocation = self.memory.allocate(host)
        if graph := self._thread.graph:
            graph.on_allocated(allocation)
            self.launch(partial(poison, host))  # other graphs use the same memory between two replays
        return allocation

    def launch(self, work: Work, uses: Iterable[Allocation] = (), is_awaited: bool = False) -> None:
        if graph := self._thread.graph:
            graph.on_used(uses)
            graph.work.append((work, is_awaited))
        else:
            self.stream.put(work, is_awaited)

    def wait(self, why: str) -> None:
        """Waits for this thread's stream, as torch does unasked when the host needs a value."""
        if self.warns_of_waits:
            warnings.warn(f"called a synchronizing CUDA operation ({why} at {caller()})", stacklevel=1)
        self.wait_for(self.stream, self.stream.num_queued, why)

    def wait_for(self, stream: Stream, count: int, why: str) -> None:
        if self.is_capturing:
            raise DeviceFault(f"the host waits during a capture: {why} at {caller()}")
        self.waits.append(f"{why} at {caller()}")
        stream.finish(count)

    def synchronize(self) -> None:
        for stream in list(self._streams):
            self.wait_for(stream, stream.num_queued, "synchronize")

    @contextmanager
    def using_stream(self, stream: Stream) -> Iterator[None]:
        earlier = self._thread.stream
        self._thread.stream = stream
        try:
            yield
        finally:
            self._thread.stream = earlier

    @contextmanager
    def capturing(self, graph: Graph, pool: GraphPool | None) -> Iterator[None]:
        """Does what `torch.cuda.graph` does. Nothing runs, and other threads go on as before."""
        self.synchronize()
        self.memory.empty_cache()
        if pool:
            pool.add(graph)
        self.num_captures += 1
        self._thread.graph = graph
        try:
            yield
        finally:
            self._thread.graph = None

    def replay(self, graph: Graph) -> None:
        graph.check_memory()
        self.num_replays += 1
        for work, is_awaited in graph.work:
            self.launch(work, is_awaited=is_awaited)
