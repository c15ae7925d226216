"""The worker loop. It feeds events to the node and carries out its commands; whatever takes time runs on a thread."""

import asyncio
import ctypes
import json
import logging
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from kvbaton.cli import ranks as rendezvous
from kvbaton.cli.flags import Options
from kvbaton.engine.config import Blueprint
from kvbaton.engine.models.checkpoint import TEXT_FILES
from kvbaton.engine.scheduler import Scheduler
from kvbaton.engine.sequence import Work, chain
from kvbaton.engine.speculative.tuner import Depth
from kvbaton.server.bootstrap.service import Registration
from kvbaton.server.protocol import messages as wire
from kvbaton.server.protocol.addresses import join_address, listen, resolve, route_to
from kvbaton.server.protocol.channel import Clock, Mailbox
from kvbaton.server.worker import events
from kvbaton.server.worker.core import Node
from kvbaton.server.worker.state import Site
from kvbaton.transport.base import Range, Transport, page_checksums
from kvbaton.transport.storage.stores import MemoryStore, Store, open_store
from kvbaton.transport.storage.tiers import BaseTier, Loading, PinnedTier, Tier
from kvbaton.transport.tcp import TcpTransport
from kvbaton.transport.ucx import UcxTransport

if TYPE_CHECKING:
    from kvbaton.engine.runner import Runner

log = logging.getLogger(__name__)


class Rank:
    """What every process of a worker has: the model, a pool, and a transport. Rank 0 has the rest as well."""

    def __init__(self, options: Options, number: int) -> None:
        self.options, self.number = options, number
        # A worker that listens everywhere goes by the address from which it reaches the bootstrap service.
        everywhere = resolve(options.host).is_unspecified
        self.host = options.advertise_host or (route_to(options.bootstrap or "") if everywhere else options.host)

    def load(self, blueprint: Blueprint) -> "Runner":
        import torch

        from kvbaton.engine.runner import Runner

        rendezvous.join(self.number, self.options)
        runner = Runner(blueprint, self.number)
        torch.set_num_threads(1)  # its idle threads would spin on the kernels' cores
        runner.warm_up()
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc would keep what loading has freed
            trim(0)
        return runner

    def open_transport(self) -> Transport:
        if self.options.disaggregation_transfer_backend == "tcp":
            return TcpTransport(self.runner.pool.memory, self.options.host, self.host)
        return UcxTransport(self.runner.pool.memory, resolve(self.options.host).is_loopback)

    def start(self, blueprint: Blueprint) -> None:
        self.runner = self.load(blueprint)
        self.transport = self.open_transport()

    def follow(self) -> NoReturn:
        from kvbaton.server.worker.rank_group import follow

        with listen(self.options.host, 0) as witness:
            self.start(Blueprint(self.options))
            follow(self.runner, self.transport, join_address(self.host, witness.getsockname()[1]))


