"""Turns a grant into a sequence, and writes its pages as they become ready. It does no I/O."""

from collections.abc import Callable
from dataclasses import dataclass, field

from kvbaton.engine.scheduler.sequence import Sequence, SequenceStatus
from kvbaton.server.protocol.messages import (
    Grant,
    GrantClosed,
    GrantPoll,
    GrantsInProgress,
    PagesWritten,
    Peer,
    checksum_labels,
)
from kvbaton.server.protocol.timeouts import LATE_WRITE_WINDOW_S, WRITE_STALL_TIMEOUT_S
from kvbaton.server.worker.commands import WritePages
from kvbaton.server.worker.events import WriteDone
from kvbaton.server.worker.state import WorkerState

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
    seq: Sequence | None  # None once ended, while a write is still in flight
    next_page_index: int  # the first page that is not yet written
    began: float
    last_polled: float
    pages_in_flight: list[int] = field(default_factory=list)  # held until their write is over
    write_bytes: int = MIN_WRITE_BYTES
    first_write_began: float | None = None
    write_began: float = 0.0
    # At this time the write in flight began, or any write to this peer last finished.
    last_progress: float = 0.0
    ended_at: float = 0.0


class PageSender:
    """Each grant becomes an ordinary sequence that never samples.

    Its pages go out while later ones are computed.

    `GrantClosed` promises that a grant's pages will never be written again, and decode frees them
    on that promise. So the message is sent only with no write in flight, and a grant that arrives
    after its own `GrantClosed` is refused.

    A write to a frozen decode worker may never end. The pages that it reads then stay held, in
    quarantine.
    """

    def __init__(self, state: WorkerState, remove_sequence: Callable[[Sequence], None]) -> None:
        self._state = state
        self._scheduler = state.scheduler
        self._remove_sequence = remove_sequence
        self.transfers: dict[tuple[str, int], OutboundTransfer] = {}  # by peer and grant
        # A grant at or below this may already have been declared closed.
        self._highest_grant_id: dict[str, int] = {}
        self._late_writes_until: dict[str, float] = {}  # for each peer to which a write has failed

    @property
    def num_tokens_to_compute(self) -> int:
        return sum(transfer.seq.num_missing for transfer in self.transfers.values() if transfer.seq)

    def num_quarantined(self, for_at_least_s: float = 0.0) -> int:
        cutoff = self._state.now - for_at_least_s
        pages: set[int] = set()  # grants may share a prefix
        for transfer in self.transfers.values():
            if not transfer.seq and transfer.ended_at <= cutoff:
                pages.update(transfer.pages_in_flight)
        return len(pages)

    def on_grant(self, peer_id: str, grant: Grant, awaits_pages: bool = False) -> Sequence | None:
        """Returns the grant's new sequence, unless the grant is refused or known already.

        A worker that awaits pages itself refuses, or two workers that have just changed roles might
        wait for each other.
        """
        state = self._state
        if (peer_id, grant.grant_id) in self.transfers:
            return None
        is_stale = grant.grant_id <= self._highest_grant_id.get(peer_id, 0)
        is_too_long = len(grant.tokens) - 1 > state.context_length
        if is_stale or is_too_long or awaits_pages or grant.weights_id not in state.weights_ids:
            self._send_closed(peer_id, grant.grant_id)
            return None
        self._highest_grant_id[peer_id] = grant.grant_id
        id = f"{peer_id}/{grant.grant_id}"
        seq = state.new_sequence(
            id,
            grant.tokens,
            prompt_length=len(grant.tokens),
            params=None,
            weights_id=grant.weights_id,
            salt=grant.salt,
        )
        self.transfers[peer_id, grant.grant_id] = OutboundTransfer(
            peer_id,
            grant,
            seq,
            grant.first_page_index,
            began=state.now,
            last_polled=state.now,
        )
        self._scheduler.add(seq)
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
            elif transfer.seq:
                transfer.last_polled = self._state.now
                in_progress.append(grant_id)
        if in_progress:
            self._state.send(Peer(peer_id), GrantsInProgress(in_progress))

    def write_ready_pages(self) -> None:
        """Each grant has at most one write in flight, so its pages land in order."""
        for transfer in self.transfers.values():
            seq = transfer.seq
            if seq is None or transfer.pages_in_flight:
                continue
            # Once the prompt is complete, its partial last page is written too.
            is_complete = seq.num_computed == seq.num_cacheable
            num_ready = len(seq.pages) if is_complete else seq.next_page_index
            max_pages = max(1, transfer.write_bytes // self._state.page_bytes)
            start = transfer.next_page_index
            stop = min(num_ready, start + max_pages)
            if start < stop:
                self._write(transfer, seq, range(start, stop))

    def on_write_done(self, event: WriteDone) -> None:
        state = self._state
        transfer = self.transfers[event.peer_id, event.grant_id]
        pages = transfer.pages_in_flight
        transfer.pages_in_flight = []
        for page in pages:
            self._scheduler.allocator.release(page)
        if event.checksums is None:
            state.counters["kv_transfer_failures_total"] += 1
            self._late_writes_until[transfer.peer_id] = state.now + LATE_WRITE_WINDOW_S
            return self._end(transfer)
        num_bytes = len(pages) * state.page_bytes
        state.counters["kv_sent_bytes_total"] += num_bytes
        for other in self.transfers.values():
            if other.peer_id == transfer.peer_id:
                other.last_progress = state.now
        if transfer.seq is None:
            return self._end(transfer)
        self._announce(transfer, transfer.seq, event.checksums, list(event.boundaries))
        transfer.next_page_index += len(pages)
        transfer.write_bytes = next_write_bytes(num_bytes, state.now - transfer.write_began)
        if transfer.next_page_index == transfer.grant.first_page_index + len(transfer.grant.pages):
            self._end(transfer)

    def tick(self, capacity: int) -> None:
        """Closes grants that are stuck, exceed `capacity` tokens, or need weights that are gone.

        Decode moves on.
        """
        now = self._state.now
        for transfer in list(self.transfers.values()):
            peer_is_silent = now - transfer.last_polled > self._state.peer_timeout_s
            has_stalled = now - transfer.last_progress > WRITE_STALL_TIMEOUT_S
            write_is_stuck = transfer.pages_in_flight and has_stalled
            seq = transfer.seq
            cannot_fit = seq and seq.status is SequenceStatus.WAITING and seq.room_needed > capacity
            lacks_weights = transfer.grant.weights_id not in self._state.weights_ids
            if peer_is_silent or write_is_stuck or cannot_fit or lacks_weights:
                self._end(transfer)

    def _write(self, transfer: OutboundTransfer, seq: Sequence, indices: range) -> None:
        state = self._state
        grant = transfer.grant
        state.end_queue_time(seq)
        transfer.pages_in_flight = [seq.pages[index] for index in indices]
        transfer.write_began = state.now
        transfer.last_progress = state.now
        transfer.first_write_began = transfer.first_write_began or state.now
        for page in transfer.pages_in_flight:
            self._scheduler.allocator.hold(page)
        write = WritePages(
            peer_id=transfer.peer_id,
            grant_id=grant.grant_id,
            descriptor=grant.descriptor,
            sources=transfer.pages_in_flight,
            targets=[grant.pages[index - grant.first_page_index] for index in indices],
            labels=checksum_labels(seq.weights_id, grant.grant_id, indices),
        )
        state.commands.append(write)

    def _announce(
        self,
        transfer: OutboundTransfer,
        seq: Sequence,
        checksums: list[int],
        boundaries: list[int],
    ) -> None:
        state = self._state
        grant = transfer.grant
        counts = seq.take_counts()
        state.counters["prefix_cache_hits_total"] += counts.cached_tokens
        # Decode has already counted the pages that it had.
        if transfer.next_page_index == grant.first_page_index:
            num_on_decode = grant.first_page_index * seq.page_size
            counts.cached_tokens = max(0, counts.cached_tokens - num_on_decode)
        counts.transfer_ms = 1000 * (state.now - transfer.write_began)
        written = PagesWritten(grant.grant_id, transfer.next_page_index, checksums, counts, boundaries)
        state.send(Peer(transfer.peer_id), written)

    def _end(self, transfer: OutboundTransfer) -> None:
        """Ends a transfer that is finished or given up.

        With a write in flight, `on_write_done` comes back here to close the grant.
        """
        if transfer.seq:
            self._record_spans(transfer)
            self._remove_sequence(transfer.seq)
            transfer.seq = None
            transfer.ended_at = self._state.now
        if not transfer.pages_in_flight:
            del self.transfers[transfer.peer_id, transfer.grant.grant_id]
            self._send_closed(transfer.peer_id, transfer.grant.grant_id)

    def _record_spans(self, transfer: OutboundTransfer) -> None:
        state = self._state
        grant = transfer.grant
        num_written = transfer.next_page_index - grant.first_page_index
        ended = "done" if num_written == len(grant.pages) else "unfinished"
        state.record_span(
            "prefill",
            grant.trace_context,
            transfer.began,
            tokens=len(grant.tokens),
            ended=ended,
        )
        began = transfer.first_write_began
        if began is not None:
            size = num_written * state.page_bytes
            state.record_span(
                "transfer",
                grant.trace_context,
                began,
                bytes=size,
                to=transfer.peer_id,
                ended=ended,
            )

    def _send_closed(self, peer_id: str, grant_id: int) -> None:
        self._highest_grant_id[peer_id] = max(grant_id, self._highest_grant_id.get(peer_id, 0))
        clean = self._state.now >= self._late_writes_until.get(peer_id, 0.0)
        self._state.send(Peer(peer_id), GrantClosed(grant_id, clean))
