"""A worker as a group of ranks. Rank 0 decides; the others have the same pages in the same places, and do as it says.

It calls them over a gloo group of its own, apart from the model's sums. Any rank's failure ends them all.
"""

import itertools
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn

import msgspec
import numpy as np
import torch
import torch.distributed as dist

from kvbaton.engine.runner import Runner
from kvbaton.engine.sequence import Result, Work
from kvbaton.transport.base import Range, Transport, page_checksums

log = logging.getLogger(__name__)

_FOREVER = timedelta(days=3650)
_ANSWER_WITHIN = timedelta(seconds=15)


def go_down(reason: str) -> NoReturn:
    """At once, and without a word to peers: another rank's writes may still be in flight."""
    log.error("%s, so this worker goes down", reason)
    os._exit(1)


class _Link:
    """Messages to and from one other rank."""

    def __init__(self, group: Any, rank: int) -> None:
        self._group, self._rank, self._lock = group, rank, threading.Lock()

    def send(self, message: object) -> None:
        content = torch.frombuffer(bytearray(msgspec.msgpack.encode(message)), dtype=torch.uint8)
        try:
            with self._lock:
                for tensor in (torch.tensor([len(content)]), content):
                    self._group.send([tensor], self._rank, 0).wait(_ANSWER_WITHIN)
        except RuntimeError:
            go_down(f"rank {self._rank} does not answer")

    def receive(self) -> Any:
        size = torch.zeros(1, dtype=torch.int64)
        try:
            dist.recv(size, self._rank, self._group)
            dist.recv(content := torch.empty(int(size), dtype=torch.uint8), self._rank, self._group)
        except RuntimeError:
            go_down(f"rank {self._rank} has gone")
        return msgspec.msgpack.decode(content.numpy().data)


def _when_all(futures: list["Future[Any]"]) -> "Future[None]":
    """Done when all are, and failed if any did."""
    done: Future[None] = Future()
    finished = itertools.count(1)

    def one(_: object) -> None:
        if next(finished) == len(futures):
            error = next(filter(None, (future.exception() for future in futures)), None)
            done.set_exception(error) if error else done.set_result(None)

    for future in futures:
        future.add_done_callback(one)
    return done


class _Follower:
    """Its public methods are what rank 0 may call. One that returns a future answers when that is done."""

    def __init__(self, runner: Runner, transport: Transport, witness: str) -> None:
        self._runner, self._transport, self._witness = runner, transport, witness
        self._compute = ThreadPoolExecutor(1, "step")
        self._tokens: dict[str, list[int]] = {}

    def describe(self) -> tuple[bytes, str]:
        return self._transport.descriptor, self._witness

    def step(self, plan: list[Any]) -> "Future[None]":
        def run() -> None:
            works = msgspec.convert(plan, list[Work])
            self._tokens = {work.id: self._tokens.get(work.id, []) + work.tokens for work in works}
            try:
                self._runner.step([work._replace(tokens=self._tokens[work.id]) for work in works])
            except Exception:
                log.exception("a step failed")
                go_down("this rank is out of step")

        return self._compute.submit(run)

    def write(self, peer: bytes, ranges: list[list[int]]) -> "Future[None]":
        return self._transport.write(peer, [Range(*numbers) for numbers in ranges])

    def expect(self, writes: bool) -> None:
        self._transport.expect(writes)

    def checksums(self, pages: list[int], labels: list[bytes]) -> list[int]:
        return page_checksums(self._runner.pool.memory, pages, labels)

    def put(self, page: int, content: bytes) -> None:
        self._runner.pool.memory[page] = np.frombuffer(content, np.uint8)


def follow(runner: Runner, transport: Transport, witness: str) -> NoReturn:
    follower, link = _Follower(runner, transport, witness), _Link(dist.new_group(backend="gloo", timeout=_FOREVER), 0)

    def answer(number: int, done: "Future[Any]") -> None:
        link.send((number, None, done.exception() and str(done.exception())))

    while True:
        number, method, arguments = link.receive()
        result = getattr(follower, method)(*arguments)
        if isinstance(result, Future):
            result.add_done_callback(partial(answer, number))
        else:
            link.send((number, result, None))


