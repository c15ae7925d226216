"""How many tokens to draft: a fixed number, or whichever depth is yielding the most tokens per second."""

from collections import defaultdict, deque
from statistics import median

from kvbaton.engine.sequence import Result, Work

AUTO_DEPTH_LIMIT = 4
_PROBE_EVERY, _PROBE_SHARE = 32, 0.005  # a neighbouring depth is tried no more often, and for no more of the time
_LEAST_SAMPLES, _SAMPLES = 5, 11
_MEMORY = 0.99  # per step
_PRIOR = 4  # drafts, half of them accepted. As counts fade it takes over, so a depth that was given up is tried again


class Depth:
    """Costs are compared between one step and the next, because a machine's speed drifts more than they differ."""

    def __init__(self, fixed: int | None) -> None:
        self._fixed = fixed
        # For each place in a run, decayed counts of the drafts that were reached, and of those that were accepted.
        self._reached, self._accepted = [0.0] * AUTO_DEPTH_LIMIT, [0.0] * AUTO_DEPTH_LIMIT
        # By the batch's power of two and a depth: how many times longer a step takes with one draft more.
        self._ratios: defaultdict[tuple[int, int], deque[float]] = defaultdict(lambda: deque(maxlen=_SAMPLES))
        self._last = (0, 0, 0.0)  # the step before: its batch, or 0 if it is no yardstick; depth; seconds
        self._chosen = self._probes = self._waited = 0

    def choose(self, batch: int) -> int:
        if self._fixed is not None:
            return self._fixed
        best, tokens, chance, loss = 0, 1.0, 1.0, 0.0
        comparable = self._last[0] == batch  # or trying another depth would teach nothing
        while best < AUTO_DEPTH_LIMIT:
            ratios = self._ratios[batch.bit_length(), best]
            if len(ratios) < _LEAST_SAMPLES:
                self._chosen = best + (comparable and self._chosen == best)
                return self._chosen
            chance *= (self._accepted[best] + _PRIOR / 2) / (self._reached[best] + _PRIOR)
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
        if self._fixed is not None:
            return
        self._waited += 1
        self._reached, self._accepted = ([n * _MEMORY for n in counts] for counts in (self._reached, self._accepted))
        for work, result in zip(works, results, strict=True):
            for place in range(min(result.accepted + 1, work.depth)):
                self._reached[place] += 1
                self._accepted[place] += place < result.accepted
        typical = all(work.samples and work.depth == self._chosen for work in works)
        before, self._last = self._last, (len(works) * typical, self._chosen, max(seconds, 1e-6))
        shallow, deep = sorted([before, self._last])
        if shallow[0] == deep[0] > 0 and deep[1] == shallow[1] + 1:
            self._ratios[deep[0].bit_length(), shallow[1]].append(deep[2] / shallow[2])
