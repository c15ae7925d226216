"""The prefill side of a hand-off: turn a grant into a sequence, and write its pages as they become ready."""

from collections.abc import Callable
from dataclasses import dataclass, field

from kvbaton.engine.sequence import Counts, Sequence
from kvbaton.server.protocol.messages import (
    PATIENCE,
    SETTLE,
    Ask,
    Closed,
    Grant,
    Message,
    Peer,
    Working,
    Written,
    page_label,
)
from kvbaton.server.worker.events import Send, Write, Wrote
from kvbaton.server.worker.state import Site

FIRST_WRITE, _LARGEST_WRITE = 16 << 20, 128 << 20
_WRITE_SECONDS = 0.05
_WRITE_PATIENCE = 3.5  # without any write to a peer finishing


def next_write(size: int, seconds: float) -> int:
    """Bytes, given the last write's. A slow link shows progress often, and a fast one seldom waits between writes."""
    return min(max(FIRST_WRITE, int(size * _WRITE_SECONDS / max(seconds, 1e-6))), _LARGEST_WRITE)


@dataclass
class Delivery:
    peer: str
    grant: Grant
    seq: Sequence | None  # None once cancelled
    next: int  # the position of the first page not yet written
    asked: float
    writing: list[int] = field(default_factory=list)  # held until the write is over
    write_bytes: int = FIRST_WRITE
    posted: float = 0.0
    progress: float = 0.0


class Sender:
    def __init__(self, site: Site, on_end: Callable[[Sequence], None]) -> None:
        self.site, self._on_end = site, on_end
        self.deliveries: dict[tuple[str, int], Delivery] = {}
        self._highest: dict[str, int] = {}  # a grant at or below this may already have been declared closed
        self._broken: dict[str, float] = {}  # when a write to each peer last failed

    def _send(self, peer: str, message: Message) -> None:
        self.site.commands.append(Send(Peer(peer), message))

    def _send_closed(self, peer: str, number: int) -> None:
        self._highest[peer] = max(number, self._highest.get(peer, 0))
        self._send(peer, Closed(number, clean=self.site.now >= self._broken.get(peer, -SETTLE) + SETTLE))

    def granted(self, peer: str, grant: Grant) -> None:
        site = self.site
        if (peer, grant.number) in self.deliveries:
            return
        if grant.number <= self._highest.get(peer, 0) or len(grant.tokens) - 1 > site.context:
            return self._send_closed(peer, grant.number)
        self._highest[peer] = grant.number
        seq = site.sequence(f"{peer}/{grant.number}", grant.tokens, len(grant.tokens), None, grant.salt)
        self.deliveries[peer, grant.number] = Delivery(peer, grant, seq, grant.first, site.now)
        site.scheduler.add(seq)
        self._send(peer, Working([grant.number]))

    def asked(self, peer: str, ask: Ask) -> None:
        working = []
        for number in ask.wanted + ask.cancelled:
            delivery = self.deliveries.get((peer, number))
            if delivery is None:
                self._send_closed(peer, number)
            elif number in ask.cancelled:
                self._cancel(delivery)
            elif delivery.seq:
                delivery.asked = self.site.now
                working.append(number)
        if working:
            self._send(peer, Working(working))

    def _cancel(self, delivery: Delivery) -> None:
        if delivery.seq:
            self._on_end(delivery.seq)
            delivery.seq = None
        if not delivery.writing:
            del self.deliveries[delivery.peer, delivery.grant.number]
            self._send_closed(delivery.peer, delivery.grant.number)

    def pump(self) -> None:
        """Each grant has at most one write in flight, so its pages land in order."""
        site = self.site
        for key, delivery in self.deliveries.items():
            seq, grant, start = delivery.seq, delivery.grant, delivery.next
            if seq is None or delivery.writing:
                continue
            ready = len(seq.pages) if seq.computed == seq.known else seq.computed // seq.page_size
            stop = min(ready, start + max(1, delivery.write_bytes // site.page_bytes))
            if stop > start:
                site.dequeue(seq)
                delivery.writing, delivery.posted, delivery.progress = seq.pages[start:stop], site.now, site.now
                for page in delivery.writing:
                    site.scheduler.pages.hold(page)
                targets = grant.pages[start - grant.first : stop - grant.first]
                labels = [page_label(site.root, grant.number, index) for index in range(start, stop)]
                site.commands.append(Write(key, grant.descriptor, delivery.writing, targets, labels))

    def wrote(self, event: Wrote) -> None:
        site, delivery = self.site, self.deliveries[event.grant]
        seq, grant, pages, delivery.writing = delivery.seq, delivery.grant, delivery.writing, []
        for page in pages:
            site.scheduler.pages.release(page)
        if event.checksums is None:
            site.counters["kv_transfer_failures_total"] += 1
            self._broken[delivery.peer] = site.now
            return self._cancel(delivery)
        site.counters["kv_sent_bytes_total"] += len(pages) * site.page_bytes
        for other in self.deliveries.values():
            if other.peer == delivery.peer:
                other.progress = site.now
        if seq:
            counts, seq.counts = seq.counts, Counts()
            site.counters["prefix_cache_hits_total"] += counts.cached_tokens
            if delivery.next == grant.first:  # decode has counted what it had itself
                counts.cached_tokens = max(0, counts.cached_tokens - grant.first * site.page_size)
            counts.transfer_ms = 1000 * (site.now - delivery.posted)
            self._send(delivery.peer, Written(grant.number, delivery.next, event.checksums, counts))
            delivery.next += len(pages)
            delivery.write_bytes = next_write(len(pages) * site.page_bytes, site.now - delivery.posted)
        if seq is None or delivery.next == grant.first + len(grant.pages):
            self._cancel(delivery)

    def tick(self) -> None:
        now = self.site.now
        for delivery in list(self.deliveries.values()):
            if now - delivery.asked > PATIENCE or (delivery.writing and now - delivery.progress > _WRITE_PATIENCE):
                self._cancel(delivery)
