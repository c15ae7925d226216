"""Decides which sequences draft from their own context in a step, and how many tokens each drafts."""

import math
from bisect import bisect_right
from collections import deque
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple
from weakref import WeakKeyDictionary

from kvbaton.engine.scheduler.context_matcher import ContextMatcher, MatchOdds
from kvbaton.engine.scheduler.fairness import wants_many_logprobs
from kvbaton.engine.scheduler.sequence import Sequence
from kvbaton.engine.scheduler.step import ContextRun, ScheduledSequence, StepResult

# A run is cut to one of these lengths. With the pending token they fill a kernel's tiles, and a lone
# sequence then needs few captured passes.
_RUN_LENGTHS = (0, 1, 2, 3, 5, 7, 11, 15, 23, 31)
# A rejected draft only delays the other sequences. Their loss counts so many times over, since its estimate is rough.
_CAUTION = 3
_NUM_ESTIMATES = 11
_FIRST_ESTIMATES = (4.0,) * 3  # about right for a CPU. A few steps outvote them
_LEAST_FIXED_ROWS = 1.0  # so that a good match is always tried, which measures the cost again
_LEAST_ROW_RATIO = 1.5  # between two steps, for their times to differ by more than noise


class ContextLimits(NamedTuple):
    longest_run: int
    max_decode_rows: int  # the pending tokens and all the drafts of a step


class _Timing(NamedTuple):
    rows: int
    seconds: float


class StepCost:
    """Measures the part of a step's time that does not grow with its rows, in units of a row's time.

    A step takes time in proportion to `fixed_rows + rows`. The figure comes from pairs of
    consecutive steps, so it does not follow the machine's speed as that drifts.
    """

    def __init__(self) -> None:
        self._estimates = deque(_FIRST_ESTIMATES, maxlen=_NUM_ESTIMATES)
        self.fixed_rows = median(self._estimates)
        self._sizes_seen: set[int] = set()
        self._last: _Timing | None = None

    def observe(self, rows: int, seconds: float) -> None:
        if rows not in self._sizes_seen:  # its first step is slow, because its passes are captured
            self._sizes_seen.add(rows)
            return
        timing = _Timing(rows, seconds)
        small, large = sorted([self._last or timing, timing])
        self._last = timing
        if large.rows < _LEAST_ROW_RATIO * small.rows:
            return
        row_seconds = (large.seconds - small.seconds) / (large.rows - small.rows)
        fixed_rows = small.seconds / row_seconds - small.rows if row_seconds > 0 else math.inf
        self._estimates.append(max(fixed_rows, _LEAST_FIXED_ROWS))
        self.fixed_rows = median(self._estimates)


@dataclass(slots=True)
class _Candidate:
    seq: Sequence
    matcher: ContextMatcher
    longest: int
    length: int = 0
    chance: float = 1.0  # that every draft so far is accepted
    expected_tokens: float = 1.0


class ContextDrafts:
    """Lets a sequence whose end matches an earlier place draft what followed that place.

    Each draft adds a row, which every sequence of the step waits for. So a run grows for as long as
    its own sequence gains more, in proportion, than all the step's sequences lose together. A lone
    sequence that is copying gets a long run, and one among many gets a short one. The more others
    there are, the surer a draft must be too.
    """

    def __init__(self, limits: ContextLimits) -> None:
        self._limits = limits
        self._longest_run = min(limits.longest_run, _RUN_LENGTHS[-1])
        self._matchers: WeakKeyDictionary[Sequence, ContextMatcher] = WeakKeyDictionary()
        self._odds = MatchOdds()
        self._cost = StepCost()

    def choose(self, step: dict[Sequence, ScheduledSequence], drafter_tokens: float) -> dict[Sequence, ContextRun]:
        """Returns the runs that beat the drafter, from which a sequence expects `drafter_tokens` in a step."""
        candidates = []
        for seq, scheduled in step.items():
            if scheduled.samples and seq.num_left > 1 and not wants_many_logprobs(seq):
                matcher = self._matcher_of(seq)
                if matcher.length:
                    candidates.append(_Candidate(seq, matcher, min(self._longest_run, seq.num_left - 1)))
        if candidates:
            self._lengthen_runs(candidates, step)
        return {
            each.seq: ContextRun(each.matcher.distance, self._rounded(each.length))
            for each in candidates
            if each.expected_tokens > drafter_tokens
        }

    def observe(self, sequences: list[ScheduledSequence], results: list[StepResult], seconds: float) -> None:
        if sequences and all(seq.samples for seq in sequences):
            self._cost.observe(len(results) + sum(len(result.drafts) for result in results), seconds)

    def _rounded(self, length: int) -> int:
        return length if length == self._longest_run else _RUN_LENGTHS[bisect_right(_RUN_LENGTHS, length) - 1]

    def _matcher_of(self, seq: Sequence) -> ContextMatcher:
        matcher = self._matchers.get(seq)
        if matcher is None:
            matcher = self._matchers[seq] = ContextMatcher()
        matcher.catch_up(seq.tokens, self._odds)
        return matcher

    def _lengthen_runs(self, candidates: list[_Candidate], step: dict[Sequence, ScheduledSequence]) -> None:
        """Adds one draft to each run in turn, until none pays for its row or the step has no more rows."""
        decode_rows = sum(1 + scheduled.num_drafts for scheduled in step.values() if scheduled.samples)
        spare_rows = self._limits.max_decode_rows - decode_rows
        cost = self._cost.fixed_rows + sum(each.num_tokens + each.num_drafts for each in step.values())
        cost -= sum(step[each.seq].num_drafts for each in candidates)  # a run replaces the drafter's rows
        num_others = len(step) - 1
        least_chance = _CAUTION * num_others / (_CAUTION * num_others + self._cost.fixed_rows)
        growing = deque(candidates)
        while growing:
            run = growing.popleft()
            chance = run.chance * self._odds.chance(run.matcher.length + run.length)
            needs_spare_row = run.length >= step[run.seq].num_drafts
            pays = chance >= least_chance and chance / run.expected_tokens >= len(step) / cost
            if not pays or (needs_spare_row and spare_rows <= 0):
                continue
            run.length += 1
            run.chance = chance
            run.expected_tokens += chance
            cost += 1
            spare_rows -= needs_spare_row
            if run.length < run.longest:
                growing.append(run)