class Worker:
    def __init__(self, options: Options) -> None:
        """Takes its port first and loads last, so that a mistake shows at once."""
        self.options, self.clock, self._loop = options, Clock(), asyncio.get_running_loop()
        self.mailbox = Mailbox(options.disaggregation_mode or "", options.cluster_secret, self._receive)
        self.registration = Registration(self.mailbox, options.bootstrap or "")
        port, rank = self.mailbox.listen(options.host, options.port or 0), Rank(options, 0)
        blueprint, stores = Blueprint(options), self.open_stores()
        log.info("loading the model; a first start also compiles the kernels")
        rank.start(blueprint)
        from kvbaton.server.worker.rank_group import Ranks

        self.runner = runner = rank.runner
        self.pool, self.transport, self.ranks = (
            runner.pool.memory,
            rank.transport,
            Ranks(runner, rank.transport, options.tp_size),
        )
        rendezvous.tidy()
        self._stores = {name: Tier(name, store, self.pool) for name, store in stores.items()}
        self.tiers = dict[str, BaseTier](self._stores)
        if "host" in stores and not isinstance(self.pool, np.ndarray):
            self.tiers["host"] = PinnedTier("host", int(options.hicache_size * 1e9), self.pool)
        self.description = self._describe(blueprint)
        site = Site(
            Scheduler(runner.pages, options.chunked_prefill_size, options.max_running_requests),
            runner.page_size,
            blueprint.layout.page_bytes,
            runner.context,
            root=chain(b"", json.dumps(runner.fingerprint, sort_keys=True).encode()),
            descriptor=self.ranks.descriptor,
            checksums=self.ranks.checksums,
            tiers=tuple(self.tiers),
            reuse=not options.disable_radix_cache,
            local_prefill_threshold=options.local_prefill_threshold,
        )
        self.node = Node(site, Depth(runner.fixed_depth))
        fingerprint = {"protocol": wire.PROTOCOL} | runner.fingerprint
        fingerprint["transfer_backend"] = options.disaggregation_transfer_backend
        fingerprint["tokenizer"] = chain(b"", self.description.files.get("tokenizer.json", b"")).hex()[:16]
        capacity = (runner.context, runner.pages * runner.page_size, options.max_running_requests)
        drafting = f"{blueprint.algorithm} {'auto' if runner.fixed_depth is None else runner.fixed_depth}"
        role: wire.Role = "prefill" if options.disaggregation_mode == "prefill" else "decode"
        self.member = wire.Member(
            self.mailbox.id,
            role,
            join_address(rank.host, port),
            os.getpid(),
            fingerprint,
            *capacity,
            drafting,
            self.ranks.witnesses,
        )
        self._compute, self._summer, self._compiler = (ThreadPoolExecutor(1, n) for n in ("step", "sum", "grammar"))
        self._loads: dict[int, Loading] = {}
        self._ended: asyncio.Future[None] = self._loop.create_future()
        self._drain_began = 0.0

    def open_stores(self) -> dict[str, Store]:
        options, stores = self.options, dict[str, Store]()
        if options.hicache_size:
            stores["host"] = MemoryStore(int(options.hicache_size * 1e9))
        if options.hicache_storage:
            stores["store"] = open_store(options.hicache_storage, int(options.hicache_storage_size * 1e9))
        return stores

    def _describe(self, blueprint: Blueprint) -> wire.Description:
        checkpoint, config = blueprint.checkpoints["target"], blueprint.config
        files = {name: path.read_bytes() for name in TEXT_FILES if (path := checkpoint.folder / name).exists()}
        name = self.options.served_model_name or str(self.options.model_path)
        return wire.Description(name, config.model_type, config.vocab_size, checkpoint.eos_token_ids, files)

    async def run(self) -> None:
        options, member = self.options, self.member
        log.info(
            "%s at %s: transport %s, %d tokens in %.2f GB of pages, %s kernels",
            *(member.id, member.address, options.disaggregation_transfer_backend, member.pool_tokens),
            *(self.pool.nbytes / 1e9, self.runner.ops.numerics),
        )
        try:
            while not self._ended.done() and not self._drained():
                self.registration.beat(member)
                self.mailbox.tick()
                self._handle(events.Tick())
                await asyncio.wait([self._ended], timeout=wire.ASK_EVERY)
            if self._ended.done():
                self._ended.result()
            for tier in self._stores.values():
                tier.flush(wire.PATIENCE)
        finally:
            self._ended.cancel()
            self.registration.leave()
            self.transport.close()
            self.mailbox.close()

    def drain(self) -> None:
        """Take no new requests, finish the present ones, and exit."""
        if not self.node.draining:
            log.info("draining")
            self.node.draining, self._drain_began = True, self.clock()

    def _drained(self) -> bool:
        waited = self.clock() - self._drain_began if self.node.draining else 0
        told = waited > 2 * wire.ASK_EVERY  # by now every router has asked
        return told and (self.node.idle or waited > self.options.drain_timeout)

    def _end(self, error: BaseException) -> None:
        if not self._ended.done():
            self._ended.set_exception(error)

    def _receive(self, sender: str, message: wire.Message) -> None:
        match message:
            case wire.Members():
                self.registration.answered()
            case wire.Refused(reason) if not self.registration.joined:
                self._end(ValueError(f"the bootstrap service refused this worker: {reason}"))
            case wire.Describe():
                self.mailbox.send(wire.Peer(sender), self.description)
            case _:
                self._handle(events.Received(sender, message))

    def _handle(self, event: events.Event) -> None:
        if self._ended.done():
            return
        try:
            commands = self.node.handle(event, self.clock())
            self.ranks.expect(self.node.fetcher.expecting, again=isinstance(event, events.Tick))
            for command in commands:
                self._carry_out(command)
        except Exception as error:  # its books cannot be trusted now; the router moves its requests
            self._end(RuntimeError("the worker's state is broken"))
            log.exception("%s", type(error).__name__)

    def _post(self, function: Callable[[Any], None], argument: Any) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(function, argument)

    def _then(self, future: "Future[Any]", event: Callable[[Any], events.Event]) -> None:
        def done(_: object) -> None:
            if error := future.exception():
                crash = RuntimeError("a task of the worker failed")
                crash.__cause__ = error
                self._post(self._end, crash)
            else:
                self._post(self._handle, event(future.result()))

        future.add_done_callback(done)

    def _carry_out(self, command: events.Command) -> None:
        match command:
            case events.Send(to, message):
                if isinstance(message, wire.Report):
                    for tier in self.tiers.values():
                        message.metrics |= {f"{tier.name}_{name}_total": n for name, n in dict(tier.counts).items()}
                self.mailbox.send(to, message)
            case events.Step(works):
                self._then(self._compute.submit(self._step, works), lambda stepped: stepped)
            case events.Write():
                self._write(command)
            case events.Load(number, name, entries):
                loaded = partial(self._loaded, number, (page for page, _ in entries))
                self._loads[number] = self.tiers[name].load(entries, partial(self._post, loaded))
            case events.EndLoad(number):
                self._loads.pop(number).stop()
            case events.Keep(number, entries):
                self._then(self.tiers["host"].keep(entries), lambda _: events.Kept(number))
            case events.Share(page, key):
                self._stores["store"].share(page, key)
            case events.Compile(id, grammar):
                compiled = self._compiler.submit(self.runner.sampler.grammars.compile, grammar)
                self._then(compiled, lambda _: events.Compiled(id))

    def _step(self, works: list[Work]) -> events.Stepped:
        began = time.perf_counter()
        return events.Stepped(self.ranks.step(works), time.perf_counter() - began)

    def _loaded(self, number: int, pages: Iterator[int], found: bool) -> None:
        if found and number in self._loads:
            self.ranks.replicate(next(pages))
        self._handle(events.Loaded(number, found))

    def _write(self, write: events.Write) -> None:
        """The checksums are taken while the bytes travel."""
        size = self.pool.shape[1]
        ranges = [Range(a * size, b * size, size) for a, b in zip(write.sources, write.targets, strict=True)]
        sums = self._summer.submit(page_checksums, self.pool, write.sources, write.labels)

        def landed(done: "Future[None]") -> None:
            if error := done.exception():
                log.warning("a write to %s failed: %s", write.grant[0], error)
            self._then(sums, lambda checksums: events.Wrote(write.grant, None if error else checksums))

        self.ranks.write(write.descriptor, ranges).add_done_callback(landed)
