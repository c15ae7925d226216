"""Fills an admitted sequence's pages from wherever there are copies: the host tier, the store, a prefill worker.

A copy holds the pages that it has yet to fill. When it is abandoned those stay held, in quarantine, until its
writer says that it has finished or is proved gone; the sequence starts again on other pages.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice

from kvbaton.engine.sequence import Sequence
from kvbaton.server.protocol.messages import PATIENCE, SETTLE, Ask, Closed, Grant, Peer, Working, Written, page_label
from kvbaton.server.worker.events import EndLoad, Load, Send
from kvbaton.server.worker.state import Site

_TIER_PATIENCE = 1.0  # for each page


@dataclass
class Sources:
    salt: str = ""
    prefills: list[Peer] = field(default_factory=list)  # those that have not failed this sequence
    tiers: list[str] = field(default_factory=list)  # those not yet tried since it was admitted


@dataclass
class Copy:
    number: int
    source: Peer | str
    seq: Sequence | None  # None once abandoned
    pages: deque[int]
    heard: float
    first_pass: bool  # whether what the source had cached counts as a cache hit
    answered: bool = False
    suspect: bool = False  # the writer failed, so it gets no new grant while this is in quarantine
    free_at: float | None = None


class Fetcher:
    def __init__(self, site: Site, on_kill: Callable[[Sequence], None]) -> None:
        self.site, self.scheduler, self._on_kill = site, site.scheduler, on_kill
        self.sources: dict[Sequence, Sources] = {}
        self.copies: dict[int, Copy] = {}
        self._number = 0

    @property
    def quarantined(self) -> int:
        return sum(len(copy.pages) for copy in self.copies.values() if copy.seq is None)

    @property
    def expecting(self) -> bool:
        return any(isinstance(copy.source, Peer) for copy in self.copies.values())

    def begin(self, seq: Sequence) -> None:
        tiers = [tier for tier in self.site.tiers if seq.shared or (tier == "host" and seq.owed)]
        self.sources.setdefault(seq, Sources()).tiers = tiers
        self._continue(seq)

    def drop(self, seq: Sequence) -> None:
        self.sources.pop(seq, None)
        for copy in [copy for copy in self.copies.values() if copy.seq is seq]:
            self._abandon(copy)

    def _continue(self, seq: Sequence) -> None:
        """Try the next source. When there is none, the sequence runs, and computes whatever is missing."""
        site, sources, first = self.site, self.sources[seq], seq.computed // seq.page_size
        missing = range(first, seq.pages_for(seq.reusable))
        if seq.computed < seq.reusable and sources.tiers:
            tier = sources.tiers.pop(0)
            if tier == "store":  # it has whole pages only
                missing = range(first, seq.reusable // seq.page_size)
            if not missing:
                return self._continue(seq)
            number = self._open(seq, tier, missing)
            return site.commands.append(Load(number, tier, [(seq.pages[i], seq.key(i)) for i in missing]))
        if seq.reusable - seq.computed > site.local_prefill_threshold and sources.prefills and not seq.unscored:
            suspects = {copy.source for copy in self.copies.values() if copy.suspect}
            peer = next((peer for peer in sources.prefills if peer not in suspects), None)
            if peer:
                number, targets = self._open(seq, peer, missing), seq.pages[first : missing.stop]
                grant = Grant(number, list(seq.tokens), sources.salt, first, targets, site.descriptor)
                site.commands.append(Send(peer, grant))
                site.dequeue(seq)
            seq.owed = seq.known
            if peer:
                return None
        return self.scheduler.start(seq)

    def _open(self, seq: Sequence, source: Peer | str, indices: range) -> int:
        self._number += 1
        pages = deque(seq.pages[index] for index in indices)
        for page in pages:
            self.scheduler.pages.hold(page)
        self.copies[self._number] = Copy(self._number, source, seq, pages, self.site.now, not seq.owed)
        return self._number

    def _close(self, copy: Copy) -> None:
        """Nothing can write its pages any more."""
        del self.copies[copy.number]
        if isinstance(copy.source, str):
            self.site.commands.append(EndLoad(copy.number))
        for page in copy.pages:
            self.scheduler.pages.release(page)
        if copy.seq:
            if copy.pages:
                self._blame(copy, copy.seq)
            self._continue(copy.seq)

    def _blame(self, copy: Copy, seq: Sequence) -> None:
        if isinstance(copy.source, str):
            self.site.counters[f"{copy.source}_misses_total"] += 1
        else:
            self.site.counters["kv_transfer_failures_total"] += 1
            self.sources[seq].prefills.remove(copy.source)

    def _abandon(self, copy: Copy) -> None:
        copy.seq = None
        if isinstance(copy.source, str):
            self._close(copy)
        elif copy.free_at is None:
            self.site.commands.append(Send(copy.source, Ask([], [copy.number])))

    def _fail(self, copy: Copy) -> None:
        """The sequence moves on, without the pages that this writer may still touch."""
        seq, copy.suspect = copy.seq, True
        if seq:
            self._blame(copy, seq)
            self._abandon(copy)
            self.scheduler.requeue(seq)

    def _arrived(self, copy: Copy, seq: Sequence) -> int:
        copy.heard = self.site.now
        self.scheduler.pages.release(copy.pages.popleft())
        return self.scheduler.filled(seq)

    def loaded(self, number: int, found: bool) -> None:
        if (copy := self.copies.get(number)) and copy.seq:
            if found:
                tokens = self._arrived(copy, copy.seq)
                copy.seq.counts.cached_tokens += tokens * copy.first_pass
                self.site.counters[f"{copy.source}_hits_total"] += 1
            if not (found and copy.pages):
                self._close(copy)

    def _granted(self, sender: str, number: int) -> Copy | None:
        copy = self.copies.get(number)
        return copy if copy and isinstance(copy.source, Peer) and copy.source.id == sender else None

    def working(self, sender: str, message: Working) -> None:
        for number in message.numbers:
            if copy := self._granted(sender, number):
                copy.heard, copy.answered = self.site.now, True

    def written(self, sender: str, message: Written) -> None:
        copy, site = self._granted(sender, message.number), self.site
        if copy is None or (seq := copy.seq) is None:
            return
        if message.first != seq.computed // seq.page_size or len(message.checksums) > len(copy.pages):
            return self._fail(copy)  # an earlier message was lost
        message.counts.cached_tokens *= copy.first_pass
        seq.counts.add(message.counts)
        labels = [page_label(site.root, copy.number, message.first + n) for n in range(len(message.checksums))]
        sums = site.checksums(list(islice(copy.pages, len(labels))), labels)
        for found, expected in zip(sums, message.checksums, strict=True):
            site.counters["kv_transfer_bytes_total"] += site.page_bytes
            if found != expected:
                site.counters["kv_checksum_failures_total"] += 1
                return self._fail(copy)
            seq.counts.transferred_tokens += self._arrived(copy, seq)
        if not copy.pages:
            self._close(copy)

    def closed(self, sender: str, message: Closed) -> None:
        if (copy := self._granted(sender, message.number)) and copy.free_at is None:
            if message.clean:
                self._close(copy)
            else:
                self._settle(copy)

    def gone(self, sender: str) -> None:
        for number in list(self.copies):
            if (copy := self._granted(sender, number)) and copy.free_at is None:
                seq = copy.seq
                self._settle(copy)
                if seq and copy.answered:
                    self._on_kill(seq)

    def _settle(self, copy: Copy) -> None:
        copy.free_at = self.site.now + SETTLE
        self._fail(copy)

    def tick(self) -> None:
        now = self.site.now
        for copy in list(self.copies.values()):
            if copy.free_at is not None:
                if now >= copy.free_at:
                    self._close(copy)
            elif isinstance(copy.source, str):
                if now - copy.heard > _TIER_PATIENCE:
                    self._close(copy)
            elif now - copy.heard > PATIENCE:
                self._fail(copy)
        asks: defaultdict[Peer, Ask] = defaultdict(lambda: Ask([], []))
        for copy in self.copies.values():
            if isinstance(copy.source, Peer) and copy.free_at is None:
                (asks[copy.source].wanted if copy.seq else asks[copy.source].cancelled).append(copy.number)
        self.site.commands += [Send(peer, ask) for peer, ask in asks.items()]
