"""Drafts by looking up the sequence's own tokens."""

from array import array

import numpy as np

from kvbaton.engine.runner.sequences import RunnerSequence, SequenceStep
from kvbaton.engine.speculative.drafter import Drafter

_LONGEST_NGRAM = 4


class NgramDrafter(Drafter):
    """Repeats what followed the latest earlier occurrence of the longest matching suffix."""

    def draft(self, parts: list[SequenceStep]) -> list[list[int]]:
        return [_continuation(_token_array(part.seq), part.num_drafts) for part in parts]


def _token_array(seq: RunnerSequence) -> np.ndarray:
    """Converts only the new tokens, since converting a list takes far longer than the search."""
    tokens = seq.caches.setdefault(NgramDrafter, array("i"))
    tokens.extend(seq.tokens[len(tokens) :])
    return np.frombuffer(tokens, np.intc)


def _continuation(tokens: np.ndarray, num_drafts: int) -> list[int]:
    match_ends = np.flatnonzero(tokens[:-1] == tokens[-1])
    if not len(match_ends):
        return []
    for distance in range(1, min(_LONGEST_NGRAM, len(tokens))):
        goes_on = (match_ends >= distance) & (tokens[match_ends - distance] == tokens[-1 - distance])
        longer_match_ends = match_ends[goes_on]
        if not len(longer_match_ends):
            break
        match_ends = longer_match_ends
    start = match_ends[-1] + 1
    continuation = tokens[start : start + num_drafts]
    return np.resize(continuation, num_drafts).tolist()  # which repeats a short continuation
