"""Starts a worker's commands on the threads that own the work, and turns each end into an event."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from kvbaton.rounding import cdiv
from kvbaton.server.protocol.channel import Channel
from kvbaton.server.protocol.messages import GrantsInProgress, MetricsReport, Report
from kvbaton.server.protocol.rank_messages import ChecksumShare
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
    """Runs on the event loop, and calls `on_event` and `on_crash` there. It has no thread of its own."""

    def __init__(
        self,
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
        runner = ranks.local.runner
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

    def execute(self, command: commands.Command) -> None:
        match command:
            case commands.Send(_, Report() | GrantsInProgress()) if self._ranks.links.is_stalled:
                pass  # no step can run, so peers should find this worker silent, and move their requests
            case commands.Send(to, message):
                if isinstance(message, Report | MetricsReport):
                    message.metrics |= self._tier_metrics()
                if isinstance(message, Report):
                    message.outbound_links = self._links.report()
                self._channel.send(to, message)
            case commands.RunStep():
                step = self._ranks.run_step(command)
                self._watchdog.watch("a step", step)
                self._when_done(step, lambda step_done: step_done)
            case commands.TrimPage(page):
                trimmed = self._ranks.trim_page(command)
                self._watchdog.watch("trimming a page", trimmed)
                self._when_done(trimmed, lambda _: events.PageTrimmed(page))
            case commands.WritePages():
                self._write(command)
            case commands.TakeChecksums(grant_id, pages, labels, boundaries):
                task = ChecksumShare(pages, labels, boundaries, self._ranks.whole_page)
                checksums = self._ranks.agreed_checksums(task)
                self._watchdog.watch("a checksum", checksums)
                self._when_done(checksums, partial(events.ChecksumsDone, grant_id))
            case commands.LoadPages(load_id, tier, pages, priority):
                report = partial(self._report_page, load_id)
                self._loads[load_id] = self.tiers[tier].load(pages, report, priority)
            case commands.EndLoad(load_id):
                self._when_done(self._loads.pop(load_id).cancel(), lambda _: events.LoadEnded(load_id))
            case commands.SavePages(save_id, tier, pages):
                saved = self.tiers[tier].save(pages)
                self._watchdog.watch(f"a copy to the {tier} tier", saved)
                self._when_done(saved, partial(events.PagesSaved, save_id))
            case commands.CompileGrammar(sequence_id, grammar):
                compiled = self._runner.grammars.submit(grammar)
                self._when_done(compiled, partial(events.GrammarCompiled, sequence_id))
            case commands.FlushHostTier() if self._host_tier:
                self._host_tier.clear()
            case commands.RecordSpan(name, trace_context, seconds, attributes) if self._tracer:
                self._tracer.record(name, trace_context, seconds, attributes)
            case commands.CheckWeights() | commands.LoadWeights():
                prepared = self._updates.prepare(command)
                self._watchdog.watch("loading weights", prepared, at_least_s=LOAD_TIMEOUT_S)
                self._when_done(prepared, lambda event: event)
            case commands.DropWeights():
                self._when_done(self._updates.drop(command), None)
            case commands.RemoveOldCopies():
                self._when_done(self._updates.remove_old_copies(command), None)

    def flush_store(self) -> None:
        tier = self.tiers.get("store")
        if isinstance(tier, StoreTier):
            tier.flush(PEER_TIMEOUT_S)

    def tick(self) -> None:
        """Watches the transport's threads. A write itself may wait on a frozen peer for ever."""
        self._ranks.links.tick()
        ping = self._ranks.ping_transports()
        self._watchdog.watch("a transfer thread", ping)
        self._when_done(ping, None)
        self._watchdog.tick()

    def _report_page(self, load_id: int, found: bool) -> None:
        self._on_loop(self._on_event, events.PageLoaded(load_id, found))

    def _tier_metrics(self) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for tier in self.tiers.values():
            counts = dict(tier.counts)  # a copy, because its threads add to it
            metrics |= {f"{tier.name}_{name}_total": count for name, count in counts.items()}
        return metrics

    def _write(self, write: commands.WritePages) -> None:
        """Takes the checksums while the bytes travel."""
        boundaries = self._ranks.boundaries(write.descriptor, write.part)
        checksums = self._ranks.checksums(ChecksumShare(write.sources, write.labels, boundaries, write.part))
        self._watchdog.watch("a checksum", checksums)
        began = time.perf_counter()

        def on_written(written: "Future[None]") -> None:
            error = written.exception()
            if error:
                log.warning("a write to %s failed: %s", write.peer_id, error)
            self._on_loop(partial(self._record_write, write, time.perf_counter() - began), error)

            def write_done(sums: list[int]) -> events.WriteDone:
                reported = None if error else sums
                return events.WriteDone(write.peer_id, write.grant_id, reported, tuple(boundaries))

            self._when_done(checksums, write_done)

        self._ranks.write(write.descriptor, write.sources, write.targets, write.part).add_done_callback(on_written)

    def _record_write(
        self,
        write: commands.WritePages,
        seconds: float,
        error: BaseException | None,
    ) -> None:
        if error:
            self._links.on_failed(write.peer_id, str(error))
        else:
            num_bytes = len(write.sources) * len(write.part.offsets)
            route = self._ranks.route_to(write.descriptor)
            self._links.on_written(write.peer_id, route, num_bytes, seconds)

    def _when_done(
        self,
        future: "Future[T]",
        make_event: Callable[[T], events.Event] | None,
    ) -> None:
        def on_done(done: "Future[T]") -> None:
            error = done.exception()  # to use `future` here would keep its result alive in a cycle
            if error:
                self._on_loop(self._on_crash, error)
            elif make_event:
                self._on_loop(self._on_event, make_event(done.result()))

        future.add_done_callback(on_done)

    def _on_loop(self, function: Callable[[Any], None], argument: Any) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(function, argument)
