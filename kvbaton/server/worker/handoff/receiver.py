"""Grants pages to another worker, and checks them as they land. It does no I/O."""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from kvbaton.engine.scheduler.sequence import Counts, Sequence
from kvbaton.server.protocol.messages import (
    Gone,
    Grant,
    GrantClosed,
    GrantPoll,
    GrantsInProgress,
    Holder,
    PagesWritten,
    Peer,
    checksum_labels,
)
from kvbaton.server.protocol.timeouts import FETCH_PEER_TIMEOUTS, LATE_WRITE_WINDOW_S
from kvbaton.server.worker.cache_contents import CacheContents
from kvbaton.server.worker.commands import TakeChecksums
from kvbaton.server.worker.events import ChecksumsDone
from kvbaton.server.worker.handoff.sources import FetchRates, PageSources
from kvbaton.server.worker.state import WorkerState

# One holder's fetches together have about this share of the pool at most. So a holder that freezes
# leaves the sequences room to go on, and is no reason for a restart.
_MAX_HOLDER_SHARE = 0.25


@dataclass
class InboundTransfer:
    grant: Grant
    peer: Peer
    seq: Sequence | None  # None once abandoned, which puts `pages` in quarantine
    pages: deque[int]  # not yet written and checked, in order. The transfer holds them
    began: float
    last_heard: float
    recompute_below: int  # the sequence's, before this transfer. Above 0, a page is no cache hit
    abandoned_at: float = 0.0
    acknowledged: bool = False  # the sender has said that it has the grant
    # After a failure, that sender gets no new grant until these pages leave quarantine.
    failed: bool = False
    refused_at: float | None = None  # since then, the writer's ports have refused connections
    # This is set once the writer has ended, while its bytes may still be on the wire.
    release_at: float | None = None
    verifying: PagesWritten | None = None  # the pages whose checksums are being taken
    # These messages wait until those checksums have been taken.
    inbox: deque[PagesWritten | GrantClosed | Gone] = field(default_factory=deque)

    @property
    def num_received(self) -> int:
        return len(self.grant.pages) - len(self.pages)


