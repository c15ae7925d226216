"""Rank 0's handle on the whole worker."""

import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

import msgspec

from kvbaton.engine.models.loader import weights_digest
from kvbaton.engine.models.source import WeightSource
from kvbaton.engine.models.updates import open_update
from kvbaton.engine.runner import ModelRunner
from kvbaton.engine.step import ScheduledSequence, StepResult
from kvbaton.engine.step_deltas import StepEncoder
from kvbaton.engine.weights import return_freed_memory
from kvbaton.server.protocol.timeouts import RANK_TIMEOUT_S
from kvbaton.server.worker.ranks.link import RankLink, abort_worker, broadcast_page, new_group
from kvbaton.transport.base import Range, Transport, page_checksums


def _when_all(futures: list["Future[Any]"]) -> "Future[None]":
    """Done when all are, and failed if any did."""
    all_done: Future[None] = Future()
    num_done = itertools.count(1)

    def on_done(_: object) -> None:
        if next(num_done) < len(futures):
            return
        if errors := [error for future in futures if (error := future.exception())]:
            all_done.set_exception(errors[0])
        else:
            all_done.set_result(None)

    for future in futures:
        future.add_done_callback(on_done)
    return all_done


def _results(calls: list["Future[Any]"], timeout: float | None = RANK_TIMEOUT_S) -> list[Any]:
    return [call.result(timeout) for call in calls]


class RankGroup:
    """Each method does its work on this rank and on every follower, of which there are usually none."""

    def __init__(self, runner: ModelRunner, transport: Transport) -> None:
        self._runner = runner
        self._transport = transport
        self._pool = runner.pool.memory
        has_followers = runner.group.size > 1
        call_group = new_group() if has_followers else None
        self._page_group = new_group() if has_followers else None
        self._followers = [RankLink(call_group, rank) for rank in range(1, runner.group.size)]
        self._replicate_lock = threading.Lock()
        self._pending_calls: dict[int, Future[Any]] = {}
        self._call_ids = itertools.count()
        self._write_turns = itertools.count()
        self._step_encoder = StepEncoder()
        self._expecting_writes = False
        for follower in self._followers:
            threading.Thread(target=self._read_replies, args=(follower,), name="rank", daemon=True).start()
        described = _results(self._call_all("describe"))
        self.descriptor = msgspec.msgpack.encode([transport.descriptor, *(descriptor for descriptor, _ in described)])
        self.addresses = tuple(address for _, address in described)

    @property
    def is_stalled(self) -> bool:
        return any(follower.is_stalled for follower in self._followers)

    def step(self, sequences: list[ScheduledSequence]) -> list[StepResult]:
        if not self._followers:
            return self._runner.step(sequences)
        calls = self._call_all("step", self._step_encoder.encode(sequences))
        results = self._runner.step(sequences)
        _results(calls, timeout=None)
        return results

    def load_weights(self, source: WeightSource, only_read: bool) -> str:
        """Returns their digest. Steps may run meanwhile, so the ranks use no collective."""
        calls = self._call_all("load_weights", source, only_read)
        try:
            checkpoint, _ = open_update(self._runner.config.checkpoints["target"], source)
            loaded = self._runner.load(checkpoint, only_read=only_read)
            digest = weights_digest(list(itertools.chain(loaded.read_digests, *_results(calls, timeout=None))))
        except BaseException:
            _results(self._call_all("keep_loaded_weights", None), timeout=None)
            raise
        _results(self._call_all("keep_loaded_weights", None if only_read else digest), timeout=None)
        if not only_read:
            self._runner.add_weights(loaded.model, digest)
        del loaded
        return_freed_memory()
        return digest

    def drop_weights(self, root_key: bytes) -> None:
        calls = self._call_all("drop_weights", root_key)
        self._runner.drop_weights(root_key)
        _results(calls, timeout=None)

    def write(self, descriptor: bytes, ranges: list[Range]) -> "Future[None]":
        """Every rank of the peer gets every page, and our ranks take turns at the sending.

        The last page may be partial, and our ranks may differ in its unused slots. So it always goes from rank 0,
        which takes the checksums.
        """
        writers: list[Callable[[bytes, list[Range]], Future[None]]] = [self._transport.write]
        writers += [partial(self._call, follower, "write") for follower in self._followers]
        *others, last = ranges
        turn = next(self._write_turns)
        writes = []
        for peer_rank, peer in enumerate(msgspec.msgpack.decode(descriptor, type=list[bytes])):
            for rank, write in enumerate(writers):
                share = others[(rank + peer_rank + turn) % len(writers) :: len(writers)]
                if rank == 0:
                    share.append(last)
                if share:
                    writes.append(write(peer, share))
        return _when_all(writes)

    def expect_writes(self, expected: bool) -> None:
        if expected != self._expecting_writes:
            self._expecting_writes = expected
            self._transport.expect_writes(expected)
            self._call_all("expect_writes", expected)

    def ping_transports(self) -> "Future[None]":
        """Calling this now and then also shows up a rank that is frozen or cut off."""
        return _when_all([self._transport.ping(), *self._call_all("ping_transport")])

    def checksums(self, pages: list[int], labels: list[bytes]) -> list[int | None]:
        """None for a page on which the ranks differ."""
        calls = self._call_all("checksums", pages, labels)
        by_page = zip(page_checksums(self._pool, pages, labels), *_results(calls), strict=True)
        return [checksums[0] if len(set(checksums)) == 1 else None for checksums in by_page]

    def replicate(self, page: int) -> None:
        """Give the followers this rank's copy of a page."""
        if not self._followers:
            return
        with self._replicate_lock:  # the followers take the bytes in the order of the calls
            calls = self._call_all("receive_page", page)
            broadcast_page(self._pool[page], self._page_group)
        try:
            _results(calls)
        except (TimeoutError, ConnectionError) as error:  # a miss would free a page that a follower may yet write
            abort_worker(f"a rank did not take a page ({error!r})")

    def _call_all(self, method: str, *arguments: object) -> list["Future[Any]"]:
        return [self._call(follower, method, *arguments) for follower in self._followers]

    def _call(self, follower: RankLink, method: str, *arguments: object) -> "Future[Any]":
        call_id = next(self._call_ids)
        call = self._pending_calls[call_id] = Future()
        follower.send((call_id, method, arguments))
        return call

    def _read_replies(self, follower: RankLink) -> None:
        while True:
            call_id, result, error = follower.receive()
            call = self._pending_calls.pop(call_id)
            if error is None:
                call.set_result(result)
            else:
                call.set_exception(ConnectionError(error))
