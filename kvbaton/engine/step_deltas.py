"""A step as its changes since the step before, so that what goes to the other ranks does not grow with the context."""

from typing import NamedTuple

from kvbaton.engine.page_tables import catch_up
from kvbaton.engine.step import ScheduledSequence


class SequenceDelta(NamedTuple):
    """A sequence that was not in the step before keeps nothing, and so is sent whole."""

    num_tokens_kept: int
    num_pages_kept: int
    seq: ScheduledSequence  # with only the tokens and the pages that follow those


class _Sent(NamedTuple):
    tokens: list[int]  # the sequence's own list, which only ever grows
    num_tokens: int
    pages: list[int]  # a copy


class StepEncoder:
    """Each step that it encodes must be decoded, in order, by every decoder."""

    def __init__(self) -> None:
        self._sent: dict[str, _Sent] = {}  # the last step's sequences

    def encode(self, sequences: list[ScheduledSequence]) -> list[SequenceDelta]:
        before, self._sent = self._sent, {}
        deltas = []
        for seq in sequences:
            sent = before.get(seq.id)
            if sent is None or sent.tokens is not seq.tokens:  # an id may be used again, for other tokens
                sent = _Sent(seq.tokens, num_tokens=0, pages=[])
            num_pages_kept = catch_up(sent.pages, seq.pages)
            rest = seq._replace(tokens=seq.tokens[sent.num_tokens :], pages=seq.pages[num_pages_kept:])
            deltas.append(SequenceDelta(sent.num_tokens, num_pages_kept, rest))
            self._sent[seq.id] = _Sent(seq.tokens, len(seq.tokens), sent.pages)
        return deltas


class StepDecoder:
    """It extends a sequence's lists in place, as the scheduler does, because the runner's caches know it by them."""

    def __init__(self) -> None:
        self._received: dict[str, ScheduledSequence] = {}  # the last step's sequences

    def decode(self, deltas: list[SequenceDelta]) -> list[ScheduledSequence]:
        sequences = []
        for num_tokens_kept, num_pages_kept, seq in deltas:
            tokens = self._received[seq.id].tokens if num_tokens_kept else []
            pages = self._received[seq.id].pages if num_pages_kept else []
            assert (len(tokens), len(pages)) == (num_tokens_kept, num_pages_kept), "a step was missed"
            tokens += seq.tokens
            pages += seq.pages
            sequences.append(seq._replace(tokens=tokens, pages=pages))
        self._received = {seq.id: seq for seq in sequences}
        return sequences
