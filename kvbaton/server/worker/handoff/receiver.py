"""Grants pages to a prefill worker, and checks them as they land. It does no I/O."""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from kvbaton.engine.scheduler.sequence import Sequence
from kvbaton.server.protocol.messages import (
    Gone,
    Grant,
    GrantClosed,
    GrantPoll,
    GrantsInProgress,
    PagesWritten,
    Peer,
    Suspect,
    checksum_labels,
)
from kvbaton.server.protocol.timeouts import LATE_WRITE_WINDOW_S
from kvbaton.server.worker.commands import TakeChecksums
from kvbaton.server.worker.events import ChecksumsDone
from kvbaton.server.worker.state import WorkerState


class PrefillChoices(NamedTuple):
    salt: str
    peers: list[Peer]  # in order of preference. A worker whose hand-off fails is removed
    trace_context: str
    always_hand_off: bool
    suspect: Suspect | None


@dataclass
class InboundTransfer:
    grant_id: int
    peer: Peer
    seq: Sequence | None  # None once abandoned, which puts `pages` in quarantine
    pages: deque[int]  # not yet written and checked, in order. The transfer holds them
    last_heard: float
    counts_cache_hits: bool  # true only for a sequence's first transfer
    abandoned_at: float = 0.0
    acknowledged: bool = False  # the prefill worker has said that it has the grant
    # After a failure, that prefill worker gets no new grant until these pages leave quarantine.
    failed: bool = False
    refused_at: float | None = None  # since then, the writer's ports have refused connections
    # This is set once the writer has ended, while its bytes may still be on the wire.
    release_at: float | None = None
    verifying: PagesWritten | None = None  # the pages whose checksums are being taken
    # These messages wait until those checksums have been taken.
    inbox: deque[PagesWritten | GrantClosed | Gone] = field(default_factory=deque)


