"""Chooses how many tokens to draft: a fixed number, or the depth that yields most tokens a second."""

import math
from collections import defaultdict, deque
from statistics import median
from typing import NamedTuple

from kvbaton.engine.scheduler.step import ScheduledSequence, StepResult

MAX_AUTO_DEPTH = 4
_MIN_STEPS_BETWEEN_PROBES = 32
_MAX_PROBE_SHARE = 0.005  # of the time, lost to trying a depth that is known to be worse
_MIN_TIMINGS = 4
_MAX_TIMINGS = 11
# A drafter that is right 40% of the time misses its first four drafts on one start in eight.
_MIN_DRAFTS_TO_GIVE_UP = 32
_DECAY = 0.99  # per step
# The prior is this many drafts, half of them accepted. As the counts decay the prior takes over, so a
# depth that was given up is tried again.
_PRIOR = 4


class _Timing(NamedTuple):
    batch_size: int
    depth: int
    seconds: float


def _size_bucket(batch_size: int) -> int:
    """Groups batch sizes within half a power of two, which cost about the same."""
    return round(2 * math.log2(max(batch_size, 1)))


class DraftDepthTuner:
    """Drafts one token deeper for as long as the expected gain in tokens beats the cost in time.

    The gain comes from acceptance rates. Every sequence waits for the others' drafts, so the rates
    are scaled to suit the quarter of the batch whose drafts are accepted least.

    The cost comes from pairs of consecutive steps that differ only in depth, because a machine's
    speed drifts by more than the depths differ. To get such pairs, a neighbouring depth is probed
    now and then.

    Probes are rare once drafting has been given up, so a new tuner first gives it a fair trial.
    """

    def __init__(self, fixed_depth: int | None, block_size: int | None = None) -> None:
        """With a `block_size`, the drafter makes up to so many drafts for little more than the cost of the first."""
        self._fixed_depth = fixed_depth
        self._max_depth = block_size or MAX_AUTO_DEPTH
        self._drafts_in_blocks = block_size is not None
        # For each place in a run of drafts: decayed counts of the drafts verified, and accepted.
        self._num_verified = [0.0] * self._max_depth
        self._num_accepted = [0.0] * self._max_depth
        # For each sequence of the last step, by its serial: decayed counts of its accepted drafts,
        # and of those that the rates predicted.
        self._accepted_and_expected: dict[int, tuple[float, float]] = {}
        # By size bucket and depth: how many times longer a step takes with one draft more.
        self._slowdowns: defaultdict[tuple[int, int], deque[float]]
        self._slowdowns = defaultdict(lambda: deque(maxlen=_MAX_TIMINGS))
        self._shapes_seen: set[tuple[int, int]] = set()
        self._last_timing: _Timing | None = None  # None if the last step cannot be compared with
        self._depth = 0
        self.is_probing = False  # the chosen depth is there to be timed, which a run from the context would spoil
        self.expected_tokens = 1.0  # that a sequence gets from a step at the best depth
        self._num_drafts_seen = 0  # never decayed
        self._num_probes = 0
        self._steps_since_probe = 0

    def choose(self, batch_size: int) -> int:
        if self._fixed_depth is None:
            self.is_probing = False
            self._depth = self._tune(batch_size)
            return self._depth
        return self._fixed_depth

    def observe(
        self,
        sequences: list[ScheduledSequence],
        results: list[StepResult],
        seconds: float,
    ) -> None:
        if self._fixed_depth is None and sequences:
            self._steps_since_probe += 1
            self._record_acceptance(sequences, results)
            self._record_timing(sequences, _Timing(len(sequences), self._depth, max(seconds, 1e-6)))

    def _tune(self, batch_size: int) -> int:
        can_compare = self._last_timing is not None and self._last_timing.batch_size == batch_size
        relative_acceptance = self._lower_quartile_acceptance()
        depth = 0
        expected_tokens = 1.0  # from a step at this depth
        chance = 1.0  # that every draft so far is accepted
        waste = 0.0  # of one draft more, as a share of a step
        cost = 1.0  # of a step at this depth, in steps without drafts
        while depth < self._max_depth:
            slowdowns = self._slowdowns[_size_bucket(batch_size), depth]
            if len(slowdowns) < _MIN_TIMINGS:
                return self._alternate(depth, can_compare)
            chance *= min(1.0, relative_acceptance * self._acceptance_rate(depth))
            waste = median(slowdowns) / (1 + chance / expected_tokens) - 1
            later_drafts_may_repay = self._drafts_in_blocks and depth == 0
            if waste >= 0 and not later_drafts_may_repay:
                break
            depth += 1
            expected_tokens += chance
            cost *= median(slowdowns)
        if cost > expected_tokens:  # they did not
            depth, expected_tokens, waste = 0, 1.0, cost / expected_tokens - 1
        self.expected_tokens = expected_tokens
        if depth == 0 and self._num_drafts_seen < _MIN_DRAFTS_TO_GIVE_UP:
            return self._alternate(depth, can_compare)
        steps_between_probes = max(_MIN_STEPS_BETWEEN_PROBES, waste / _MAX_PROBE_SHARE)
        probe_is_due = self._steps_since_probe >= steps_between_probes
        return self._probe(depth) if can_compare and probe_is_due else depth

    def _alternate(self, depth: int, can_compare: bool) -> int:
        """Takes turns between this depth and the next, which measures the next one's cost and gain."""
        self.is_probing = can_compare and self._depth == depth
        return depth + 1 if self.is_probing else depth

    def _probe(self, best: int) -> int:
        """Tries one deeper and one shallower by turns, where both exist."""
        self.is_probing = True
        self._num_probes += 1
        self._steps_since_probe = 0
        deeper = best == 0 or (self._num_probes % 2 == 1 and best < self._max_depth)
        return best + 1 if deeper else best - 1

    def _acceptance_rate(self, place: int) -> float:
        return (self._num_accepted[place] + _PRIOR / 2) / (self._num_verified[place] + _PRIOR)

    def _lower_quartile_acceptance(self) -> float:
        """Returns that acceptance relative to the overall rates, so an average sequence has 1."""
        counts = self._accepted_and_expected.values()
        ratios = sorted((accepted + _PRIOR) / (expected + _PRIOR) for accepted, expected in counts)
        return ratios[len(ratios) // 4] if ratios else 1.0

    def _record_acceptance(
        self,
        sequences: list[ScheduledSequence],
        results: list[StepResult],
    ) -> None:
        self._num_verified = [count * _DECAY for count in self._num_verified]
        self._num_accepted = [count * _DECAY for count in self._num_accepted]
        before = self._accepted_and_expected
        self._accepted_and_expected = {}
        for seq, result in zip(sequences, results, strict=True):
            accepted, expected = before.get(seq.serial, (0.0, 0.0))
            num_accepted = result.num_accepted
            if seq.context_run:  # its drafts say nothing of the drafter
                self._accepted_and_expected[seq.serial] = accepted, expected
                continue
            for place in range(min(num_accepted + 1, seq.num_drafts)):
                expected += self._acceptance_rate(place)
                self._num_drafts_seen += 1
                self._num_verified[place] += 1
                if place < num_accepted:
                    self._num_accepted[place] += 1
            accepted += num_accepted
            self._accepted_and_expected[seq.serial] = (accepted * _DECAY, expected * _DECAY)

    def _record_timing(self, sequences: list[ScheduledSequence], timing: _Timing) -> None:
        previous = self._last_timing
        self._last_timing = None
        if not all(seq.samples and seq.num_drafts == timing.depth and not seq.context_run for seq in sequences):
            return
        shape = timing.batch_size, timing.depth
        if shape not in self._shapes_seen:  # its first step is slow, because its passes are captured
            self._shapes_seen.add(shape)
            return
        self._last_timing = timing
        if previous is None or previous.batch_size != timing.batch_size:
            return
        shallow, deep = sorted([previous, timing], key=lambda each: each.depth)
        if deep.depth == shallow.depth + 1:
            slowdowns = self._slowdowns[_size_bucket(timing.batch_size), shallow.depth]
            slowdowns.append(deep.seconds / shallow.seconds)
