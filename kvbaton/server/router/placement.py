"""Keeps the router's picture of each worker, and chooses among the workers."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from msgspec.structs import replace

from kvbaton.server.protocol.generations import WeightGeneration
from kvbaton.server.protocol.messages import Holder, MetricsReport, Report, Trial, WorkerInfo
from kvbaton.server.router.cache_index import CacheIndex, PrefixKeys
from kvbaton.server.router.loads import Load, Loads

_DECODE_LOAD = 256  # one running sequence counts as much as this many uncached prompt tokens
_MIN_PREFILL_LOAD = 16  # even a cached prompt has a last page to compute and send
# A decode worker is crowded if it has more than RATIO times the fewest sequences, plus SLACK.
_CROWDED_RATIO = 1.25
_CROWDED_SLACK = 2
# Each of these may cost a peer timeout before the next is tried.
_MAX_PREFILL_CHOICES = 2
_MAX_HOLDERS = 2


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
    # This router took a sequence off the worker at this time, and has had no figures from it since.
    stale_since: float | None = None
    loads: Loads = field(default_factory=Loads)
    other_load: int = 0  # from other routers, according to the last report
    last_chosen: int = 0  # the number of the latest attempt that was placed here
    trial: Trial = field(default_factory=Trial)  # the worker's latest notice to this router
    cache: CacheIndex = field(default_factory=CacheIndex)

    @property
    def is_live(self) -> bool:
        return self.state in ("ready", "draining")

    @property
    def num_sequences(self) -> int:
        return len(self.loads) + self.report.num_other_sequences

    @property
    def load(self) -> int:
        return self.loads.num_tokens + self.other_load

    def runs(self, generation: WeightGeneration) -> bool:
        has_weights = generation.weights_id in self.report.weights_ids
        return has_weights and self.info.started_with.differs_only_in_weights(generation)

    def take_report(self, report: Report) -> None:
        # The bootstrap service may have listed a switch that never reached the worker.
        if not self.has_reported or report.num_switches > self.info.num_switches:
            self.info = replace(self.info, role=report.role, num_switches=report.num_switches)
        self.state = "draining" if report.draining else "ready"
        self.cache.expect(report.cache_serial)
        self.report = report
        self.stale_since = None
        self.has_reported = True
        self.last_report = self.last_heard
        self.capacity = self.info.context_length if report.capacity is None else report.capacity
        if self.info.role == "decode":
            self.other_load = report.num_other_sequences * _DECODE_LOAD
        else:  # a prefill worker does not know which router's requests its grants are for
            self.other_load = max(0, report.num_prefill_tokens - self.loads.num_tokens)

    def take_metrics(self, message: MetricsReport) -> None:
        if message.num_switches == self.report.num_switches:
            self.report = replace(self.report, metrics=message.metrics)
            self.stale_since = None


class Placement(NamedTuple):
    worker: RemoteWorker  # a decode worker, or a prefill worker that only scores the prompt
    prefills: list[RemoteWorker]  # in order of preference
    holders: list[Holder]  # the longest first
    num_cached_tokens: int  # that the best of all the workers is expected to have


class Placer:
    """Chooses the workers for one sequence, by their loads and by what they have of its pages."""

    def __init__(self, workers: Iterable[RemoteWorker], keys: PrefixKeys, priority: int) -> None:
        self._keys = keys
        self._priority = priority
        live = [worker for worker in workers if worker.is_live]
        self._num_cached = {worker: worker.cache.num_tokens_of(keys) for worker in live}  # tokens
        self._num_expected = {worker: self._count_expected(worker) for worker in live}  # tokens

    def choose(self, candidates: list[RemoteWorker], prefills: list[RemoteWorker]) -> Placement:
        worker = self._best_first(candidates)[0]
        prefills = self._best_first(prefills)[:_MAX_PREFILL_CHOICES]
        return Placement(worker, prefills, self._holders_for(worker), max(self._num_expected.values()))

    def add_load(self, worker: RemoteWorker, sequence_id: str) -> None:
        num_tokens = _DECODE_LOAD
        if worker.info.role == "prefill":
            num_tokens = _MIN_PREFILL_LOAD + self._num_uncached_tokens(worker)
        worker.loads.add(sequence_id, Load(num_tokens, self._priority), self._keys.prompt)

    def _count_expected(self, worker: RemoteWorker) -> int:
        """Adds the pages of prompts that are on their way, so that a burst shares its prefix."""
        keys = self._keys.prompt.keys
        page_size = self._keys.prompt.page_size
        num_pages = self._num_cached[worker] // page_size
        for prompt in worker.loads.unreported_prompts:
            others = prompt.keys
            stop = min(len(keys), len(others))
            if num_pages < stop and keys[num_pages] == others[num_pages]:
                num_pages = _num_common_pages(keys, others)
        return max(self._num_cached[worker], num_pages * page_size)

    def _num_uncached_tokens(self, worker: RemoteWorker) -> int:
        return self._keys.num_tokens - self._num_expected[worker]

    def _best_first(self, workers: list[RemoteWorker]) -> list[RemoteWorker]:
        """Sorts workers by the work that each has already, plus what it lacks of this sequence.

        Workers with equal costs take turns.

        A long cached prefix would outweigh any number of running sequences, though each of those
        slows every step. So a decode worker that has well over the least loaded one's share comes
        last, whatever it has cached.
        """
        fewest = min((worker.num_sequences for worker in workers), default=0)
        crowded_above = _CROWDED_RATIO * fewest + _CROWDED_SLACK
        return sorted(workers, key=lambda worker: self._cost(worker, crowded_above))

    def _cost(self, worker: RemoteWorker, crowded_above: float) -> tuple[int, ...]:
        """Returns the worker's drawbacks, with the weightiest first."""
        info = worker.info
        num_sequences = worker.num_sequences
        less_urgent = worker.loads.less_urgent_than(self._priority)
        load = worker.load
        if info.role == "prefill":  # those prompts will wait for this one
            load -= less_urgent.num_tokens
        must_wait = num_sequences - less_urgent.num_sequences >= info.max_running  # even if it retracts those
        is_full = num_sequences >= info.max_running
        is_crowded = info.role == "decode" and num_sequences > crowded_above
        return must_wait, is_full, is_crowded, load + self._num_uncached_tokens(worker), worker.last_chosen

    def _holders_for(self, worker: RemoteWorker) -> list[Holder]:
        """Names the workers that have reported more of the sequence than this one has."""
        num_cached = self._num_cached
        holders = [other for other in num_cached if num_cached[other] > num_cached[worker]]
        holders.sort(key=lambda other: (-num_cached[other], other.num_sequences))
        return [Holder(holder.info.peer, num_cached[holder]) for holder in holders[:_MAX_HOLDERS]]


def _num_common_pages(keys: list[bytes], others: list[bytes]) -> int:
    """Keys are chained, so two lists that differ at one page differ at all the later ones."""
    indices = range(min(len(keys), len(others)))
    return bisect_left(indices, True, key=lambda index: keys[index] != others[index])
