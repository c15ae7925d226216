"""Remembers the latest answers, to find where a conversation's next prompt departs from one."""

from array import array
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from kvbaton.engine.scheduler.step import GENERATION_PROMPT_TOKENS
from kvbaton.lru import LRU
from kvbaton.server.protocol.messages import WrittenAnswer

_MAX_BYTES = 32 << 20
_OVERHEAD_BYTES = 400  # of Python's objects, for each answer
# Answers have the same parent if they are choices of one prompt, or their prompts differ only in a
# short question.
_MAX_ANSWERS_PER_PARENT = 32


class Departure(NamedTuple):
    """Describes an earlier turn whose tokens a prompt shares up to some point, and no further."""

    written: Sequence[int]  # the end of the earlier prompt, and then its answer
    answer_start: int  # in `written`
    num_shared: int  # of `written`
    position: int  # in the new prompt, of the first token that differs
    # Only whole pages count. A finer count would let others guess an answer one token at a time.
    num_missed: int  # tokens of the earlier turn's pages, from the first that the new prompt cannot use


class AnswerLog:
    """Workers tell every router of each answer, so a turn may follow one that another router served."""

    def __init__(self, max_bytes: int = _MAX_BYTES) -> None:
        self._max_bytes = max_bytes
        self._by_parent: LRU[bytes, list[WrittenAnswer]] = LRU()
        self._num_bytes = 0

    def add(self, answer: WrittenAnswer) -> None:
        answers = self._by_parent.get(answer.parent, [])
        answers.append(answer)
        self._by_parent.use(answer.parent, answers)
        self._num_bytes += _size(answer)
        if len(answers) > _MAX_ANSWERS_PER_PARENT:
            self._num_bytes -= _size(answers.pop(0))
        while self._num_bytes > self._max_bytes:
            _, forgotten = self._by_parent.evict()
            self._num_bytes -= sum(map(_size, forgotten))

    def find_departure(self, prompt: list[int], parents: list[bytes], page_size: int) -> Departure | None:
        """Compares the prompt with the turn that it follows furthest, if any is remembered.

        `parents` has the key before each of the prompt's pages. None is returned if the prompt has
        all the turn's whole pages, or ends before it could differ.
        """
        for page_index in reversed(range(len(parents))):
            if parents[page_index] in self._by_parent:
                answers = self._by_parent[parents[page_index]]
                return _departure(prompt, page_index * page_size, answers, page_size)
        return None


def _size(answer: WrittenAnswer) -> int:
    return _OVERHEAD_BYTES + len(answer.tokens)


def _departure(prompt: list[int], start: int, answers: list[WrittenAnswer], page_size: int) -> Departure | None:
    turns = [memoryview(answer.tokens).cast("I") for answer in answers]
    rest = memoryview(array("I", prompt[start : start + max(map(len, turns))]))
    candidates = []
    for answer, written in zip(answers, turns, strict=True):
        num_shared = _common_length(written, rest)
        num_pages = (len(written) - 1) // page_size  # no page holds the last token
        num_missed = (num_pages - num_shared // page_size) * page_size
        candidates.append(Departure(written, answer.answer_start, num_shared, start + num_shared, num_missed))
    best = max(reversed(candidates), key=lambda departure: departure.num_shared)  # the newest of equals
    if best.num_shared < best.answer_start - GENERATION_PROMPT_TOKENS:
        return None  # that turn had another prompt
    return best if best.num_missed > 0 and best.num_shared < len(rest) else None


def _common_length(one: memoryview, other: memoryview) -> int:
    def differ_by(index: int) -> bool:
        return one[: index + 1] != other[: index + 1]

    return bisect_left(range(min(len(one), len(other))), True, key=differ_by)
