"""Carries out a worker's commands. Whatever takes time runs on a thread, and its end comes back as an event."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from kvbaton.engine.runner import ModelRunner
from kvbaton.engine.step import ScheduledSequence
from kvbaton.server.protocol.channel import Channel
from kvbaton.server.protocol.messages import Report
from kvbaton.server.protocol.timeouts import PEER_TIMEOUT_S
from kvbaton.server.worker import commands, events
from kvbaton.server.worker.ranks.leader import RankGroup
from kvbaton.transport.base import Range, page_checksums
from kvbaton.transport.storage.stores import Store
from kvbaton.transport.storage.tiers import HostTier, LoadHandle, StoreTier, Tier

log = logging.getLogger(__name__)

T = TypeVar("T")


class CommandExecutor:
    """`execute`, `on_event` and `on_crash` all run on the event loop."""

    def __init__(
        self,
        runner: ModelRunner,
        ranks: RankGroup,
        channel: Channel,
        *,
        host_tier_bytes: int,
        store: Store | None,
        on_event: Callable[[events.Event], None],
        on_crash: Callable[[BaseException], None],
    ) -> None:
        self._runner = runner
        self._pool = runner.pool.memory
        self._ranks = ranks
        self._channel = channel
        self._on_event = on_event
        self._on_crash = on_crash
        self._loop = asyncio.get_running_loop()
        self._host_tier = HostTier(self._pool, host_tier_bytes) if host_tier_bytes else None
        self._store_tier = StoreTier(self._pool, store) if store else None
        self.tiers: dict[str, Tier] = {tier.name: tier for tier in (self._host_tier, self._store_tier) if tier}
        self._loads: dict[int, LoadHandle] = {}
        self._step_thread = ThreadPoolExecutor(1, "step")
        self._checksum_thread = ThreadPoolExecutor(1, "checksum")
        self._grammar_thread = ThreadPoolExecutor(1, "grammar")

    def execute(self, command: commands.Command) -> None:
        match command:
            case commands.Send(to, message):
                if isinstance(message, Report):
                    message.metrics |= self._tier_metrics()
                self._channel.send(to, message)
            case commands.RunStep(sequences):
                self._when_done(self._step_thread.submit(self._step, sequences), lambda step_done: step_done)
            case commands.WritePages():
                self._write(command)
            case commands.TakeChecksums(grant_id, pages, labels):
                checksums = self._checksum_thread.submit(self._ranks.checksums, pages, labels)
                self._when_done(checksums, partial(events.ChecksumsDone, grant_id))
            case commands.LoadPages(load_id, tier, pages):
                on_loaded = partial(self._on_page_loaded, load_id, (page for page, _ in pages))
                self._loads[load_id] = self.tiers[tier].load(pages, partial(self._on_loop, on_loaded))
            case commands.EndLoad(load_id):
                self._loads.pop(load_id).cancel()
            case commands.Offload(offload_id, pages):
                assert self._host_tier is not None
                self._when_done(self._host_tier.offload(pages), lambda _: events.OffloadDone(offload_id))
            case commands.StorePut(page, key):
                assert self._store_tier is not None
                self._store_tier.put(page, key)
            case commands.CompileGrammar(sequence_id, grammar):
                compiled = self._grammar_thread.submit(self._runner.grammars.compile, grammar)
                self._when_done(compiled, lambda _: events.GrammarCompiled(sequence_id))

    def flush_store(self) -> None:
        if self._store_tier:
            self._store_tier.flush(PEER_TIMEOUT_S)

    def _tier_metrics(self) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for tier in self.tiers.values():
            counts = dict(tier.counts)  # a copy, because its threads add to it
            metrics |= {f"{tier.name}_{name}_total": count for name, count in counts.items()}
        return metrics

    def _step(self, sequences: list[ScheduledSequence]) -> events.StepDone:
        began = time.perf_counter()
        results = self._ranks.step(sequences)
        return events.StepDone(results, time.perf_counter() - began)

    def _on_page_loaded(self, load_id: int, pages: Iterator[int], found: bool) -> None:
        if found and load_id in self._loads:
            self._ranks.replicate(next(pages))  # only rank 0 has tiers
        self._on_event(events.PageLoaded(load_id, found))

    def _write(self, write: commands.WritePages) -> None:
        """The checksums are taken while the bytes travel."""
        size = self._pool.shape[1]
        pairs = zip(write.sources, write.targets, strict=True)
        ranges = [Range(source * size, target * size, size) for source, target in pairs]
        checksums = self._checksum_thread.submit(page_checksums, self._pool, write.sources, write.labels)

        def on_written(written: "Future[None]") -> None:
            if error := written.exception():
                log.warning("a write to %s failed: %s", write.peer_id, error)
            self._when_done(
                checksums, lambda sums: events.WriteDone(write.peer_id, write.grant_id, None if error else sums)
            )

        self._ranks.write(write.descriptor, ranges).add_done_callback(on_written)

    def _when_done(self, future: "Future[T]", make_event: Callable[[T], events.Event]) -> None:
        def on_done(_: object) -> None:
            if error := future.exception():
                self._on_loop(self._on_crash, error)
            else:
                self._on_loop(self._on_event, make_event(future.result()))

        future.add_done_callback(on_done)

    def _on_loop(self, function: Callable[[Any], None], argument: Any) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(function, argument)