class PageReceiver:
    """Gets a sequence's missing pages from a prefill worker.

    Then the sequence runs, and computes whatever is still missing.

        decode                                 prefill
           | -- Grant: tokens, and our pages ---> |
           | <~~ one-sided writes ~~~~~~~~~~~~~~~ |    for each chunk
           | <-- PagesWritten: their checksums -- |
           | <-- GrantClosed -------------------- |

    A write cannot be cancelled. So when a transfer is abandoned, its unwritten pages stay held, in
    *quarantine*, until the writer closes the grant or is proved gone. The sequence does not wait:
    it starts again on other pages.

    A firewall can refuse connections to a live writer. So a refusal proves the writer gone only
    once the bootstrap service has lost it too.
    """

    def __init__(self, state: WorkerState, on_prefill_death: Callable[[Sequence, str], None]) -> None:
        self._state = state
        self._scheduler = state.scheduler
        self._on_prefill_death = on_prefill_death
        self._grant_ids = itertools.count(1)
        self.choices: dict[Sequence, PrefillChoices] = {}
        self.transfers: dict[int, InboundTransfer] = {}
        # A sequence's next output names the prefill worker that it has had pages from.
        self.sources: dict[Sequence, str] = {}
        self.dead_links: set[str] = set()  # the prefill workers whose latest hand-off failed

    def num_quarantined(self, for_at_least_s: float = 0.0) -> int:
        cutoff = self._state.now - for_at_least_s
        abandoned = (transfer for transfer in self.transfers.values() if not transfer.seq)
        return sum(len(transfer.pages) for transfer in abandoned if transfer.abandoned_at <= cutoff)

    @property
    def awaits_pages(self) -> bool:
        return any(transfer.seq for transfer in self.transfers.values())

    @property
    def doubted_ids(self) -> list[str]:
        """Names the prefill workers that the bootstrap service should be asked about."""
        transfers = self.transfers.values()
        refusing = (transfer.peer.id for transfer in transfers if transfer.refused_at is not None)
        return sorted(self.dead_links.union(refusing))

    def begin(self, seq: Sequence) -> None:
        """Grants the missing pages to the next prefill worker, or else starts the sequence here."""
        choices = self.choices.get(seq)
        if choices is None or not self._should_hand_off(seq, choices):
            return self._scheduler.start(seq)
        is_first_transfer = seq.recompute_below == 0
        # From here on, any prompt token that we compute is a fallback.
        seq.recompute_below = seq.num_cacheable
        failing = {transfer.peer for transfer in self.transfers.values() if transfer.failed}
        peer = next((peer for peer in choices.peers if peer not in failing), None)
        if peer is None:
            return self._scheduler.start(seq)
        self._grant(seq, peer, choices, is_first_transfer)

    def drop(self, seq: Sequence) -> None:
        self.choices.pop(seq, None)
        self.sources.pop(seq, None)
        for transfer in list(self.transfers.values()):
            if transfer.seq is seq:
                self._abandon(transfer)

    def abandon_all(self) -> None:
        """Abandons every transfer.

        The sequences compute the rest here, unless their routers move them first.
        """
        for transfer in list(self.transfers.values()):
            if seq := transfer.seq:
                self._abandon(transfer)
                self._scheduler.requeue(seq)

    def on_progress(self, sender: str, message: GrantsInProgress) -> None:
        for grant_id in message.grant_ids:
            if transfer := self._find(sender, grant_id):
                transfer.last_heard = self._state.now
                transfer.acknowledged = True

    def on_grant_message(self, sender: str, message: PagesWritten | GrantClosed) -> None:
        if transfer := self._find(sender, message.grant_id):
            transfer.last_heard = self._state.now
            transfer.inbox.append(message)
            self._read_inbox(transfer)

    def on_peer_gone(self, sender: str) -> None:
        for transfer in list(self.transfers.values()):
            if transfer.peer.id == sender:
                transfer.inbox.append(Gone())
                self._read_inbox(transfer)

    def on_peers_lost(self, ids: list[str]) -> None:
        """Notes that the bootstrap service has lost these workers."""
        self.dead_links.difference_update(ids)
        for transfer in self.transfers.values():
            if transfer.peer.id not in ids:
                continue
            if transfer.refused_at is not None and transfer.release_at is None:
                transfer.release_at = transfer.refused_at + LATE_WRITE_WINDOW_S

    def on_checksums(self, event: ChecksumsDone) -> None:
        transfer = self.transfers[event.grant_id]
        written = transfer.verifying
        transfer.verifying = None
        assert written is not None
        if transfer.seq:
            self._take_pages(transfer, transfer.seq, event.checksums, written.checksums)
        self._read_inbox(transfer)

    def tick(self) -> None:
        now = self._state.now
        polls: defaultdict[Peer, GrantPoll] = defaultdict(lambda: GrantPoll([], []))
        for transfer in list(self.transfers.values()):
            if transfer.release_at is not None:
                if now >= transfer.release_at:
                    self._close(transfer)
                continue
            if now - transfer.last_heard > self._state.peer_timeout_s:
                self._fail(transfer)
            poll = polls[transfer.peer]
            if transfer.seq:
                poll.wanted.append(transfer.grant_id)
            else:
                poll.cancelled.append(transfer.grant_id)
        for peer, poll in polls.items():
            self._state.send(peer, poll)

    def _should_hand_off(self, seq: Sequence, choices: PrefillChoices) -> bool:
        if self._state.role != "decode":  # a prefill worker that awaited pages would refuse grants
            return False
        if not choices.peers or seq.needs_prompt_logprobs:
            return False
        threshold = 0 if choices.always_hand_off else self._state.local_prefill_threshold
        return seq.num_reusable - seq.num_computed > threshold

    def _find(self, sender: str, grant_id: int) -> InboundTransfer | None:
        transfer = self.transfers.get(grant_id)
        return transfer if transfer and transfer.peer.id == sender else None

    def _grant(
        self,
        seq: Sequence,
        peer: Peer,
        choices: PrefillChoices,
        counts_cache_hits: bool,
    ) -> None:
        state = self._state
        grant_id = next(self._grant_ids)
        pages = seq.pages[seq.next_page_index : seq.num_pages_for(seq.num_reusable)]
        for page in pages:
            self._scheduler.allocator.hold(page)
        transfer = InboundTransfer(grant_id, peer, seq, deque(pages), state.now, counts_cache_hits)
        self.transfers[grant_id] = transfer
        grant = Grant(
            grant_id=grant_id,
            tokens=list(seq.tokens),
            salt=choices.salt,
            first_page_index=seq.next_page_index,
            pages=pages,
            descriptor=state.descriptor,
            weights_id=seq.weights_id,
            trace_context=choices.trace_context,
            suspect=choices.suspect,
        )
        state.send(peer, grant)
        state.end_queue_time(seq)

    def _read_inbox(self, transfer: InboundTransfer) -> None:
        """Handles the messages in order, so that pages which landed before a failure are kept."""
        while transfer.inbox and not transfer.verifying and transfer.grant_id in self.transfers:
            match transfer.inbox.popleft():
                case _ if transfer.release_at is not None:
                    pass  # the transfer has already ended
                case PagesWritten() as written if transfer.seq:
                    self._verify(transfer, transfer.seq, written)
                case GrantClosed(clean=True):
                    self._close(transfer)
                case GrantClosed(clean=False):
                    transfer.release_at = self._state.now + LATE_WRITE_WINDOW_S
                    self._fail(transfer)
                case Gone() if transfer.refused_at is None:
                    seq = transfer.seq
                    transfer.refused_at = self._state.now
                    self._fail(transfer)
                    if seq and transfer.acknowledged:
                        self._on_prefill_death(seq, transfer.peer.id)

    def _verify(self, transfer: InboundTransfer, seq: Sequence, written: PagesWritten) -> None:
        first = written.first_page_index
        count = len(written.checksums)
        # A gap means that an earlier message was lost.
        if first != seq.next_page_index or count > len(transfer.pages):
            return self._fail(transfer)
        if not transfer.counts_cache_hits:
            written.counts.cached_tokens = 0
        seq.counts.add(written.counts)
        transfer.verifying = written
        pages = list(itertools.islice(transfer.pages, count))
        labels = checksum_labels(seq.weights_id, transfer.grant_id, range(first, first + count))
        self._state.commands.append(TakeChecksums(transfer.grant_id, pages, labels, written.boundaries))

    def _take_pages(
        self,
        transfer: InboundTransfer,
        seq: Sequence,
        found: list[int | None],
        expected: list[int],
    ) -> None:
        counters = self._state.counters
        for ours, theirs in zip(found, expected, strict=True):
            counters["kv_transfer_bytes_total"] += self._state.page_bytes
            if ours != theirs:
                counters["kv_checksum_failures_total"] += 1
                return self._fail(transfer)
            self._scheduler.allocator.release(transfer.pages.popleft())
            self.sources[seq] = transfer.peer.id
            self.dead_links.discard(transfer.peer.id)
            seq.counts.transferred_tokens += self._scheduler.page_filled(seq)
        if not transfer.pages:
            self._close(transfer)

    def _close(self, transfer: InboundTransfer) -> None:
        """Releases the pages of a transfer, once nothing can write them any more."""
        del self.transfers[transfer.grant_id]
        for page in transfer.pages:
            self._scheduler.allocator.release(page)
        if transfer.seq:
            if transfer.pages:  # the prefill worker gave up
                self._count_failure(transfer, transfer.seq)
            self.begin(transfer.seq)

    def _fail(self, transfer: InboundTransfer) -> None:
        """The sequence moves on, without the pages that this writer may still touch."""
        self.dead_links.add(transfer.peer.id)
        transfer.failed = True
        if seq := transfer.seq:
            self._count_failure(transfer, seq)
            self._abandon(transfer)
            self._scheduler.requeue(seq)

    def _count_failure(self, transfer: InboundTransfer, seq: Sequence) -> None:
        self._state.counters["kv_transfer_failures_total"] += 1
        self.choices[seq].peers.remove(transfer.peer)

    def _abandon(self, transfer: InboundTransfer) -> None:
        transfer.seq = None
        transfer.abandoned_at = self._state.now
        if transfer.release_at is None:
            self._state.send(transfer.peer, GrantPoll(wanted=[], cancelled=[transfer.grant_id]))
