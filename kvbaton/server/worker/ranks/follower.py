"""`kvbaton worker`, on every rank but 0."""

import logging
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NoReturn

import msgspec
import numpy as np

from kvbaton.engine.config import EngineConfig
from kvbaton.engine.models.source import WeightSource
from kvbaton.engine.models.updates import open_update
from kvbaton.engine.runner import ModelRunner
from kvbaton.engine.step_deltas import SequenceDelta, StepDecoder
from kvbaton.engine.weights import LoadedModel, return_freed_memory
from kvbaton.server.options import ServerOptions
from kvbaton.server.protocol.addresses import join_address, listen
from kvbaton.server.worker.ranks import startup
from kvbaton.server.worker.ranks.link import RankLink, abort_worker, broadcast_page, new_group
from kvbaton.transport.base import Range, Transport, page_checksums

log = logging.getLogger(__name__)


class Follower:
    """Its public methods are what the leader may call. One that returns a future replies when that is done.

    They run on the loop that starts this rank's steps, so whatever touches a page's bytes goes to a thread.
    """

    def __init__(self, runner: ModelRunner, transport: Transport, address: str, page_group: Any) -> None:
        self._runner = runner
        self._transport = transport
        self._address = address
        self._step_thread = ThreadPoolExecutor(1, "step")
        self._step_decoder = StepDecoder()
        self._checksum_thread = ThreadPoolExecutor(1, "checksum")
        self._page_thread = ThreadPoolExecutor(1, "page")
        self._page_group = page_group
        self._weights_thread = ThreadPoolExecutor(1, "weights")
        self._loaded: LoadedModel | None = None

    def describe(self) -> tuple[bytes, str]:
        return self._transport.descriptor, self._address

    def step(self, encoded: list[Any]) -> "Future[None]":
        return self._step_thread.submit(self._step, encoded)

    def write(self, peer: bytes, ranges: list[list[int]]) -> "Future[None]":
        return self._transport.write(peer, [Range(*numbers) for numbers in ranges])

    def expect_writes(self, expected: bool) -> None:
        self._transport.expect_writes(expected)

    def ping_transport(self) -> "Future[None]":
        return self._transport.ping()

    def checksums(self, pages: list[int], labels: list[bytes]) -> "Future[list[int]]":
        return self._checksum_thread.submit(page_checksums, self._runner.pool.memory, pages, labels)

    def receive_page(self, page: int) -> "Future[None]":
        return self._page_thread.submit(self._receive_page, page)

    def load_weights(self, source: list[Any], only_read: bool) -> "Future[list[int]]":
        return self._weights_thread.submit(self._load_weights, WeightSource(*source), only_read)

    def keep_loaded_weights(self, digest: str | None) -> "Future[None]":
        """Without a digest, they are thrown away."""
        return self._weights_thread.submit(self._keep_loaded_weights, digest)

    def drop_weights(self, root_key: bytes) -> "Future[None]":
        return self._weights_thread.submit(self._runner.drop_weights, root_key)

    def _load_weights(self, source: WeightSource, only_read: bool) -> list[int]:
        checkpoint, _ = open_update(self._runner.config.checkpoints["target"], source)
        self._loaded = self._runner.load(checkpoint, only_read=only_read)
        return self._loaded.read_digests

    def _keep_loaded_weights(self, digest: str | None) -> None:
        if self._loaded and digest:
            self._runner.add_weights(self._loaded.model, digest)
        self._loaded = None
        return_freed_memory()

    def _receive_page(self, page: int) -> None:
        pool = self._runner.pool.memory
        content = np.empty(pool.shape[1], np.uint8)  # gloo cannot reach a GPU's pool
        broadcast_page(content, self._page_group)
        pool[page] = content

    def _step(self, encoded: list[Any]) -> None:
        try:
            deltas = msgspec.convert(encoded, list[SequenceDelta])
            self._runner.step(self._step_decoder.decode(deltas))
        except Exception:
            log.exception("a step failed")
            abort_worker("this rank is out of step")


def run_follower(options: ServerOptions, rank: int) -> NoReturn:
    # Nothing is served on this port. While it is open, peers know that this rank could still write to them.
    with listen(options.host, 0) as liveness:
        address = join_address(startup.advertised_host(options), liveness.getsockname()[1])
        runner = startup.load_runner(options, EngineConfig(options), rank)
        transport = startup.open_transport(options, runner)
        call_group, page_group = new_group(), new_group()
        follower = Follower(runner, transport, address, page_group)
        leader = RankLink(call_group, rank=0)

        def reply_when_done(call_id: int, done: "Future[Any]") -> None:
            error = done.exception()
            leader.send((call_id, done.result(), None) if error is None else (call_id, None, str(error)))

        while True:
            call_id, method, arguments = leader.receive()
            result = getattr(follower, method)(*arguments)
            if isinstance(result, Future):
                result.add_done_callback(partial(reply_when_done, call_id))
            else:
                leader.send((call_id, result, None))
