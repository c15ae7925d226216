"""Tells every router which pages this worker has cached. It does no I/O."""

import itertools
from array import array
from dataclasses import dataclass

from msgspec.structs import replace

from kvbaton.engine.cache.ends import is_end
from kvbaton.engine.scheduler.sequence import Sequence
from kvbaton.engine.scheduler.step import GENERATION_PROMPT_TOKENS
from kvbaton.server.protocol.key_set import KeySet, short_key
from kvbaton.server.protocol.messages import CacheReport, Peer, Poll, WrittenAnswer
from kvbaton.server.protocol.timeouts import ORPHAN_PEER_TIMEOUTS
from kvbaton.server.worker.state import WorkerState

# Routers are told of at most this many of a worker's pages, which bounds their indexes.
MAX_REPORTED_PAGES = 1 << 22
# A router takes in changes one by one, but a snapshot by the bucket. So beyond this many changes
# and this share of the keys, as after a flush of the cache, a snapshot holds up its streams less.
_MAX_CHANGES = 4096
_MAX_CHANGED_SHARE = 1 / 64
# A report has this much of a snapshot or of answers, and at most one bucket or answer more.
_REPORT_BYTES = 256 << 10


@dataclass
class _Subscriber:
    last_polled: float
    serial: int  # of the last report that this router was sent


class CacheReporter:
    """Sends the keys that were stored and removed, in batches, to each router that polls.

    Each report names the one before it, and the answer to a poll names the latest. A router that
    sees a gap, or is new, asks for a snapshot with its next poll.

    A batch goes out with every poll, and whenever a sequence has its first token or ends. So all
    routers have heard of a turn's pages before its client can send the next turn.

    Keys are chained from the weights' id, and a cache outlasts a switch of roles. So neither an
    update nor a switch needs a report of its own.
    """

    def __init__(self, state: WorkerState, max_pages: int = MAX_REPORTED_PAGES) -> None:
        self._state = state
        self._max_pages = max_pages
        self._keys = KeySet()
        self._ends: set[bytes] = set()  # which are few, and are reported by their whole keys
        # These are the changes since the last batch. A key that has come and gone is in neither.
        self._stored: dict[bytes, None] = {}
        self._removed: dict[bytes, None] = {}
        self._stored_ends: dict[bytes, None] = {}
        self._removed_ends: dict[bytes, None] = {}
        self._answers: list[WrittenAnswer] = []
        self._num_answer_bytes = 0
        self._subscribers: dict[str, _Subscriber] = {}  # by router
        self._serials = itertools.count(1)

    @property
    def router_ids(self) -> list[str]:
        """Names the routers that have polled lately."""
        return list(self._subscribers)

    def on_stored(self, page_key: bytes) -> None:
        """Notes a key that neither the pool nor the host tier had."""
        if is_end(page_key):
            self._ends.add(page_key)
            return _note_change(page_key, self._stored_ends, opposite=self._removed_ends)
        if len(self._keys) >= self._max_pages:
            self._state.counters["kv_pages_unreported_total"] += 1
            return
        key = short_key(page_key)
        self._keys.add([key])
        _note_change(key, self._stored, opposite=self._removed)

    def on_removed(self, page_key: bytes) -> None:
        """Notes a key that neither the pool nor the host tier has any more."""
        if is_end(page_key):
            self._ends.remove(page_key)
            return _note_change(page_key, self._removed_ends, opposite=self._stored_ends)
        key = short_key(page_key)
        if self._keys.remove([key]):
            _note_change(key, self._removed, opposite=self._stored)

    def on_answer_ended(self, seq: Sequence) -> None:
        has_cached_answer = seq.shares_pages and seq.num_cacheable > seq.prompt_length
        if not has_cached_answer:
            return
        num_pages_before = max(0, seq.prompt_length - GENERATION_PROMPT_TOKENS) // seq.page_size
        parent = seq.key_before(num_pages_before)
        start = num_pages_before * seq.page_size
        tokens = array("I", seq.tokens[start:]).tobytes()
        self._answers.append(WrittenAnswer(short_key(parent), tokens, seq.prompt_length - start))
        self._num_answer_bytes += len(tokens)
        if self._num_answer_bytes >= _REPORT_BYTES:
            self.flush()

    def on_poll(self, router_id: str, poll: Poll) -> int:
        """Brings that router up to date, and returns the serial of the last report to it."""
        now = self._state.now
        timeout_s = ORPHAN_PEER_TIMEOUTS * self._state.peer_timeout_s
        for id, subscriber in list(self._subscribers.items()):
            if id != router_id and now - subscriber.last_polled > timeout_s:
                del self._subscribers[id]
        self.flush()
        if router_id not in self._subscribers:
            # No report has this serial, so a router that we had forgotten sees a gap.
            self._subscribers[router_id] = _Subscriber(now, next(self._serials))
        self._subscribers[router_id].last_polled = now
        if poll.wants_snapshot:
            self._send_snapshot([router_id])
        return self._subscribers[router_id].serial

    def flush(self) -> None:
        """Sends all routers what has changed since the last batch."""
        batch = CacheReport(serial=0, follows=0, answers=self._answers)
        if len(self._stored) + len(self._removed) > _MAX_CHANGES + _MAX_CHANGED_SHARE * len(self._keys):
            self._send_snapshot(self.router_ids)
        else:
            batch.stored = list(self._stored)
            batch.removed = list(self._removed)
            batch.stored_ends = list(self._stored_ends)
            batch.removed_ends = list(self._removed_ends)
        if batch.stored or batch.removed or batch.stored_ends or batch.removed_ends or batch.answers:
            for router_id in self._subscribers:
                self._send(router_id, batch)
        self._stored = {}
        self._removed = {}
        self._stored_ends = {}
        self._removed_ends = {}
        self._answers = []
        self._num_answer_bytes = 0

    def _send_snapshot(self, router_ids: list[str]) -> None:
        reports = [CacheReport(serial=0, follows=0, buckets=part) for part in self._keys.snapshot(_REPORT_BYTES)]
        reports[0].stored_ends = list(self._ends)
        for router_id in router_ids:
            self._subscribers[router_id].serial = 0
            for report in reports:
                self._send(router_id, report)

    def _send(self, router_id: str, report: CacheReport) -> None:
        """Numbers a copy of the report for that router."""
        subscriber = self._subscribers[router_id]
        numbered = replace(report, serial=next(self._serials), follows=subscriber.serial)
        subscriber.serial = numbered.serial
        self._state.send(Peer(router_id), numbered)


def _note_change(key: bytes, changes: dict[bytes, None], opposite: dict[bytes, None]) -> None:
    if key in opposite:
        del opposite[key]
    else:
        changes[key] = None
