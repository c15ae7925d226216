"""Keeps what one router has placed on one worker."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kvbaton.server.router.cache_index import PromptChain


class Load(NamedTuple):
    """Describes one sequence on a worker."""

    num_tokens: int  # that it counts as
    priority: int


class Total(NamedTuple):
    num_sequences: int
    num_tokens: int


_NOTHING = Total(0, 0)


class Loads:
    """Keeps running totals, so that placing a sequence does not walk all the others."""

    def __init__(self) -> None:
        self.num_tokens = 0
        self._by_id: dict[str, Load] = {}
        self._by_priority: dict[int, Total] = {}
        # These sequences have no token yet, so the worker may not have reported their prompts' pages.
        self._unreported: dict[str, PromptChain] = {}
        self._num_choices: Counter[PromptChain] = Counter()  # among those, for each prompt

    def __len__(self) -> int:
        return len(self._by_id)

    def __iter__(self) -> Iterator[str]:
        """Yields the sequences' ids."""
        return iter(self._by_id)

    @property
    def unreported_prompts(self) -> Iterable[PromptChain]:
        return self._num_choices

    def less_urgent_than(self, priority: int) -> Total:
        total = _NOTHING
        for other_priority, more in self._by_priority.items():
            if other_priority > priority:
                total = Total(total.num_sequences + more.num_sequences, total.num_tokens + more.num_tokens)
        return total

    def add(self, id: str, load: Load, prompt: PromptChain) -> None:
        self._by_id[id] = load
        self._count(load, 1)
        self._unreported[id] = prompt
        self._num_choices[prompt] += 1

    def note_reported(self, id: str) -> None:
        """Leaves it to the worker's reports to say whether it has that sequence's prompt."""
        if prompt := self._unreported.pop(id, None):
            self._num_choices[prompt] -= 1
            if not self._num_choices[prompt]:
                del self._num_choices[prompt]

    def discard(self, id: str) -> None:
        self.note_reported(id)
        if load := self._by_id.pop(id, None):
            self._count(load, -1)

    def _count(self, load: Load, sign: int) -> None:
        self.num_tokens += sign * load.num_tokens
        total = self._by_priority.pop(load.priority, _NOTHING)
        if num_sequences := total.num_sequences + sign:
            self._by_priority[load.priority] = Total(num_sequences, total.num_tokens + sign * load.num_tokens)
