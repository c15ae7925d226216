"""Completes a step that was planned while the one before it was still on the device."""

from typing import NamedTuple

from kvbaton.engine.scheduler.step import ScheduledSequence, StepResult


class _Tokens(NamedTuple):
    planned: list[int]  # the scheduler's own list, which is a step behind
    actual: list[int]


class Lookahead:
    """The scheduler plans a sequence's next step before it knows how many drafts were right, and holds pages for all.

    With 10 tokens and 3 drafts in the running step, the next one starts somewhere from position 10 to 13. Once the
    results are in, this appends the new tokens and sets the true start. So the step that runs is exactly the one that
    the scheduler would have planned had it waited, and a sequence that has ended runs nothing more.
    """

    def __init__(self) -> None:
        self._running: list[ScheduledSequence | None] = []  # in the order of the plan. None: it had ended
        self._tokens: dict[str, _Tokens] = {}  # of those that sample
        self._ended: set[str] = set()

    def complete(self, planned: list[ScheduledSequence]) -> list[ScheduledSequence]:
        """The step to run, once the one before has been taken in."""
        before, self._tokens = self._tokens, {}
        self._running = [self._complete(seq, before.get(seq.id)) if seq.samples else seq for seq in planned]
        return [seq for seq in self._running if seq]

    def take_in(self, results: list[StepResult]) -> list[StepResult]:
        """Of that step. Returns one for each sequence of its plan."""
        remaining, self._ended = iter(results), set()
        results = [next(remaining) if seq else StepResult() for seq in self._running]
        for seq, result in zip(self._running, results, strict=True):
            if seq and seq.samples and seq.params:
                seq.tokens.extend(result.tokens)
                is_full = len(seq.tokens) >= seq.prompt_length + seq.params.max_tokens
                if result.error or is_full or seq.tokens[-1] in seq.params.stop_token_ids:
                    self._ended.add(seq.id)
        return results

    def _complete(self, seq: ScheduledSequence, tokens: _Tokens | None) -> ScheduledSequence | None:
        assert seq.params is not None
        if tokens is None or tokens.planned is not seq.tokens:  # an id may be used again, for other tokens
            tokens = _Tokens(seq.tokens, list(seq.tokens))
        elif seq.id in self._ended:
            return None
        self._tokens[seq.id] = tokens
        length = len(tokens.actual)
        num_drafts = min(seq.num_drafts, seq.prompt_length + seq.params.max_tokens - length - 1)
        return ScheduledSequence(seq.id, tokens.actual, seq.pages, length - 1, length, True, num_drafts, *seq[7:])
