"""Runs `kvbaton worker` on a leader: joins the deployment, and connects the core to the executor."""

import asyncio
import logging
import os
from dataclasses import replace
from typing import TYPE_CHECKING, cast

from kvbaton.engine.cache.keys import digest
from kvbaton.engine.checkpoint.checkpoint import TIKTOKEN_FILE
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.fingerprint import weights_id
from kvbaton.engine.scheduler.scheduler import Scheduler
from kvbaton.refusals import InputError
from kvbaton.server.bootstrap.client import BootstrapClient
from kvbaton.server.health import serve_health
from kvbaton.server.options import ServerOptions
from kvbaton.server.protocol import messages
from kvbaton.server.protocol.addresses import join_address, listen
from kvbaton.server.protocol.channel import Channel
from kvbaton.server.protocol.clock import AwakeClock
from kvbaton.server.protocol.description import describe_model
from kvbaton.server.protocol.generations import WeightGeneration
from kvbaton.server.protocol.timeouts import DRAIN_NOTICE_S, POLL_INTERVAL_S
from kvbaton.server.tracing import Tracer
from kvbaton.server.worker import events
from kvbaton.server.worker.core import WorkerCore
from kvbaton.server.worker.outbound_links import OutboundLinks
from kvbaton.server.worker.ranks import startup
from kvbaton.server.worker.shared_cores import SharedCores
from kvbaton.server.worker.state import WorkerState
from kvbaton.server.worker.watchdog import Watchdog
from kvbaton.transport.storage.stores import Store, open_store

if TYPE_CHECKING:
    from kvbaton.kernels.cpu.backend import CpuOps

log = logging.getLogger(__name__)


def _open_store(options: ServerOptions, config: EngineConfig) -> Store | None:
    if not options.hicache_storage:
        return None
    max_bytes = int(options.hicache_storage_size * 1e9)
    page_bytes = config.layout.page_bytes
    return open_store(options.hicache_storage, max_bytes, page_bytes, options.hicache_storage_ttl)


