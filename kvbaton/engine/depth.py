"""How many tokens to draft: a fixed number, or whichever depth is yielding the most tokens per second."""

from collections import defaultdict, deque

from kvbaton.engine.sequence import Result, Work

AUTO_DEPTH_LIMIT = 4
_PROBE_EVERY = 64  # steps between looks at a neighbouring depth
_MEMORY = 0.99


class Depth:
    def __init__(self, fixed: int | None) -> None:
        self._fixed = fixed
        self._accepted, self._tried = 2.0, 4.0  # decayed counts of drafts that were reached
        self._seconds: defaultdict[tuple[int, int], deque[float]] = defaultdict(lambda: deque(maxlen=3))
        self._best: dict[int, int] = {}
        self._chosen = self._steps = 0

    def _rate(self, batch: int, depth: int) -> float:
        """The fastest recent step stands for the cost, because noise only ever adds time."""
        acceptance = self._accepted / self._tried
        return sum(acceptance**n for n in range(depth + 1)) / min(self._seconds[batch, depth])

    def choose(self, batch: int) -> int:
        if self._fixed is not None:
            return self._fixed
        nearest = min(self._best, key=lambda size: abs(size - batch), default=None)
        best = 1 if nearest is None else self._best[nearest]
        near = [depth for depth in (best, best - 1, best + 1) if 0 <= depth <= AUTO_DEPTH_LIMIT]
        if untimed := [depth for depth in near if len(self._seconds[batch, depth]) < 2]:
            self._chosen = untimed[0]
        elif self._steps % _PROBE_EVERY == 0:
            self._chosen = near[1 + self._steps // _PROBE_EVERY % (len(near) - 1)]
        else:
            self._chosen = self._best[batch] = max(near, key=lambda depth: self._rate(batch, depth))
        return self._chosen

    def observe(self, works: list[Work], results: list[Result], seconds: float) -> None:
        if self._fixed is not None:
            return
        self._steps += 1
        for result in results:
            if result.drafts:
                self._accepted = self._accepted * _MEMORY + result.accepted
                self._tried = self._tried * _MEMORY + min(result.accepted + 1, len(result.drafts))
        if all(work.samples for work in works) and any(work.depth == self._chosen for work in works):
            self._seconds[len(works), self._chosen].append(max(seconds, 1e-6))
