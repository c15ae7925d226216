"""Carries out a worker's commands. Whatever takes time runs on a thread, and its end comes back as an event."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from kvbaton.engine.runner.runner import ModelRunner
from kvbaton.engine.scheduler.step import ScheduledSequence
from kvbaton.rounding import cdiv
from kvbaton.server.protocol.channel import Channel
from kvbaton.server.protocol.messages import GrantsInProgress, Report
from kvbaton.server.protocol.timeouts import LOAD_TIMEOUT_S, PEER_TIMEOUT_S
from kvbaton.server.tracing import Tracer
from kvbaton.server.worker import commands, events
from kvbaton.server.worker.outbound_links import OutboundLinks
from kvbaton.server.worker.ranks.group import RankGroup
from kvbaton.server.worker.ranks.pages import GroupPages
from kvbaton.server.worker.watchdog import Watchdog
from kvbaton.server.worker.weights.loader import UpdateLoader
from kvbaton.transport.base import Pages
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
        watchdog: Watchdog,
        updates: UpdateLoader,
        *,
        links: OutboundLinks,
        host_tier_bytes: int,
        store: Store | None,
        tracer: Tracer | None,
        on_event: Callable[[events.Event], None],
        on_crash: Callable[[BaseException], None],
    ) -> None:
        self._runner = runner
        self._ranks = ranks
        self._channel = channel
        self._on_event = on_event
        self._on_crash = on_crash
        self._loop = asyncio.get_running_loop()
        self._watchdog = watchdog
        self._updates = updates
        self._tracer = tracer
        self._links = links
        self.tiers: dict[str, Tier] = {}
        pages: Pages = GroupPages(ranks) if ranks.followers else runner.pool.memory
        self._host_tier = HostTier(pages, host_tier_bytes) if host_tier_bytes else None
        if self._host_tier:
            self.tiers["host"] = self._host_tier
        if store:
            pages_per_step = cdiv(runner.config.chunk_size, runner.page_size)
            self.tiers["store"] = StoreTier(pages, store, pages_per_step)
        self._loads: dict[int, LoadHandle] = {}
        self._step_thread = ThreadPoolExecutor(1, "step")
        self._checksum_thread = ThreadPoolExecutor(1, "checksum")
        self._weights_thread = ThreadPoolExecutor(1, "weights")

    def execute(self, command: commands.Command) -> None:
        match command:
            case commands.Send(_, Report() | GrantsInProgress()) if self._ranks.links.is_stalled:
                pass  # no step can run, so peers should take this worker for silent, and move their requests
            case commands.Send(to, message):
                if isinstance(message, Report):
                    message.metrics |= self._tier_metrics()
                    message.outbound_links = self._links.report()
                self._channel.send(to, message)
            case commands.RunStep(sequences):
                self._ranks.announce_step(sequences)
                step = self._step_thread.submit(self._step, sequences)
                self._watchdog.watch("a step", step)
                self._when_done(step, lambda step_done: step_done)
            case commands.WritePages():
                self._write(command)
            case commands.TakeChecksums(grant_id, pages, labels, cuts):
                checksums = self._checksum_thread.submit(self._ranks.agreed_checksums, pages, labels, cuts)
                self._watchdog.watch("a checksum", checksums)
                self._when_done(checksums, partial(events.ChecksumsDone, grant_id))
            case commands.LoadPages(load_id, tier, pages):
                self._loads[load_id] = self.tiers[tier].load(
                    pages, report=lambda found: self._on_loop(self._on_event, events.PageLoaded(load_id, found))
                )
            case commands.EndLoad(load_id):
                self._when_done(self._loads.pop(load_id).cancel(), lambda _: events.LoadEnded(load_id))
            case commands.SavePages(save_id, tier, pages):
                saved = self.tiers[tier].save(pages)
                self._watchdog.watch(f"a copy to the {tier} tier", saved)
                self._when_done(saved, lambda _: events.PagesSaved(save_id))
            case commands.CompileGrammar(sequence_id, grammar):
                self._when_done(self._runner.grammars.submit(grammar), partial(events.GrammarCompiled, sequence_id))
            case commands.FlushHostTier() if self._host_tier:
                self._host_tier.clear()
            case commands.RecordSpan(name, trace_context, seconds, attributes) if self._tracer:
                self._tracer.record(name, trace_context, seconds, attributes)
            case commands.CheckWeights() | commands.LoadWeights():
                prepared = self._weights_thread.submit(self._updates.prepare, command)
                self._watchdog.watch("loading weights", prepared, at_least_s=LOAD_TIMEOUT_S)
                self._when_done(prepared, lambda event: event)
            case commands.DropWeights(weights_id):
                self._when_done(self._weights_thread.submit(self._ranks.drop_weights, weights_id), None)
            case commands.RemoveOldCopies():
                self._when_done(self._weights_thread.submit(self._updates.remove_old_copies, *command), None)

    def flush_store(self) -> None:
        if isinstance(tier := self.tiers.get("store"), StoreTier):
            tier.flush(PEER_TIMEOUT_S)

    def tick(self) -> None:
        """A write may wait on a frozen peer for ever, so it is the transport's threads that are watched."""
        self._ranks.links.tick()
        ping = self._ranks.ping_transports()
        self._watchdog.watch("a transfer thread", ping)
        self._when_done(ping, None)
        self._watchdog.tick()

    def _tier_metrics(self) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for tier in self.tiers.values():
            counts = dict(tier.counts)  # a copy, because its threads add to it
            metrics |= {f"{tier.name}_{name}_total": count for name, count in counts.items()}
        return metrics

    def _step(self, sequences: list[ScheduledSequence]) -> events.StepDone:
        began = time.perf_counter()
        results = self._ranks.local.step(sequences)
        return events.StepDone(results, time.perf_counter() - began, self._runner.groups_are_busy)

    def _write(self, write: commands.WritePages) -> None:
        """The checksums are taken while the bytes travel."""
        cuts = self._ranks.cuts_for(write.descriptor)
        checksums = self._checksum_thread.submit(self._ranks.checksums, write.sources, write.labels, cuts)
        self._watchdog.watch("a checksum", checksums)

        def on_written(written: "Future[None]") -> None:
            if error := written.exception():
                log.warning("a write to %s failed: %s", write.peer_id, error)
            self._on_loop(partial(self._record_write, write, time.perf_counter() - began), error)
            done = partial(events.WriteDone, write.peer_id, write.grant_id, cuts=tuple(cuts))
            self._when_done(checksums, lambda sums: done(None if error else sums))

        began = time.perf_counter()
        self._ranks.write(write.descriptor, write.sources, write.targets).add_done_callback(on_written)

    def _record_write(self, write: commands.WritePages, seconds: float, error: BaseException | None) -> None:
        if error:
            self._links.on_failed(write.peer_id, str(error))
        else:
            num_bytes = len(write.sources) * self._runner.config.layout.page_bytes
            self._links.on_written(write.peer_id, self._ranks.route_to(write.descriptor), num_bytes, seconds)

    def _when_done(self, future: "Future[T]", make_event: Callable[[T], events.Event] | None) -> None:
        def on_done(done: "Future[T]") -> None:  # using `future` here would keep its result alive in a cycle
            if error := done.exception():
                self._on_loop(self._on_crash, error)
            elif make_event:
                self._on_loop(self._on_event, make_event(done.result()))

        future.add_done_callback(on_done)

    def _on_loop(self, function: Callable[[Any], None], argument: Any) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(function, argument)
