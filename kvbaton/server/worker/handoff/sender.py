"""Writes the pages of a peer's grants, as they are computed or found. It does no I/O."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from operator import xor

from kvbaton.engine.cache.layout import ALIGNMENT
from kvbaton.engine.scheduler.sequence import Counts, Sequence, SequenceStatus
from kvbaton.rounding import cdiv, round_up
from kvbaton.server.protocol.messages import (
    Grant,
    GrantClosed,
    GrantPoll,
    GrantsInProgress,
    PagesWritten,
    Peer,
    checksum_labels,
)
from kvbaton.server.protocol.rank_messages import PagePart
from kvbaton.server.protocol.timeouts import LATE_WRITE_WINDOW_S, WRITE_STALL_TIMEOUT_S
from kvbaton.server.worker.cache_contents import CacheContents
from kvbaton.server.worker.commands import WritePages
from kvbaton.server.worker.events import WriteDone
from kvbaton.server.worker.state import MAX_QUARANTINED_SHARE, WorkerState
from kvbaton.server.worker.tier_loader import TierLoader

MIN_WRITE_BYTES = 16 << 20  # whatever its size, a write costs about 0.7 ms of posting and waking
_MAX_WRITE_BYTES = 128 << 20
_TARGET_WRITE_S = 0.05


def next_write_bytes(last_bytes: int, last_seconds: float) -> int:
    """Sizes writes so that a slow link shows progress often, and a fast one seldom waits."""
    at_that_speed = int(last_bytes * _TARGET_WRITE_S / max(last_seconds, 1e-6))
    return min(max(MIN_WRITE_BYTES, at_that_speed), _MAX_WRITE_BYTES)


@dataclass
class OutboundTransfer:
    peer_id: str
    grant: Grant
    seq: Sequence | None  # it computes a hand-off's pages, until the transfer has ended
    next_page_index: int  # the first page that is not yet written
    began: float
    last_polled: float
    pages_in_flight: list[int] = field(default_factory=list)  # held until their write is over
    write_bytes: int = MIN_WRITE_BYTES
    part: PagePart = field(init=False)  # of those pages, that the latest write has
    unannounced: PagesWritten | None = None  # has what the writes of the next page have come to, if it takes several
    first_write_began: float | None = None
    write_began: float = 0.0
    # At this time the write in flight began, or any write to this peer last finished.
    last_progress: float = 0.0
    is_restoring: bool = False  # a fetch's next pages are on their way from the host tier
    ended_at: float | None = None  # an ended transfer lasts for as long as its write in flight
    last_counts: Counts | None = None  # what its sequence had not reported by then

    @property
    def has_ended(self) -> bool:
        return self.ended_at is not None

    @property
    def num_written(self) -> int:
        return self.next_page_index - self.grant.first_page_index


class PageSender:
    """Serves the grants of hand-offs and of fetches, which differ only in where the pages come from.

    A hand-off becomes an ordinary sequence that never samples. Its pages go out while later ones are
    computed.

    A fetch has no sequence. It never waits for a sequence slot, for room or for another worker, so
    fetches cannot be part of a deadlock. It looks its pages up by key, one write's worth at a time.

    `GrantClosed` promises that a grant's pages will never be written again, and the receiver frees
    them on that promise. So the message is sent only with no write in flight, and a grant that
    arrives after its own `GrantClosed` is refused.

    A page that is too large for one write goes in parts, so that a slow link still shows progress.

    A write to a frozen receiver may never end. The pages that it reads then stay held, in quarantine.
    """

    def __init__(
        self,
        state: WorkerState,
        contents: CacheContents,
        tier_loader: TierLoader,
        remove_sequence: Callable[[Sequence], None],
    ) -> None:
        self._state = state
        self._scheduler = state.scheduler
        self._contents = contents
        self._tier_loader = tier_loader
        self._remove_sequence = remove_sequence
        self.transfers: dict[tuple[str, int], OutboundTransfer] = {}  # by peer and grant
        # A grant at or below this may already have been declared closed.
        self._highest_grant_id: dict[str, int] = {}
        self._late_writes_until: dict[str, float] = {}  # for each peer to which a write has failed

    @property
    def num_hand_offs(self) -> int:
        return sum(not transfer.grant.is_fetch for transfer in self.transfers.values())

    @property
    def num_tokens_to_compute(self) -> int:
        return sum(transfer.seq.num_missing for transfer in self.transfers.values() if transfer.seq)

    def num_quarantined(self, for_at_least_s: float = 0.0) -> int:
        cutoff = self._state.now - for_at_least_s
        pages: set[int] = set()  # grants may share a prefix
        for transfer in self.transfers.values():
            if transfer.ended_at is not None and transfer.ended_at <= cutoff:
                pages.update(transfer.pages_in_flight)
        return len(pages)

    def on_grant(self, peer_id: str, grant: Grant, awaits_hand_off: bool = False) -> Sequence | None:
        """Returns the new sequence of a hand-off, unless the grant is refused or known already.

        A worker that awaits a hand-off itself refuses to make one, or two workers that have just
        changed roles might wait for each other.
        """
        state = self._state
        if (peer_id, grant.grant_id) in self.transfers:
            return None
        is_stale = grant.grant_id <= self._highest_grant_id.get(peer_id, 0)
        fits = len(grant.tokens) - 1 <= state.context_length
        can_compute = fits and grant.weights_id in state.weights_ids and not awaits_hand_off
        if is_stale or not (grant.is_fetch or can_compute):
            self._send_closed(peer_id, grant.grant_id)
            return None
        self._highest_grant_id[peer_id] = grant.grant_id
        seq = None if grant.is_fetch else self._add_sequence(peer_id, grant)
        self.transfers[peer_id, grant.grant_id] = OutboundTransfer(
            peer_id,
            grant,
            seq,
            grant.first_page_index,
            began=state.now,
            last_polled=state.now,
        )
        state.send(Peer(peer_id), GrantsInProgress([grant.grant_id]))
        return seq

    def on_poll(self, peer_id: str, poll: GrantPoll) -> None:
        in_progress = []
        for grant_id in poll.wanted + poll.cancelled:
            transfer = self.transfers.get((peer_id, grant_id))
            if transfer is None:
                self._send_closed(peer_id, grant_id)
            elif grant_id in poll.cancelled:
                self._end(transfer)
            elif not transfer.has_ended:
                transfer.last_polled = self._state.now
                in_progress.append(grant_id)
        if in_progress:
            self._state.send(Peer(peer_id), GrantsInProgress(in_progress))

    def write_ready_pages(self) -> None:
        """Each grant has at most one write in flight, so its pages land in order."""
        for transfer in sorted(self.transfers.values(), key=lambda transfer: transfer.grant.priority):
            if transfer.pages_in_flight or transfer.is_restoring:
                continue
            if transfer.seq:
                self._write_computed(transfer, transfer.seq)
            elif not (self._write_cached(transfer) or self._restore(transfer)):
                self._end(transfer)

    def on_write_done(self, event: WriteDone) -> None:
        """A large page is held from its first part to its last, so all are of the same copy of it."""
        transfer = self.transfers[event.peer_id, event.grant_id]
        pages = transfer.pages_in_flight
        transfer.pages_in_flight = []
        self._count_write(transfer, len(pages), has_failed=event.checksums is None)
        if event.checksums is not None and not transfer.has_ended:
            self._on_written(transfer, event.checksums, list(event.boundaries))
            if transfer.unannounced:
                self._write(transfer, pages)
        self._scheduler.allocator.release_all(pages)
        if event.checksums is None or transfer.has_ended or transfer.num_written == len(transfer.grant.pages):
            self._end(transfer)

    def tick(self, capacity: int) -> None:
        """Closes grants that are stuck, exceed `capacity` tokens, or need weights that are gone.

        The receiver moves on.
        """
        now = self._state.now
        for transfer in list(self.transfers.values()):
            peer_is_silent = now - transfer.last_polled > self._state.peer_timeout_s
            has_stalled = now - transfer.last_progress > WRITE_STALL_TIMEOUT_S
            write_is_stuck = transfer.pages_in_flight and has_stalled
            seq = transfer.seq
            cannot_fit = seq and seq.status is SequenceStatus.WAITING and seq.room_needed > capacity
            lacks_weights = seq and seq.weights_id not in self._state.weights_ids
            if peer_is_silent or write_is_stuck or cannot_fit or lacks_weights:
                self._end(transfer)

    def _add_sequence(self, peer_id: str, grant: Grant) -> Sequence:
        seq = self._state.new_sequence(
            f"{peer_id}/{grant.grant_id}",
            grant.tokens,
            prompt_length=len(grant.tokens),
            params=None,
            weights_id=grant.weights_id,
            salt=grant.salt,
        )
        seq.priority = grant.priority
        self._scheduler.add(seq)
        return seq

    def _max_pages(self, transfer: OutboundTransfer) -> int:
        return max(1, transfer.write_bytes // self._state.page_bytes)

    def _next_part(self, transfer: OutboundTransfer) -> PagePart:
        """Divides what is left of the next page evenly, so that no write is much under or over its size."""
        page_bytes = self._state.page_bytes
        start = transfer.part.stop if transfer.unannounced else 0
        num_writes = max(1, round((page_bytes - start) / transfer.write_bytes))
        size = round_up(cdiv(page_bytes - start, num_writes), ALIGNMENT)
        return PagePart(start, min(start + size, page_bytes))

    def _write_computed(self, transfer: OutboundTransfer, seq: Sequence) -> None:
        # Once the prompt is complete, its partial last page is written too.
        is_complete = seq.num_computed == seq.num_cacheable
        num_ready = len(seq.pages) if is_complete else seq.next_page_index
        start = transfer.next_page_index
        stop = min(num_ready, start + self._max_pages(transfer))
        if start < stop:
            self._state.end_queue_time(seq)
            self._write_once_trimmed(transfer, seq.pages[start:stop])

    def _next_keys(self, transfer: OutboundTransfer) -> list[bytes]:
        start = transfer.num_written
        return transfer.grant.keys[start : start + self._max_pages(transfer)]

    def _write_cached(self, transfer: OutboundTransfer) -> bool:
        """Writes a fetch's next pages, and returns whether the pool had any."""
        pages = self._scheduler.allocator.find_run(self._next_keys(transfer))
        if allowed := pages[: self._num_pages_to_lend(transfer.peer_id)]:
            self._write_once_trimmed(transfer, allowed)
        return bool(pages)

    def _num_pages_to_lend(self, peer_id: str) -> int:
        """Keeps what a fetcher pins if it freezes below the share of the pool that would restart this worker."""
        fetches = (each for each in self.transfers.values() if each.grant.is_fetch and each.peer_id == peer_id)
        most = max(1, int(MAX_QUARANTINED_SHARE * self._scheduler.config.num_pages))
        return most - sum(len(fetch.pages_in_flight) for fetch in fetches)

    def _restore(self, transfer: OutboundTransfer) -> bool:
        """Begins to load a fetch's next pages from the host tier, and returns whether it could.

        A transport reads only the pool. Half of the pool's room is left for the worker's own sequences.
        """
        allocator = self._scheduler.allocator
        host_keys = self._contents.host_keys
        with_room = self._next_keys(transfer)[: cdiv(allocator.num_available, 2)]
        keys = list(takewhile(lambda key: key in host_keys and key not in allocator, with_room))
        if keys:
            transfer.is_restoring = True
            self._tier_loader.restore(keys, transfer.grant.priority, partial(self._on_restored, transfer))
        return bool(keys)

    def _on_restored(self, transfer: OutboundTransfer) -> None:
        transfer.is_restoring = False
        if not (transfer.has_ended or self._write_cached(transfer)):
            self._end(transfer)

    def _write_once_trimmed(self, transfer: OutboundTransfer, pages: list[int]) -> None:
        """Leaves an end that is still being trimmed for a later event, of which the end of the trim is one."""
        if pages[-1] in self._scheduler.ends.untrimmed:
            pages = pages[:-1]
        if pages:
            self._write(transfer, pages)

    def _write(self, transfer: OutboundTransfer, pages: list[int]) -> None:
        state = self._state
        grant = transfer.grant
        transfer.pages_in_flight = pages
        transfer.part = self._next_part(transfer)
        transfer.write_began = state.now
        transfer.last_progress = state.now
        transfer.first_write_began = transfer.first_write_began or state.now
        self._scheduler.allocator.hold_all(pages)
        indices = range(transfer.next_page_index, transfer.next_page_index + len(pages))
        write = WritePages(
            peer_id=transfer.peer_id,
            grant_id=grant.grant_id,
            descriptor=grant.descriptor,
            sources=pages,
            targets=[grant.pages[index - grant.first_page_index] for index in indices],
            labels=checksum_labels(grant.weights_id, grant.grant_id, indices),
            part=transfer.part,
        )
        state.commands.append(write)

    def _count_write(self, transfer: OutboundTransfer, num_pages: int, has_failed: bool) -> None:
        state = self._state
        is_hand_off = not transfer.grant.is_fetch  # a fetch is counted by its receiver alone
        if has_failed:
            if is_hand_off:
                state.counters["kv_transfer_failures_total"] += 1
            self._late_writes_until[transfer.peer_id] = state.now + LATE_WRITE_WINDOW_S
            return
        num_bytes = num_pages * len(transfer.part.offsets)
        if is_hand_off:
            state.counters["kv_sent_bytes_total"] += num_bytes
        for other in self.transfers.values():
            if other.peer_id == transfer.peer_id:
                other.last_progress = state.now
        transfer.write_bytes = next_write_bytes(num_bytes, state.now - transfer.write_began)

    def _on_written(self, transfer: OutboundTransfer, checksums: list[int], boundaries: list[int]) -> None:
        """Announces the pages of a write that has ended, unless it was not the last of a large page."""
        seconds = self._state.now - transfer.write_began
        counts = Counts(transfer_ms=1000 * seconds)
        if earlier := transfer.unannounced:
            checksums = list(map(xor, earlier.checksums, checksums))
            boundaries = earlier.boundaries + boundaries
            counts.add(earlier.counts)
        written = PagesWritten(transfer.grant.grant_id, transfer.next_page_index, checksums, counts, boundaries)
        if transfer.part.stop < self._state.page_bytes:
            transfer.unannounced = written
            return
        transfer.unannounced = None
        if transfer.seq:
            counts.add(self._take_counts(transfer, transfer.seq))
        self._state.send(Peer(transfer.peer_id), written)
        transfer.next_page_index += len(checksums)

    def _take_counts(self, transfer: OutboundTransfer, seq: Sequence) -> Counts:
        counts = seq.take_counts()
        self._state.counters["prefix_cache_hits_total"] += counts.cached_tokens
        if not transfer.num_written:  # the receiver has already counted the pages that it had
            num_on_receiver = transfer.grant.first_page_index * seq.page_size
            counts.cached_tokens = max(0, counts.cached_tokens - num_on_receiver)
        return counts

    def _end(self, transfer: OutboundTransfer) -> None:
        """Ends a transfer that is finished or given up.

        With a write in flight, `on_write_done` comes back here to close the grant.
        """
        if not transfer.has_ended:
            transfer.ended_at = self._state.now
            self._record_spans(transfer)
        if seq := transfer.seq:
            transfer.seq = None
            transfer.last_counts = Counts(computed_spans=seq.counts.computed_spans)
            self._remove_sequence(seq)
        if not transfer.pages_in_flight:
            del self.transfers[transfer.peer_id, transfer.grant.grant_id]
            self._send_closed(transfer.peer_id, transfer.grant.grant_id, transfer.last_counts)

    def _record_spans(self, transfer: OutboundTransfer) -> None:
        state = self._state
        grant = transfer.grant
        ended = "done" if transfer.num_written == len(grant.pages) else "unfinished"
        if not grant.is_fetch:
            state.record_span(
                "prefill",
                grant.trace_context,
                transfer.began,
                tokens=len(grant.tokens),
                ended=ended,
            )
        if transfer.first_write_began is not None:
            state.record_span(
                "fetch" if grant.is_fetch else "transfer",
                grant.trace_context,
                transfer.first_write_began,
                bytes=transfer.num_written * state.page_bytes,
                to=transfer.peer_id,
                ended=ended,
            )

    def _send_closed(self, peer_id: str, grant_id: int, counts: Counts | None = None) -> None:
        self._highest_grant_id[peer_id] = max(grant_id, self._highest_grant_id.get(peer_id, 0))
        clean = self._state.now >= self._late_writes_until.get(peer_id, 0.0)
        self._state.send(Peer(peer_id), GrantClosed(grant_id, clean, counts))
