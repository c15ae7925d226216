"""The router's picture of each worker, and its choice among them."""

from bisect import bisect_left
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from msgspec.structs import replace

from kvbaton.engine.cache.keys import page_keys
from kvbaton.lru import LRU
from kvbaton.server.protocol.generations import WeightGeneration
from kvbaton.server.protocol.messages import Report, Trial, WorkerInfo

_BLOCK_TOKENS = 16  # prefixes are remembered in blocks of this size, whatever the workers' page size
_DECODE_LOAD = 256  # a decode worker is worth one more running sequence if it has this many more tokens of the prompt
_CROWDED_RATIO = 1.25
_CROWDED_SLACK = 2  # sequences


class PrefixKeys(NamedTuple):
    """The keys of a sequence's whole blocks. The choices of a prompt share the first list."""

    prompt: list[bytes]
    answer: list[bytes]


def block_keys(parent: bytes, tokens: list[int]) -> list[bytes]:
    """Returns the keys of the whole blocks before the last token, which no page holds."""
    num_cacheable = len(tokens) - 1
    whole_blocks = tokens[: num_cacheable - num_cacheable % _BLOCK_TOKENS]
    return list(page_keys(parent, whole_blocks, _BLOCK_TOKENS))


def answer_keys(start: bytes, prompt: list[int], prompt_keys: list[bytes], answer: list[int]) -> list[bytes]:
    """Returns the keys that follow the prompt's, whose chain begins with `start`."""
    parent = prompt_keys[-1] if prompt_keys else start
    return block_keys(parent, prompt[len(prompt_keys) * _BLOCK_TOKENS :] + answer)


@dataclass(eq=False)
class RemoteWorker:
    info: WorkerInfo
    last_heard: float
    capacity: int  # the longest sequence that it can hold now
    last_report: float = 0.0
    has_reported: bool = False
    state: Literal["starting", "ready", "draining", "lost"] = "starting"
    listed: bool = True  # in the bootstrap service's last answer
    report: Report = field(default_factory=lambda: Report(draining=False, missing=[], metrics={}))  # its latest
    loads: dict[str, int] = field(default_factory=dict)  # of each of this router's sequences on it, in tokens
    other_load: int = 0  # of other routers, as of its last report
    last_chosen: int = 0
    trial: Trial = field(default_factory=Trial)  # the latest that it has told this router of
    _prefixes: LRU[bytes, None] = field(default_factory=LRU)  # a guess at its cache: what it was sent lately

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
        # The bootstrap service may have listed it with a switch that never reached it.
        if not self.has_reported or report.num_switches > self.info.num_switches:
            self.info = replace(self.info, role=report.role, num_switches=report.num_switches)
        self.state = "draining" if report.draining else "ready"
        if report.flush_id or report.weights_ids[-1:] != self.report.weights_ids[-1:]:
            self._prefixes.clear()
        self.report = report
        self.has_reported = True
        self.last_report = self.last_heard
        self.capacity = self.info.context_length if report.capacity is None else report.capacity
        if self.info.role == "decode":
            self.other_load = report.num_other_sequences * _DECODE_LOAD
        else:  # it does not know whose its grants are
            self.other_load = max(0, report.num_prefill_tokens - sum(self.loads.values()))

    def num_uncached_tokens(self, keys: PrefixKeys) -> int:
        """A prefix is forgotten after its continuations, so the first block that is missing is found by bisection."""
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


def best_first(workers: list[RemoteWorker], keys: PrefixKeys) -> list[RemoteWorker]:
    """By the work that each has already, plus what it lacks of this prompt. Equals take turns.

    A long cached prefix would outweigh any number of running sequences, though each of those slows every step. So
    a decode worker that has well over the least loaded one's share comes last, whatever it has cached.
    """
    fewest = min((worker.num_sequences for worker in workers), default=0)

    def cost(worker: RemoteWorker) -> tuple[bool, bool, int, int]:
        is_full = worker.num_sequences >= worker.info.max_running
        is_crowded = worker.info.role == "decode" and worker.num_sequences > _CROWDED_RATIO * fewest + _CROWDED_SLACK
        return is_full, is_crowded, worker.load + worker.num_uncached_tokens(keys), worker.last_chosen

    return sorted(workers, key=cost)
