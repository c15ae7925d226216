"""Finds an earlier place in a sequence that ends as the sequence does, in constant time for each token."""

from array import array
from typing import TypeVar

import numpy as np

from kvbaton.engine.scheduler.step import SHORTEST_MATCH

LONG_MATCH = 64  # a match is measured no further back than this, and one so long is kept until it breaks
_LEAST_TABLE_SIZE = 1024
# The prior is this many guesses. It expects more of a longer match.
_PRIOR = 4
_DECAY = 0.995  # for each guess

_Tokens = TypeVar("_Tokens", int, np.ndarray)


class MatchOdds:
    """Learns how often a match of each length goes on for one more token.

    Every token that follows a match tests that match, whether or not it was drafted. So learning
    costs no step any time, and goes on while drafting does not pay.
    """

    def __init__(self) -> None:
        # Lengths with the same number of binary digits are counted together.
        num_classes = LONG_MATCH.bit_length() + 1
        self._num_guesses = [0.0] * num_classes
        self._num_right = [0.0] * num_classes

    def record(self, length: int, is_right: bool) -> None:
        index = min(length, LONG_MATCH).bit_length()
        self._num_guesses[index] = self._num_guesses[index] * _DECAY + 1
        self._num_right[index] = self._num_right[index] * _DECAY + is_right

    def chance(self, length: int) -> float:
        index = min(length, LONG_MATCH).bit_length()
        prior_chance = length / (length + SHORTEST_MATCH)
        return (self._num_right[index] + _PRIOR * prior_chance) / (self._num_guesses[index] + _PRIOR)


class ContextMatcher:
    """Follows one sequence's tokens, and knows the best match that it has seen for their end.

        tokens     a b c d e f x y b c d e
                     -------       -------      `length` is 4, and `distance` is 7
                             f                  so this is the guess for the next token

    A hash table has the latest position at which each run of three tokens ends. Each new token
    either extends the match or breaks it, and the table may then offer a longer one. A collision
    only loses an offer, since the tokens themselves are compared.
    """

    def __init__(self) -> None:
        self.distance = 0
        self.length = 0  # 0 if there is no match
        self._num_seen = 0
        self._table = memoryview(array("i"))

    def catch_up(self, tokens: list[int], odds: MatchOdds) -> None:
        """Takes in the tokens that are new since the last call, which is the whole prompt at first."""
        if len(tokens) <= SHORTEST_MATCH:
            return
        self._num_seen = self._num_seen or len(tokens) - 1
        if 2 * len(tokens) > len(self._table):
            self._build_table(tokens)
        for position in range(self._num_seen, len(tokens)):
            if self.length:
                is_right = tokens[position] == tokens[position - self.distance]
                odds.record(self.length, is_right)
                self.length = self.length + 1 if is_right else 0
            self._look_up(tokens, position)
        self._num_seen = len(tokens)

    def _build_table(self, tokens: list[int]) -> None:
        """Indexes the tokens seen so far, with room for the sequence to grow by half or more."""
        size = max(_LEAST_TABLE_SIZE, 1 << (3 * len(tokens)).bit_length())
        seen = np.frombuffer(array("i", tokens), np.intc)[: self._num_seen].astype(np.int64)
        table = np.zeros(size, np.intc)
        buckets = _hash(seen[:-2], seen[1:-1], seen[2:]) & (size - 1)
        table[buckets] = np.arange(2, len(seen))  # of equal indices, numpy keeps the last
        self._table = table.data

    def _look_up(self, tokens: list[int], position: int) -> None:
        table = self._table
        bucket = _hash(tokens[position - 2], tokens[position - 1], tokens[position]) & (len(table) - 1)
        earlier = table[bucket]
        table[bucket] = position
        if not earlier or self.length >= LONG_MATCH or (self.length and position - earlier == self.distance):
            return
        length = 0
        longest = min(LONG_MATCH, earlier + 1)
        while length < longest and tokens[earlier - length] == tokens[position - length]:
            length += 1
        if length >= SHORTEST_MATCH and length > self.length:
            self.distance = position - earlier
            self.length = length


def _hash(first: _Tokens, second: _Tokens, third: _Tokens) -> _Tokens:
    """Takes integers or arrays of them. The odd multipliers have 40 bits, so int64 does not overflow."""
    return (first * 0x9E3779B97F + second * 0xC2B2AE3D27 + third * 0x85EBCA77C3) >> 16
