"""What the parts of a worker's logic share."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from kvbaton.engine.scheduler import Scheduler
from kvbaton.engine.sequence import SamplingParams, Sequence, chain
from kvbaton.server.worker.events import Command


@dataclass
class Site:
    scheduler: Scheduler
    page_size: int
    page_bytes: int
    context: int
    root: bytes  # the fingerprint's digest
    descriptor: bytes  # how peers write to this pool
    checksums: Callable[[list[int], list[bytes]], list[int | None]]  # of pages in the pool, under their labels
    tiers: tuple[str, ...] = ()  # of "host" and "store"
    reuse: bool = True
    local_prefill_threshold: int = 0

    now: float = 0.0
    commands: list[Command] = field(default_factory=list)
    counters: Counter[str] = field(default_factory=Counter)
    queued: dict[Sequence, float] = field(default_factory=dict)  # since when nothing has been done for these

    def sequence(self, id: str, tokens: list[int], prompt: int, params: SamplingParams | None, salt: str) -> Sequence:
        """Without reuse a request has a root of its own, so it still finds its own pages after a retraction."""
        root = chain(self.root, salt.encode())
        root = root if self.reuse else chain(root, id.encode())
        seq = Sequence(id, tokens, prompt, params, root, self.page_size, self.reuse)
        self.queued[seq] = self.now
        self.counters["prefix_cache_queries_total"] += seq.known
        return seq

    def dequeue(self, seq: Sequence) -> None:
        seq.counts.queue_ms += 1000 * (self.now - self.queued.pop(seq, self.now))

    def remove(self, seq: Sequence) -> None:
        self.queued.pop(seq, None)
        self.scheduler.remove(seq)
