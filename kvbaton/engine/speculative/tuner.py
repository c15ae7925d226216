"""How many tokens to draft: a fixed number, or whichever depth is yielding the most tokens per second."""

import math
from collections import defaultdict, deque
from statistics import median
from typing import NamedTuple

from kvbaton.engine.sequence import Result, Work

AUTO_DEPTH_LIMIT = 4
_PROBE_EVERY, _PROBE_SHARE = 32, 0.005  # a neighbouring depth is tried no more often, and for no more of the time
_LEAST_SAMPLES, _SAMPLES = 4, 11
_MEMORY = 0.99  # per step
_PRIOR = 4  # drafts, half of them accepted. As counts fade it takes over, so a depth that was given up is tried again


class _Step(NamedTuple):
    batch: int
    depth: int
    seconds: float


def _band(batch: int) -> int:
    """Batches within half a power of two cost about the same."""
    return round(2 * math.log2(batch))


class Depth:
    """Costs are compared between one step and the next, because a machine's speed drifts more than they differ.

    Every sequence waits for the others' drafts, so the depth is the one that suits the least lucky quarter.
    """

    def __init__(self, fixed: int | None) -> None:
        self._fixed = fixed
        # For each place in a run, decayed counts of the drafts that were reached, and of those that were accepted.
        self._reached, self._accepted = [0.0] * AUTO_DEPTH_LIMIT, [0.0] * AUTO_DEPTH_LIMIT
        # For each sequence of the last step, decayed counts of its accepted drafts, and of what was to be expected.
        self._luck: dict[str, tuple[float, float]] = {}
        # By band and depth: how many times longer a step takes with one draft more.
        self._ratios: defaultdict[tuple[int, int], deque[float]] = defaultdict(lambda: deque(maxlen=_SAMPLES))
        self._met: set[tuple[int, int]] = set()  # a batch's first step at a depth is slow: its passes are recorded
        self._last: _Step | None = None  # if it can serve as a yardstick
        self._chosen = self._probes = self._waited = 0

    def _chance(self, place: int) -> float:
        return (self._accepted[place] + _PRIOR / 2) / (self._reached[place] + _PRIOR)

    def choose(self, batch: int) -> int:
        if self._fixed is not None:
            return self._fixed
        lucks = sorted((got + _PRIOR) / (due + _PRIOR) for got, due in self._luck.values()) or [1.0]
        luck, best, tokens, chance, loss = lucks[len(lucks) // 4], 0, 1.0, 1.0, 0.0
        comparable = self._last is not None and self._last.batch == batch  # or another depth would teach nothing
        while best < AUTO_DEPTH_LIMIT:
            ratios = self._ratios[_band(max(batch, 1)), best]
            if len(ratios) < _LEAST_SAMPLES:
                self._chosen = best + (comparable and self._chosen == best)
                return self._chosen
            chance *= min(1.0, luck * self._chance(best))
            loss = median(ratios) / (1 + chance / tokens) - 1  # what one draft more wastes, in steps
            if loss >= 0:
                break
            best, tokens = best + 1, tokens + chance
        self._chosen = best
        if comparable and self._waited >= max(_PROBE_EVERY, loss / _PROBE_SHARE):
            self._probes, self._waited = self._probes + 1, 0
            self._chosen += 1 if best == 0 or (self._probes % 2 and best < AUTO_DEPTH_LIMIT) else -1
        return self._chosen

    def observe(self, works: list[Work], results: list[Result], seconds: float) -> None:
        if self._fixed is None and works:
            self._waited += 1
            self._count(works, results)
            self._time(works, _Step(len(works), self._chosen, max(seconds, 1e-6)))

    def _count(self, works: list[Work], results: list[Result]) -> None:
        self._reached, self._accepted = ([n * _MEMORY for n in counts] for counts in (self._reached, self._accepted))
        before, self._luck = self._luck, {}
        for work, result in zip(works, results, strict=True):
            got, due = before.get(work.id, (0.0, 0.0))
            for place in range(min(result.accepted + 1, work.depth)):
                due += self._chance(place)
                self._reached[place] += 1
                self._accepted[place] += place < result.accepted
            self._luck[work.id] = (got + result.accepted) * _MEMORY, due * _MEMORY

    def _time(self, works: list[Work], step: _Step) -> None:
        before, self._last = self._last, None
        if all(work.samples and work.depth == step.depth for work in works):
            self._last = step if step[:2] in self._met else None
            self._met.add(step[:2])
        if before and self._last and before.batch == step.batch and abs(before.depth - step.depth) == 1:
            shallow, deep = sorted([before, step])
            self._ratios[_band(step.batch), shallow.depth].append(deep.seconds / shallow.seconds)
