"""Keeps the runner's copy of each admitted sequence, from the plans' deltas. Imports no torch.

`scheduler/slots.py` is the other end.
"""

from dataclasses import dataclass, field, replace
from typing import Any

from kvbaton.engine.errors import SequenceError
from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.engine.scheduler.step import NewSequence, ScheduledSequence, StepPlan, StepResult


@dataclass(eq=False, slots=True)
class RunnerSequence:
    """Holds all that the runner remembers of one admission of a sequence.

    Everything here follows from the tokens, the pages and the parameters, so the next admission
    rebuilds it on any worker.
    """

    slot: int
    serial: int
    prompt_length: int = 0
    params: SequenceParams | None = None  # None on a prefill worker
    weights_id: bytes = b""
    may_change_logits: bool = False  # from `params`. Every pass asks, so it is worked out once
    tokens: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    num_pages_in_table: int = 0  # leading pages that its row of the page tables has already
    grammar_error: SequenceError | None = None
    has_ended: bool = False
    # What the sampler and the drafter derive from the tokens, such as penalty counts, a grammar
    # matcher or an array to search. Each keeps its entry under its own class.
    caches: dict[type, Any] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class SequenceStep:
    """Describes one sequence's part of a launched step, which runs `seq.tokens[start:stop]`."""

    seq: RunnerSequence
    start: int
    stop: int
    samples: bool = False  # it runs the pending token, and so drafts and samples
    num_drafts: int = 0  # the most that the drafter may propose; 0 if the context has given `drafts`
    copy_from: int | None = None
    score_from: int | None = None
    end_page: int | None = None
    drafts: list[int] = field(default_factory=list)  # tokens, or placeholders from `SampledTokens`
    result: StepResult = field(default_factory=StepResult)  # empty until the step is collected

    def append_result(self) -> None:
        """Gives the sequence its new tokens now. With overlap, a plan brings them a step too late."""
        seq = self.seq
        if self.samples and seq.params:
            seq.tokens += self.result.tokens
            if self.result.error or seq.params.finish_reason(seq.tokens, seq.prompt_length):
                seq.has_ended = True


class RunnerSequences:
    """Has one `RunnerSequence` for each sequence slot that is in use."""

    def __init__(self) -> None:
        self.by_slot: dict[int, RunnerSequence] = {}

    def begin_step(self, plan: StepPlan) -> list[SequenceStep]:
        """Applies the plan's changes, and returns a part for each of its sequences.

        If steps overlap, the step before must have been collected. The plan was made without its
        results, so the positions are worked out here. The step is then exactly the one that the
        scheduler would have planned had it waited, and a sequence that has ended gets no rows.
        """
        by_slot = self.by_slot
        for slot in plan.freed_slots:
            del by_slot[slot]
        for new in plan.new_sequences:
            by_slot[new.slot] = self._make_sequence(new)
        for slot, start, values in plan.token_edits:
            tokens = by_slot[slot].tokens
            num_known = len(tokens) - start  # the last stage has sampled some or all of them itself
            assert num_known >= 0, "a plan was missed"
            tokens += values[num_known:]
        for slot, start, values in plan.page_edits:
            seq = by_slot[slot]
            assert start <= len(seq.pages), "a plan was missed"
            seq.pages[start:] = values
            seq.num_pages_in_table = min(seq.num_pages_in_table, start)
        return [self._make_part(scheduled) for scheduled in plan.sequences]

    def _make_sequence(self, new: NewSequence) -> RunnerSequence:
        params = new.params
        if new.sibling_slot is not None:
            sibling_params = self.by_slot[new.sibling_slot].params
            assert sibling_params is not None
            params = replace(sibling_params, seed=new.seed)
        return RunnerSequence(
            slot=new.slot,
            serial=new.serial,
            prompt_length=new.prompt_length,
            params=params,
            weights_id=new.weights_id,
            may_change_logits=params is not None and params.may_change_logits,
        )

    def _make_part(self, scheduled: ScheduledSequence) -> SequenceStep:
        slot, serial, chunk, num_drafts, copy_from, context_run = scheduled
        seq = self.by_slot[slot]
        assert seq.serial == serial, "a plan was missed"
        if chunk:
            start, stop, score_from, end_page = chunk
            return SequenceStep(seq, start, stop, copy_from=copy_from, score_from=score_from, end_page=end_page)
        length = len(seq.tokens)
        if seq.has_ended:
            return SequenceStep(seq, start=length, stop=length)
        assert seq.params is not None
        num_left = seq.prompt_length + seq.params.max_tokens - length
        most_drafts = max(0, num_left - 1)  # a step yields one token more than it accepts
        if context_run and (drafts := context_run.drafts(seq.tokens)):
            return SequenceStep(seq, length - 1, length, True, copy_from=copy_from, drafts=drafts[:most_drafts])
        return SequenceStep(seq, length - 1, length, True, min(num_drafts, most_drafts), copy_from)
