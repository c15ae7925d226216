"""Lets another thread use a GPU's collectives between two steps, at the same point on all the ranks of a stage."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from kvbaton.engine.distributed.mesh import Axis


class StepGate:
    """Counts this rank's steps, and holds them back during a pause.

    A stage's ranks all run the same steps, but one may have begun a step that another has not yet been sent. The first
    then waits for the second inside that step. So the ranks pause after the last step that any of them has begun.
    """

    def __init__(self, stage_ranks: Axis) -> None:
        self._stage_ranks = stage_ranks
        self._changed = threading.Condition()
        self._num_begun = 0  # with any step that waits at the gate, so that pauses and steps take turns
        self._num_done = 0
        self._num_allowed: float = math.inf

    @contextmanager
    def step(self) -> Iterator[None]:
        with self._changed:
            self._num_begun += 1
            while self._num_begun > self._num_allowed:
                self._changed.wait()
        try:
            yield
        finally:
            with self._changed:
                self._num_done += 1
                self._changed.notify_all()

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Must be entered on all the stage's ranks, the same number of times."""
        with self._changed:
            num_begun = self._num_begun
            self._allow(num_begun)
        try:
            last_step = max(count for (count,) in self._stage_ranks.all_gather_ints([num_begun]))
            with self._changed:
                self._allow(last_step)
                self._changed.wait_for(lambda: self._num_done == last_step)
            yield
        finally:
            self._allow(math.inf)

    def _allow(self, num_steps: float) -> None:
        with self._changed:
            self._num_allowed = num_steps
            self._changed.notify_all()