class PageReceiver:
    """Gets a sequence's missing pages from other workers.

    A decode worker asks a prefill worker for a hand-off. Any worker that would otherwise compute the
    pages first *fetches* what it can from the *holders*, which have them cached. Then the sequence
    runs, and computes whatever is still missing. Both are the same exchange:

        receiver                                       sender
           | -- Grant: tokens or keys, and our pages ---> |
           | <~~ one-sided writes ~~~~~~~~~~~~~~~~~~~~~~~ |    as often as it takes
           | <-- PagesWritten: their checksums ---------- |
           | <-- GrantClosed ---------------------------- |

    A write cannot be cancelled. So when a transfer is abandoned, its unwritten pages stay held, in
    *quarantine*, until the writer closes the grant or is proved gone. The sequence does not wait:
    it starts again on other pages.

    A firewall can refuse connections to a live writer. So a refusal proves the writer gone only
    once the bootstrap service has lost it too.
    """

    def __init__(
        self,
        state: WorkerState,
        contents: CacheContents,
        on_done: Callable[[Sequence], None],
        on_prefill_death: Callable[[Sequence, str], None],
    ) -> None:
        self._contents = contents
        self._on_done = on_done
        self._state = state
        self._scheduler = state.scheduler
        self._on_prefill_death = on_prefill_death
        self._grant_ids = itertools.count(1)
        self.rates = FetchRates()
        self.sources: dict[Sequence, PageSources] = {}
        self.transfers: dict[int, InboundTransfer] = {}
        # A sequence's next output names the prefill worker that it has had pages from.
        self.prefill_ids: dict[Sequence, str] = {}
        self.dead_links: set[str] = set()  # the prefill workers whose latest hand-off failed

    def num_quarantined(self, for_at_least_s: float = 0.0) -> int:
        cutoff = self._state.now - for_at_least_s
        abandoned = (transfer for transfer in self.transfers.values() if not transfer.seq)
        return sum(len(transfer.pages) for transfer in abandoned if transfer.abandoned_at <= cutoff)

    @property
    def awaits_hand_off(self) -> bool:
        return any(transfer.seq and not transfer.grant.is_fetch for transfer in self.transfers.values())

    @property
    def doubted_ids(self) -> list[str]:
        """Names the senders that the bootstrap service should be asked about."""
        transfers = self.transfers.values()
        refusing = (transfer.peer.id for transfer in transfers if transfer.refused_at is not None)
        return sorted(self.dead_links.union(refusing))

    def begin(self, seq: Sequence) -> None:
        """Grants the missing pages to the next worker that may supply them, or else calls `on_done`.

        A page that has some of the sequence's tokens is never granted, since the write might be cut short.
        """
        if seq.must_yield or seq.ends_in_partial_page or not (self._try_hand_off(seq) or self._try_fetch(seq)):
            self._on_done(seq)

    def interrupt(self, seq: Sequence) -> None:
        """Asks the sender to close the sequence's grant early, which needs no quarantine."""
        for transfer in self.transfers.values():
            if transfer.seq is seq:
                self._cancel(transfer)

    def drop(self, seq: Sequence) -> None:
        self.sources.pop(seq, None)
        self.prefill_ids.pop(seq, None)
        for transfer in list(self.transfers.values()):
            if transfer.seq is seq:
                self._abandon(transfer)

    def abandon_hand_offs(self) -> None:
        """Lets the sequences compute the rest here, unless their routers move them first."""
        for transfer in list(self.transfers.values()):
            if transfer.seq and not transfer.grant.is_fetch:
                self._go_on_without(transfer, transfer.seq)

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
        self.rates.tick(now)
        polls: defaultdict[Peer, GrantPoll] = defaultdict(lambda: GrantPoll([], []))
        for transfer in list(self.transfers.values()):
            if transfer.release_at is not None:
                if now >= transfer.release_at:
                    self._close(transfer)
                continue
            num_timeouts = FETCH_PEER_TIMEOUTS if transfer.grant.is_fetch else 1
            if now - transfer.last_heard > num_timeouts * self._state.peer_timeout_s:
                self._fail(transfer)
            poll = polls[transfer.peer]
            if transfer.seq and not transfer.seq.must_yield:
                poll.wanted.append(transfer.grant.grant_id)
            else:
                poll.cancelled.append(transfer.grant.grant_id)
        for peer, poll in polls.items():
            self._state.send(peer, poll)

    def _find(self, sender: str, grant_id: int) -> InboundTransfer | None:
        transfer = self.transfers.get(grant_id)
        return transfer if transfer and transfer.peer.id == sender else None

    def _failing_ids(self) -> set[str]:
        return {transfer.peer.id for transfer in self.transfers.values() if transfer.failed}

    def _try_hand_off(self, seq: Sequence) -> bool:
        """Asks the next prefill worker for all the missing pages, and returns whether there was one."""
        state = self._state
        sources = self.sources[seq]
        # A prefill worker that awaited a hand-off would refuse to make any.
        if state.role != "decode" or not sources.prefills or seq.needs_prompt_logprobs:
            return False
        threshold = 0 if sources.always_hand_off else state.local_prefill_threshold
        num_at_hand = self._contents.num_at_hand(seq)
        if seq.num_reusable - num_at_hand <= threshold:
            return False
        failing_ids = self._failing_ids()
        peer = next((peer for peer in sources.prefills if peer.id not in failing_ids), None)
        if peer:
            grant = self._new_grant(seq, stop=seq.num_pages_for(seq.num_reusable))
            grant.tokens = list(seq.tokens)
            grant.salt = sources.salt
            grant.suspect = sources.suspect
            grant.holders = sources.holders_for(seq, num_at_hand, failing_ids)
            if seq.shares_pages and num_at_hand:
                grant.holders.append(Holder(state.peer, num_at_hand))
            self._send_grant(seq, peer, grant)
            state.end_queue_time(seq)
        # From here on, any prompt token that we compute is a fallback.
        seq.recompute_below = seq.num_cacheable
        return peer is not None

    def _try_fetch(self, seq: Sequence) -> bool:
        """Asks the best holder for its pages, and returns whether there was one."""
        state = self._state
        sources = self.sources[seq]
        if not (sources.holders and state.fetches_pages and seq.shares_pages):
            return False
        for holder in sources.holders_for(seq, self._contents.num_at_hand(seq), self._failing_ids() | {state.peer.id}):
            if self.rates.computing_is_faster(holder.peer.id):
                state.counters["kv_fetches_skipped_total"] += 1
                continue
            stop = min(seq.num_pages_for(holder.num_tokens), seq.next_page_index + self._max_pages_from(holder.peer))
            grant = self._new_grant(seq, stop)
            grant.keys = [seq.page_key(index) for index in range(seq.next_page_index, stop)]
            if stop * seq.page_size > holder.num_tokens:
                grant.keys[-1] = seq.end_key(holder.num_tokens)
            self._send_grant(seq, holder.peer, grant)
            state.counters["kv_fetches_total"] += 1
            return True
        return False

    def _max_pages_from(self, holder: Peer) -> int:
        """Returns half of what is left of the holder's share, so that the next fetch gets some too."""
        transfers = self.transfers.values()
        num_granted = sum(len(each.pages) for each in transfers if each.grant.is_fetch and each.peer == holder)
        num_left = int(_MAX_HOLDER_SHARE * self._scheduler.config.num_pages) - num_granted
        return max(1, num_left // 2)

    def _new_grant(self, seq: Sequence, stop: int) -> Grant:
        """Returns what all grants have, for the sequence's missing pages before the index `stop`."""
        return Grant(
            grant_id=next(self._grant_ids),
            tokens=[],
            salt="",
            first_page_index=seq.next_page_index,
            pages=seq.pages[seq.next_page_index : stop],
            descriptor=self._state.descriptor,
            weights_id=seq.weights_id,
            trace_context=self.sources[seq].trace_context,
            priority=seq.priority,
        )

    def _send_grant(self, seq: Sequence, peer: Peer, grant: Grant) -> None:
        self._scheduler.allocator.hold_all(grant.pages)
        self.transfers[grant.grant_id] = InboundTransfer(
            grant,
            peer,
            seq,
            deque(grant.pages),
            began=self._state.now,
            last_heard=self._state.now,
            recompute_below=seq.recompute_below,
        )
        self._state.send(peer, grant)

    def _read_inbox(self, transfer: InboundTransfer) -> None:
        """Handles the messages in order, so that pages which landed before a failure are kept."""
        while transfer.inbox and not transfer.verifying and transfer.grant.grant_id in self.transfers:
            match transfer.inbox.popleft():
                case _ if transfer.release_at is not None:
                    pass  # the transfer has already ended
                case PagesWritten() as written if transfer.seq:
                    self._verify(transfer, transfer.seq, written)
                case GrantClosed(clean=True) as closed:
                    if transfer.seq and closed.counts:
                        transfer.seq.counts.add(closed.counts)
                    self._close(transfer)
                case GrantClosed(clean=False):
                    transfer.release_at = self._state.now + LATE_WRITE_WINDOW_S
                    self._fail(transfer)
                case Gone() if transfer.refused_at is None:
                    seq = transfer.seq
                    transfer.refused_at = self._state.now
                    self._fail(transfer)
                    if seq and transfer.acknowledged and not transfer.grant.is_fetch:
                        self._on_prefill_death(seq, transfer.peer.id)

    def _verify(self, transfer: InboundTransfer, seq: Sequence, written: PagesWritten) -> None:
        first = written.first_page_index
        count = len(written.checksums)
        # A gap means that an earlier message was lost.
        if first != seq.next_page_index or count > len(transfer.pages):
            return self._fail(transfer)
        self._add_counts(transfer, seq, written.counts)
        transfer.verifying = written
        grant_id = transfer.grant.grant_id
        pages = list(itertools.islice(transfer.pages, count))
        labels = checksum_labels(seq.weights_id, grant_id, range(first, first + count))
        self._state.commands.append(TakeChecksums(grant_id, pages, labels, written.boundaries))

    def _add_counts(self, transfer: InboundTransfer, seq: Sequence, counts: Counts) -> None:
        if transfer.recompute_below:
            counts.cached_tokens = 0
        if not (transfer.grant.is_fetch or transfer.num_received):
            # The sender accounts for the whole prompt, so our own loads would be counted twice.
            seq.counts.host_tier_tokens = 0
            seq.counts.store_tokens = 0
        seq.counts.add(counts)

    def _take_pages(
        self,
        transfer: InboundTransfer,
        seq: Sequence,
        found: list[int | None],
        expected: list[int],
    ) -> None:
        counters = self._state.counters
        for ours, theirs in zip(found, expected, strict=True):
            if not transfer.grant.is_fetch:
                counters["kv_transfer_bytes_total"] += self._state.page_bytes
            if ours != theirs:
                counters["kv_checksum_failures_total"] += 1
                return self._fail(transfer)
            key = transfer.grant.keys[transfer.num_received] if transfer.grant.is_fetch else b""
            self._scheduler.allocator.release(transfer.pages.popleft())
            num_tokens = self._scheduler.page_filled(seq, key)
            if transfer.grant.is_fetch:
                counters["kv_fetched_tokens_total"] += num_tokens
                seq.counts.fetched_tokens += num_tokens
                if not transfer.recompute_below:
                    seq.counts.cached_tokens += num_tokens
            else:
                self.prefill_ids[seq] = transfer.peer.id
                self.dead_links.discard(transfer.peer.id)
                seq.counts.transferred_tokens += num_tokens
        if not transfer.pages:
            self._close(transfer)

    def _close(self, transfer: InboundTransfer) -> None:
        """Releases the pages of a transfer, once nothing can write them any more."""
        state = self._state
        del self.transfers[transfer.grant.grant_id]
        for page in transfer.pages:
            self._scheduler.allocator.release(page)
        seq = transfer.seq
        if seq is None:
            return
        if transfer.grant.is_fetch:
            num_tokens = transfer.num_received * seq.page_size
            num_bytes = transfer.num_received * state.page_bytes
            self.rates.on_fetched(transfer.peer.id, num_tokens, num_bytes, transfer.began, state.now)
        if seq.must_yield:
            seq.recompute_below = transfer.recompute_below  # nothing has failed
        elif transfer.pages:  # the sender lacked them, or gave up
            self._strike(transfer, seq, fetch_counter="kv_fetch_misses_total")
        self.begin(seq)

    def _fail(self, transfer: InboundTransfer) -> None:
        transfer.failed = True
        if not transfer.grant.is_fetch:
            self.dead_links.add(transfer.peer.id)
        if seq := transfer.seq:
            self._strike(transfer, seq, fetch_counter="kv_fetch_failures_total")
            self._go_on_without(transfer, seq)

    def _strike(self, transfer: InboundTransfer, seq: Sequence, fetch_counter: str) -> None:
        """Counts a transfer that fell short, and never asks its sender the same for this sequence."""
        if transfer.grant.is_fetch:
            self._state.counters[fetch_counter] += 1
            self.sources[seq].strike_holder(transfer.peer.id)
        else:
            self._state.counters["kv_transfer_failures_total"] += 1
            self.sources[seq].strike_prefill(transfer.peer.id)

    def _go_on_without(self, transfer: InboundTransfer, seq: Sequence) -> None:
        """Lets the sequence start again, without the pages that this writer may still touch."""
        if transfer.acknowledged and not transfer.grant.is_fetch:
            # We shall not hear what the sender computed, so none of the rest can pass for cached.
            seq.counts.computed_spans += ((seq.num_computed, seq.num_cacheable),)
        self._abandon(transfer)
        self._scheduler.requeue(seq)

    def _abandon(self, transfer: InboundTransfer) -> None:
        transfer.seq = None
        transfer.abandoned_at = self._state.now
        if transfer.release_at is None:
            self._cancel(transfer)

    def _cancel(self, transfer: InboundTransfer) -> None:
        self._state.send(transfer.peer, GrantPoll(wanted=[], cancelled=[transfer.grant.grant_id]))
