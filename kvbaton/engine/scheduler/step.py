"""Defines what the scheduler and the runner say to each other, as plain data."""

from dataclasses import dataclass, field
from itertools import cycle, islice
from operator import eq
from typing import Any, NamedTuple

from kvbaton.engine.cache.layout import SPARE_RING_SLOTS
from kvbaton.engine.errors import ErrorKind, SequenceError
from kvbaton.engine.scheduler.sequence import LogprobEntry, SequenceParams

# A chat template may end a prompt with this many tokens that it leaves out of the next turn's.
GENERATION_PROMPT_TOKENS = 8
SHORTEST_MATCH = 3  # the tokens that must match, for a sequence to draft from its context
NAN_LOGITS_ERROR = SequenceError(
    ErrorKind.NAN_LOGITS,
    "the model's logits for this request are NaN or infinite",
)


class PrefillChunk(NamedTuple):
    """Asks for `tokens[start:stop]` to be computed. The chunk never includes the pending token."""

    start: int
    stop: int
    score_from: int | None = None  # report the logprob of each prompt token after this position
    end_page: int | None = None  # afterwards, copy the page that has the chunk's `resumable_end` into this one


def resumable_end(start: int, stop: int) -> int:
    """Returns how many tokens a sequence's pages can be taken back to, after a pass over these positions.

    A recurrent state has then folded in all but the last of those tokens, and the rings still have the
    tokens before it.
    """
    return max(start + 1, stop - SPARE_RING_SLOTS)


def answer_end(last_start: int, num_computed: int, page_size: int) -> int | None:
    """Returns the `resumable_end` of an answer's last step, or None if a whole page reaches as far."""
    end = resumable_end(last_start, num_computed)
    return end if end > num_computed - num_computed % page_size else None


class ContextRun(NamedTuple):
    """Asks for `length` drafts, each of which repeats the token that is `distance` places before it.

    A distance stays right as the sequence goes on copying, so a run can be planned while the step
    before is still running.
    """

    distance: int
    length: int

    def drafts(self, tokens: list[int]) -> list[int]:
        """Returns no drafts if the latest tokens have broken the match."""
        source = len(tokens) - self.distance
        if tokens[source - SHORTEST_MATCH : source] != tokens[-SHORTEST_MATCH:]:
            return []
        return list(islice(cycle(tokens[source : source + self.length]), self.length))


class ScheduledSequence(NamedTuple):
    """Says what a step does for one sequence: a prefill chunk, or else one round of decoding.

    Decoding has no position. It runs whichever token is pending when the step is launched, which
    the scheduler does not know yet if steps overlap.
    """

    slot: int
    serial: int
    chunk: PrefillChunk | None = None
    num_drafts: int = 0  # the runner drafts fewer if the answer has no room for them
    copy_from: int | None = None  # a shared page, to copy first into the page that the step writes
    context_run: ContextRun | None = None  # if its match still holds, it replaces the drafter's drafts

    @property
    def most_drafts(self) -> int:
        return max(self.num_drafts, self.context_run.length) if self.context_run else self.num_drafts

    @property
    def samples(self) -> bool:
        return self.chunk is None

    @property
    def num_tokens(self) -> int:
        """Counts the tokens that the step runs, without drafts."""
        return self.chunk.stop - self.chunk.start if self.chunk else 1


class NewSequence(NamedTuple):
    """Puts a sequence with no tokens and no pages into a sequence slot."""

    slot: int
    serial: int  # tells this admission from the others that have used the slot
    prompt_length: int
    params: SequenceParams | None
    weights_id: bytes = b""  # by default, the newest weights
    # Parameters can be large, and the choices of a request differ only in the seed. So `params` may
    # be left out, to be taken from the sequence in `sibling_slot` and given this `seed`.
    sibling_slot: int | None = None
    seed: int = 0


class ListEdit(NamedTuple):
    """Gives the entries of a sequence's tokens or pages from the index `start` on."""

    slot: int
    start: int
    values: list[int]


@dataclass(frozen=True, slots=True)
class StepPlan:
    """Says what one step runs, and what has changed since the plan before.

    Every rank of a data-parallel group must get each plan that has sequences, in order. A plan
    without sequences carries no changes, so it may be dropped.

    A request with a prompt of three tokens, at two tokens a page, is planned like this:

        step   new_sequences   token_edits         page_edits        sequences
        1      slot 0          from 0: [5, 6, 7]   from 0: [3, 9]    chunk 0 to 2
        2                                                            decode, which samples 8
        3                      from 3: [8]                           decode, which samples 4
        4                      from 4: [4]         from 2: [1]       decode
    """

    sequences: list[ScheduledSequence] = field(default_factory=list)
    # The changes apply in this order, before the step runs.
    freed_slots: list[int] = field(default_factory=list)
    new_sequences: list[NewSequence] = field(default_factory=list)
    token_edits: list[ListEdit] = field(default_factory=list)
    page_edits: list[ListEdit] = field(default_factory=list)


def plan_alone(
    tokens: list[int],
    pages: list[int],
    params: SequenceParams | None = None,
    *,
    chunk: PrefillChunk | None = None,
    num_drafts: int = 0,
) -> StepPlan:
    """Plans a step without a scheduler. Its one sequence is new, and `tokens` is the prompt."""
    return StepPlan(
        sequences=[ScheduledSequence(slot=0, serial=0, chunk=chunk, num_drafts=num_drafts)],
        new_sequences=[NewSequence(slot=0, serial=0, prompt_length=len(tokens), params=params)],
        token_edits=[ListEdit(slot=0, start=0, values=tokens)],
        page_edits=[ListEdit(slot=0, start=0, values=pages)],
    )


@dataclass(slots=True)
class StepResult:
    """Holds what a step did for one sequence."""

    drafts: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)  # the accepted drafts, then the model's own token
    logprobs: list[LogprobEntry] = field(default_factory=list)  # one for each of `tokens`
    prompt_logprobs: list[LogprobEntry] = field(default_factory=list)
    error: SequenceError | None = None
    routed_experts: bytes = b""  # of the committed rows; with the first token, of the prompt too
    batch_hidden: Any = None  # the final hidden states of the whole batch, as a tensor
    rows: range = range(0)  # this sequence's rows in `batch_hidden`, without its drafts

    @property
    def hidden(self) -> Any:
        """Returns the final hidden states of the rows that were committed."""
        return self.batch_hidden[self.rows.start : self.rows.stop + self.num_accepted]

    @property
    def num_accepted(self) -> int:
        return sum(map(eq, self.drafts, self.tokens))


class StepOutput(NamedTuple):
    results: list[StepResult]  # one for each sequence of the plan. Only the last stage has any
    groups_are_busy: bool = False  # every data-parallel group must take another step, even an empty one
