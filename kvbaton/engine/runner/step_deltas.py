"""A step as its changes since the step before, so that what goes to the other ranks does not grow with the context."""

from collections import deque
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from typing import NamedTuple

from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.engine.scheduler.step import ScheduledSequence


def catch_up(copy: list[int], pages: list[int]) -> int:
    """Make `copy` equal to `pages`. Returns how many of its entries were kept: all, or none if any was replaced.

    Prefix reuse and retraction replace a sequence's pages, and a stale one would be another request's. So the lists
    are compared, which takes about a nanosecond a page.
    """
    num_kept = len(copy)
    copy += pages[num_kept:]
    if copy == pages:
        return num_kept
    copy[:] = pages
    return 0


class SequenceDelta(NamedTuple):
    """A sequence that was in none of the last steps keeps nothing, and so is sent whole."""

    num_tokens_kept: int
    num_pages_kept: int
    seq: ScheduledSequence  # with only the tokens and the pages that follow those
    params_of: str | None = None  # if set, `seq` comes without parameters: they are that sequence's, but for the seed
    seed: int = 0


def _differ_only_in_seed(params: SequenceParams, other: SequenceParams | None) -> bool:
    return other is not None and (params is other or replace(params, seed=other.seed) == other)


@dataclass(slots=True)
class _Sent:
    tokens: list[int]  # the sequence's own list, which only ever grows
    num_tokens: int
    pages: list[int]  # a copy
    params: SequenceParams | None = None


class StepEncoder:
    """Each step that it encodes must be decoded, in order, by every decoder.

    Both remember a step for each pipeline stage, since a sequence that decodes is in only one of so many.
    """

    def __init__(self, num_stages: int = 1) -> None:
        self._sent: deque[dict[str, _Sent]] = deque([{}], num_stages)  # oldest first

    def encode(self, sequences: list[ScheduledSequence]) -> list[SequenceDelta]:
        before, now, deltas = reduce(or_, self._sent), {}, []
        previous = None
        for seq in sequences:
            sent = before.get(seq.id)
            if sent is None or sent.tokens is not seq.tokens:  # an id may be used again, for other tokens
                sent = _Sent(seq.tokens, num_tokens=0, pages=[])
            num_pages_kept = catch_up(sent.pages, seq.pages)
            params_of, seed = None, seq.params.seed if seq.params else 0
            if seq.params and seq.params is sent.params:
                params_of = seq.id
            elif seq.params and previous and _differ_only_in_seed(seq.params, previous.params):
                params_of = previous.id
            params = seq.params if params_of is None else None
            rest = seq.with_parts(seq.tokens[sent.num_tokens :], seq.pages[num_pages_kept:], params)
            deltas.append(SequenceDelta(sent.num_tokens, num_pages_kept, rest, params_of, seed))
            sent.num_tokens, sent.params = len(seq.tokens), seq.params
            now[seq.id], previous = sent, seq
        self._sent.append(now)
        return deltas


class StepDecoder:
    """It extends a sequence's lists in place, as the scheduler does, because the runner's caches know it by them."""

    def __init__(self, num_stages: int = 1) -> None:
        self._received: deque[dict[str, ScheduledSequence]] = deque([{}], num_stages)  # oldest first

    def decode(self, deltas: list[SequenceDelta]) -> list[ScheduledSequence]:
        before = reduce(or_, self._received)
        now: dict[str, ScheduledSequence] = {}
        for num_tokens_kept, num_pages_kept, seq, params_of, seed in deltas:
            tokens = before[seq.id].tokens if num_tokens_kept else []
            pages = before[seq.id].pages if num_pages_kept else []
            assert (len(tokens), len(pages)) == (num_tokens_kept, num_pages_kept), "a step was missed"
            tokens += seq.tokens
            pages += seq.pages
            params = seq.params if params_of is None else (now.get(params_of) or before[params_of]).params
            if params_of is not None and params and params.seed != seed:
                params = replace(params, seed=seed)
            now[seq.id] = seq.with_parts(tokens, pages, params)
        self._received.append(now)
        return list(now.values())
