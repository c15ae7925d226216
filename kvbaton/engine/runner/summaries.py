"""What a step needs to know of all of a sequence's tokens, kept up to date so that it reads only the new ones."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from kvbaton.engine.scheduler.step import ScheduledSequence


class Summary(Protocol):
    def extend(self, tokens: list[int], /) -> None:
        """Take in the sequence's next tokens. How they are split between calls must make no difference."""


S = TypeVar("S", bound=Summary)


@dataclass
class _Entry(Generic[S]):
    seq: ScheduledSequence  # which keeps its list of tokens alive, so that no other list gets the same `id`
    summary: S
    num_read: int = 0


class SummaryCache(Generic[S]):
    """A summary for each sequence. They are only a cache: one that is missing is rebuilt from the tokens.

    A sequence is known by its very list of tokens, which only ever grows, and not by its id, which may be used again.
    """

    def __init__(self, new_summary: Callable[[ScheduledSequence], S]) -> None:
        self._new_summary = new_summary
        self._entries: dict[int, _Entry[S]] = {}

    def keep_only(self, sequences: list[ScheduledSequence]) -> None:
        if self._entries:
            keys = {id(seq.tokens) for seq in sequences}
            self._entries = {key: entry for key, entry in self._entries.items() if key in keys}

    def get(self, seq: ScheduledSequence) -> S:
        entry = self._entries.get(id(seq.tokens))
        if entry is None or (entry.seq.prompt_length, entry.seq.params) != (seq.prompt_length, seq.params):
            entry = self._entries[id(seq.tokens)] = _Entry(seq, self._new_summary(seq))
        if entry.num_read < len(seq.tokens):
            entry.summary.extend(seq.tokens[entry.num_read :])
            entry.num_read = len(seq.tokens)
        return entry.summary