class Ranks:
    """Rank 0's view of the whole worker, which is usually just itself."""

    def __init__(self, runner: Runner, transport: Transport, size: int) -> None:
        self._runner, self._transport, self._pool = runner, transport, runner.pool.memory
        group = dist.new_group(backend="gloo", timeout=_FOREVER) if size > 1 else None
        self._links = [_Link(group, rank) for rank in range(1, size)]
        self._calls: dict[int, Future[Any]] = {}
        self._numbers, self._turn = itertools.count(), itertools.count()
        self._sent: dict[str, int] = {}  # how many tokens of each sequence of the last step the others have
        self._expecting = False
        for link in self._links:
            threading.Thread(target=self._listen, args=(link,), name="rank", daemon=True).start()
        described = self._everywhere("describe")()
        self.descriptor = msgspec.msgpack.encode([transport.descriptor, *(descriptor for descriptor, _ in described)])
        self.witnesses = tuple(witness for _, witness in described)

    def _listen(self, link: _Link) -> None:
        while True:
            number, result, error = link.receive()
            call = self._calls.pop(number)
            call.set_result(result) if error is None else call.set_exception(ConnectionError(error))

    def _call(self, link: _Link, method: str, *arguments: object) -> "Future[Any]":
        number = next(self._numbers)
        call = self._calls[number] = Future()
        link.send((number, method, arguments))
        return call

    def _everywhere(self, method: str, *arguments: object) -> Callable[[], list[Any]]:
        """Starts it on the other ranks. What is returned waits for their answers."""
        calls = [self._call(link, method, *arguments) for link in self._links]
        limit = None if method == "step" else _ANSWER_WITHIN.total_seconds()
        return lambda: [call.result(limit) for call in calls]

    def step(self, works: list[Work]) -> list[Result]:
        if not self._links:
            return self._runner.step(works)
        others = self._everywhere("step", [w._replace(tokens=w.tokens[self._sent.get(w.id, 0) :]) for w in works])
        self._sent = {work.id: len(work.tokens) for work in works}
        results = self._runner.step(works)
        others()
        return results

    def write(self, descriptor: bytes, ranges: list[Range]) -> "Future[None]":
        """Every rank of the peer gets every page, and our ranks take turns at the sending.

        The last page may be partial, and ranks may differ in its unused slots, so it goes from the one that sums it.
        """
        writers: list[Callable[[bytes, list[Range]], Future[None]]] = [self._transport.write]
        writers += [partial(self._call, link, "write") for link in self._links]
        turn, writes = next(self._turn), []
        for target, peer in enumerate(msgspec.msgpack.decode(descriptor, type=list[bytes])):
            for rank, write in enumerate(writers):
                share = ranges[(rank + target + turn) % len(writers) : -1 : len(writers)] + ranges[-1:] * (rank == 0)
                if share:
                    writes.append(write(peer, share))
        return _when_all(writes)

    def expect(self, writes: bool, again: bool = False) -> None:
        """Saying it `again` now and then shows up a rank that is frozen or cut off."""
        if again or writes != self._expecting:
            self._expecting = writes
            self._transport.expect(writes)
            self._everywhere("expect", writes)

    def checksums(self, pages: list[int], labels: list[bytes]) -> list[int | None]:
        """None for a page on which the ranks differ."""
        others = self._everywhere("checksums", pages, labels)
        sums = zip(page_checksums(self._pool, pages, labels), *others(), strict=True)
        return [found[0] if len(set(found)) == 1 else None for found in sums]

    def replicate(self, page: int) -> None:
        if self._links:
            self._everywhere("put", page, self._pool[page].tobytes())()