class WorkerProcess:
    def __init__(self, options: ServerOptions, rank: int) -> None:
        """Takes its port first and imports torch last, so that a mistake shows at once."""
        self._options = options
        self._clock = AwakeClock()
        self._role: messages.Role = "prefill" if options.disaggregation_mode == "prefill" else "decode"
        self._channel = Channel(self._role, options.cluster_secret, self._on_message)
        self._bootstrap = BootstrapClient(self._channel, options.bootstrap or "")
        if rank > 0:  # the ports that flags name are the first data-parallel group's
            options = replace(options, port=None, health_port=None)
        port = self._channel.listen(options.host, options.port or 0)
        address = join_address(startup.advertised_host(options), port)
        health_port = options.health_port
        self._health_listener = listen(options.host, health_port) if health_port else None
        endpoint = options.otlp_traces_endpoint
        self._tracer = Tracer(endpoint, "worker", self._channel.id) if endpoint else None
        config = EngineConfig(options)
        store = _open_store(options, config)

        log.info("loading the model; a first start also compiles the kernels")
        from kvbaton.server.worker.executor import CommandExecutor
        from kvbaton.server.worker.ranks.group import RankGroup
        from kvbaton.server.worker.weights.loader import UpdateLoader

        own_peer = messages.Peer(self._channel.id, address)
        local, links = startup.start_rank(options, config, rank, own_peer)
        self._runner = local.runner
        self._cores = self._share_cores()
        self._ranks = RankGroup(local, links)
        self._executor = CommandExecutor(
            self._ranks,
            self._channel,
            Watchdog(options.watchdog_timeout, self._clock),
            UpdateLoader(self._ranks, options),
            links=OutboundLinks(options.disaggregation_transfer_backend),
            host_tier_bytes=options.host_tier_bytes(config.layout.page_bytes),
            store=store,
            tracer=self._tracer,
            on_event=self._on_event,
            on_crash=self._on_crash,
        )
        sizes = config.parallel_sizes
        leaders = [self._ranks.peer_of(group) for group in range(sizes.dp)]
        self._description = describe_model(config, options.served_model_name)
        first_group_id = leaders[0].id if sizes.dp > 1 else ""
        self._info = self._describe_worker(config, address, first_group_id)
        self._state = self._make_state(config, leaders)
        self._state.counters["weight_cache_fallbacks_total"] = self._runner.weights.num_cache_fallbacks
        self._core = WorkerCore(self._state)
        self._failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._drain_began = 0.0
        self._refusal: str | None = None

    def _share_cores(self) -> SharedCores | None:
        """Lets the kernels borrow other workers' idle cores, if the launcher has arranged that."""
        cores = SharedCores.inherited()
        if cores:
            cast("CpuOps", self._runner.ops).share_cores(cores.is_busy, cores.own)
            log.info(
                "it owns %d of the cores, and borrows the others while they are idle",
                len(cores.own),
            )
        return cores

    def _make_state(self, config: EngineConfig, leaders: list[messages.Peer]) -> WorkerState:
        options = self._options
        first_leader, *other_leaders = leaders
        other_groups: tuple[messages.Peer, ...] = (first_leader,)
        if self._ranks.number == 0:
            # The other groups dial the first, which needs no address to answer on their connections.
            other_groups = tuple(messages.Peer(leader.id) for leader in other_leaders)
        return WorkerState(
            scheduler=Scheduler(self._runner.scheduler_config),
            page_bytes=config.layout.page_bytes,
            context_length=self._runner.context_length,
            descriptor=self._ranks.descriptor,
            started_with=self._info.started_with,
            peer=self._info.peer,
            fetches_pages=not options.disable_page_fetch,
            tiers=tuple(self._executor.tiers),
            local_prefill_threshold=options.local_prefill_threshold,
            peer_timeout_s=options.peer_timeout,
            drain_timeout_s=options.drain_timeout,
            role=self._role,
            group=self._ranks.number,
            other_groups=other_groups,
        )

    def _describe_worker(
        self,
        config: EngineConfig,
        address: str,
        first_group_id: str,
    ) -> messages.WorkerInfo:
        options = self._options
        runner = self._runner
        files = self._description.files
        vocabulary = files.get("tokenizer.json") or files.get(TIKTOKEN_FILE, b"")
        # It has three more things that workers must agree on, though no page depends on them.
        fingerprint = {
            "protocol": messages.PROTOCOL,
            **runner.first_fingerprint,
            "transfer_backend": options.disaggregation_transfer_backend,
            "tokenizer": digest(vocabulary).hex()[:16],
        }
        version = options.weight_version or ""
        first_id = weights_id(runner.first_fingerprint)
        origin = f"{version} {first_id.hex()} {fingerprint['tokenizer']}"
        return messages.WorkerInfo(
            id=self._channel.id,
            role=self._role,
            address=address,
            pid=os.getpid(),
            started_with=WeightGeneration(version, fingerprint, first_id, origin=origin),
            context_length=runner.context_length,
            pool_tokens=runner.num_pages * runner.page_size,
            max_running=options.max_running_requests,
            speculation=config.speculation,
            rank_addresses=self._ranks.peer_of(self._ranks.number).rank_addresses,
            first_group_id=first_group_id,
            page_size=runner.page_size,
        )

    async def run(self) -> int:
        """Returns the exit status once drained, and raises if the worker is refused or breaks."""
        info = self._info
        log.info(
            "%s at %s: transport %s, %d tokens in %.2f GB of pages, %s kernels",
            info.id,
            info.address,
            self._options.disaggregation_transfer_backend,
            info.pool_tokens,
            self._runner.num_pages * self._state.page_bytes / 1e9,
            self._runner.ops.numerics,
        )
        if self._health_listener:
            await serve_health(self._health_listener, self._is_healthy)
        status = 0
        try:
            while not self._failure.done() and not self._may_exit():
                if self._refusal:
                    raise InputError(f"the bootstrap service refused this worker: {self._refusal}")
                if not self._state.has_drained:
                    self._bootstrap.send(self._core.heartbeat(info))
                self._channel.tick()
                self._executor.tick()
                self._on_event(events.Tick())
                if self._core.needs_restart and not self._state.draining:
                    log.error("too much of the pool is in quarantine for a silent peer; restart this worker")
                    status = 1
                    self.drain()
                if self._core.groups.any_is_draining:
                    self.drain()
                await asyncio.wait([self._failure], timeout=POLL_INTERVAL_S)
            if self._failure.done():
                self._failure.result()
            return status
        finally:
            self._failure.cancel()
            self._bootstrap.leave()
            self._ranks.local.transport.close()
            self._channel.close()
            if self._tracer:
                self._tracer.close()

    def _is_healthy(self) -> bool:
        return self._bootstrap.joined and not self._state.draining

    def drain(self) -> None:
        """Makes the worker take no new requests, finish the present ones, and exit."""
        if not self._state.draining:
            log.info("draining")
            self._state.draining = True
            self._drain_began = self._clock()

    def _may_exit(self) -> bool:
        """Lets the first data-parallel group exit for all, once all have drained.

        Until then, a group that has drained goes on running its experts for the others.
        """
        state = self._state
        waited = self._clock() - self._drain_began
        is_finished = self._core.idle or waited > self._options.drain_timeout
        is_over = waited > DRAIN_NOTICE_S and is_finished
        if state.draining and is_over and not state.has_drained:
            state.has_drained = True
            self._executor.flush_store()
            self._bootstrap.leave()
        return state.has_drained and state.group == 0 and self._core.groups.all_have_drained

    def _on_message(self, sender: str, message: messages.Message) -> None:
        match message:
            case messages.Members():
                self._bootstrap.on_answer()
                self._on_event(events.MessageReceived(sender, message))
            case messages.Refused(reason) if not self._bootstrap.joined:
                self._refusal = reason
            case messages.Describe():
                self._channel.send(messages.Peer(sender), self._description)
            case _:
                self._on_event(events.MessageReceived(sender, message))

    def _on_event(self, event: events.Event) -> None:
        if self._failure.done():
            return
        try:
            commands = self._core.handle(event, self._clock())
            if self._cores:
                self._cores.set_busy(self._core.is_stepping)
            self._ranks.expect_writes(self._core.expects_writes)
            for command in commands:
                self._executor.execute(command)
        except Exception as error:
            self._on_crash(error)

    def _on_crash(self, cause: BaseException) -> None:
        """Ends the worker, whose reference counts cannot be trusted. The router moves its requests."""
        crash = RuntimeError("the worker's state is broken")
        crash.__cause__ = cause
        if not self._failure.done():
            self._failure.set_exception(crash)
