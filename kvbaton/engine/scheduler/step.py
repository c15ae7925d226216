"""What the scheduler and the runner say to each other, as plain data."""

from dataclasses import dataclass, field
from operator import eq
from typing import Any, NamedTuple

from kvbaton.engine.errors import ErrorKind, SequenceError
from kvbaton.engine.scheduler.sequence import LogprobEntry, SequenceParams

NAN_LOGITS_ERROR = SequenceError(ErrorKind.NAN_LOGITS, "the model's logits for this request are NaN or infinite")


class ScheduledSequence(NamedTuple):
    """One sequence's part of a step: run `tokens[start:stop]`. If that is the pending token, also draft and sample."""

    id: str
    tokens: list[int]
    pages: list[int]
    start: int
    stop: int
    samples: bool = False
    num_drafts: int = 0
    prompt_length: int = 0
    params: SequenceParams | None = None
    score_from: int | None = None  # report the logprob of each prompt token after this position
    copy_from: int | None = None  # first copy this shared page to the one that `start` is in
    weights_id: bytes = b""  # which weights; by default, the newest

    def with_parts(self, tokens: list[int], pages: list[int], params: SequenceParams | None) -> "ScheduledSequence":
        """Does what `_replace` would, but faster, since this runs for every sequence of every step."""
        id, _, _, start, stop, samples, num_drafts, prompt_length, _, score_from, copy_from, weights_id = self
        return ScheduledSequence(
            id,
            tokens,
            pages,
            start,
            stop,
            samples,
            num_drafts,
            prompt_length,
            params,
            score_from,
            copy_from,
            weights_id,
        )


@dataclass(slots=True)
class StepResult:
    """What a step did for one sequence."""

    drafts: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)  # the accepted drafts, then the model's own next token
    logprobs: list[LogprobEntry] = field(default_factory=list)  # one for each of `tokens`
    prompt_logprobs: list[LogprobEntry] = field(default_factory=list)
    error: SequenceError | None = None
    routed_experts: bytes = b""  # of the rows that were committed; with the first token, of the prompt too
    batch_hidden: Any = None  # the final hidden states of the whole batch
    rows: range = range(0)  # this sequence's there, but for its drafts

    @property
    def hidden(self) -> Any:
        """Of the rows that were committed."""
        return self.batch_hidden[self.rows.start : self.rows.stop + self.num_accepted]

    @property
    def num_accepted(self) -> int:
        return sum(map(eq, self.drafts, self.tokens))
