"""Keeps the router's picture of each worker, and chooses among the workers."""

from bisect import bisect_left
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from msgspec.structs import replace

from kvbaton.engine.cache.keys import page_keys
from kvbaton.lru import LRU
from kvbaton.server.protocol.generations import WeightGeneration
from kvbaton.server.protocol.messages import Report, Trial, WorkerInfo

# Prefixes are remembered in blocks of this size, whatever the workers' page size.
_BLOCK_TOKENS = 16
_DECODE_LOAD = 256  # one running sequence counts as much as this many uncached prompt tokens
# A decode worker is crowded if it has more than RATIO times the fewest sequences, plus SLACK.
_CROWDED_RATIO = 1.25
_CROWDED_SLACK = 2


class PrefixKeys(NamedTuple):
    """Lists the keys of a sequence's whole blocks. The choices of a prompt share the first list."""

    prompt: list[bytes]
    answer: list[bytes]


def block_keys(parent: bytes, tokens: list[int]) -> list[bytes]:
    """Returns the keys of the whole blocks before the last token, which no page holds."""
    num_cacheable = len(tokens) - 1
    whole_blocks = tokens[: num_cacheable - num_cacheable % _BLOCK_TOKENS]
    return list(page_keys(parent, whole_blocks, _BLOCK_TOKENS))


def answer_keys(
    start: bytes,
    prompt: list[int],
    prompt_keys: list[bytes],
    answer: list[int],
) -> list[bytes]:
    """Returns the keys that follow the prompt's, whose chain begins with `start`."""
    parent = prompt_keys[-1] if prompt_keys else start
    return block_keys(parent, prompt[len(prompt_keys) * _BLOCK_TOKENS :] + answer)


@dataclass(eq=False)
class RemoteWorker:
    info: WorkerInfo
    last_heard: float
    capacity: int  # the longest sequence that fits on the worker now
    last_report: float = 0.0
    has_reported: bool = False
    state: Literal["starting", "ready", "draining", "lost"] = "starting"
    listed: bool = True  # in the bootstrap service's last answer
    # This is the worker's latest report.
    report: Report = field(default_factory=lambda: Report(draining=False, missing=[], metrics={}))
    # Each of this router's sequences on the worker counts as this many tokens of load.
    loads: dict[str, int] = field(default_factory=dict)
    other_load: int = 0  # from other routers, according to the last report
    last_chosen: int = 0  # the number of the latest attempt that was placed here
    trial: Trial = field(default_factory=Trial)  # the worker's latest notice to this router
    # The router guesses what the worker has cached from what the worker was sent lately.
    _prefixes: LRU[bytes, None] = field(default_factory=LRU)

    @property
    def num_sequences(self) -> int:
        return len(self.loads) + self.report.num_other_sequences

    @property
    def load(self) -> int:
        return sum(self.loads.values()) + self.other_load

    def runs(self, generation: WeightGeneration) -> bool:
        has_weights = generation.weights_id in self.report.weights_ids
        return has_weights and self.info.started_with.differs_only_in_weights(generation)

    def take_report(self, report: Report) -> None:
        # The bootstrap service may have listed a switch that never reached the worker.
        if not self.has_reported or report.num_switches > self.info.num_switches:
            self.info = replace(self.info, role=report.role, num_switches=report.num_switches)
        self.state = "draining" if report.draining else "ready"
        has_newer_weights = report.weights_ids[-1:] != self.report.weights_ids[-1:]
        if report.flush_id or has_newer_weights:
            self._prefixes.clear()
        self.report = report
        self.has_reported = True
        self.last_report = self.last_heard
        self.capacity = self.info.context_length if report.capacity is None else report.capacity
        if self.info.role == "decode":
            self.other_load = report.num_other_sequences * _DECODE_LOAD
        else:  # a prefill worker does not know which router's requests its grants are for
            self.other_load = max(0, report.num_prefill_tokens - sum(self.loads.values()))

    def num_uncached_tokens(self, keys: PrefixKeys) -> int:
        """A prefix is forgotten after its continuations, so bisection finds the first gap."""
        num_cached = bisect_left(keys.prompt, True, key=self._lacks)
        if num_cached == len(keys.prompt):
            num_cached += bisect_left(keys.answer, True, key=self._lacks)
        return (len(keys.prompt) + len(keys.answer) - num_cached) * _BLOCK_TOKENS

    def _lacks(self, key: bytes) -> bool:
        return key not in self._prefixes

    def remember(self, keys: list[bytes]) -> None:
        for key in reversed(keys):
            self._prefixes.use(key, None)
        while len(self._prefixes) > self.info.pool_tokens // _BLOCK_TOKENS:
            self._prefixes.evict()

    def assign(self, sequence_id: str, keys: PrefixKeys, turn: int) -> None:
        prefill_load = _BLOCK_TOKENS + self.num_uncached_tokens(keys)
        self.loads[sequence_id] = prefill_load if self.info.role == "prefill" else _DECODE_LOAD
        self.last_chosen = turn


class _Cost(NamedTuple):
    """Costs compare field by field, in this order."""

    is_full: bool
    is_crowded: bool
    num_tokens: int
    last_chosen: int


def best_first(workers: list[RemoteWorker], keys: PrefixKeys) -> list[RemoteWorker]:
    """Sorts workers by the work that each has already, plus what it lacks of this prompt.

    Workers with equal costs take turns.

    A long cached prefix would outweigh any number of running sequences, though each of those slows
    every step. So a decode worker that has well over the least loaded one's share comes last,
    whatever it has cached.
    """
    fewest = min((worker.num_sequences for worker in workers), default=0)
    crowded_above = _CROWDED_RATIO * fewest + _CROWDED_SLACK

    def cost(worker: RemoteWorker) -> _Cost:
        is_full = worker.num_sequences >= worker.info.max_running
        is_crowded = worker.info.role == "decode" and worker.num_sequences > crowded_above
        num_tokens = worker.load + worker.num_uncached_tokens(keys)
        return _Cost(is_full, is_crowded, num_tokens, worker.last_chosen)

    return sorted(workers, key=cost)
