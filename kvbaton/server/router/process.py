"""Runs the router's dispatcher over a channel, and gets the tokenizer from a worker."""

import asyncio
import logging
import random
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from kvbaton.server.bootstrap.client import BootstrapClient
from kvbaton.server.options import ServerOptions
from kvbaton.server.protocol import messages
from kvbaton.server.protocol.channel import Channel
from kvbaton.server.protocol.clock import AwakeClock
from kvbaton.server.protocol.generations import Ledger, WeightGeneration
from kvbaton.server.protocol.timeouts import POLL_INTERVAL_S
from kvbaton.server.router.admin_sync import AdminSync
from kvbaton.server.router.dispatcher import Dispatcher
from kvbaton.server.router.metrics import Metrics
from kvbaton.server.router.placement import RemoteWorker
from kvbaton.server.router.queue import RequestQueue
from kvbaton.server.router.roles import RolePolicy
from kvbaton.server.tracing import Tracer
from kvbaton.text.formats.jinja import read_template
from kvbaton.text.tokenizer import ModelTokenizer, make_tokenizer

log = logging.getLogger(__name__)

_REFRESH_WAIT_S = 0.2
_TAKE_OVER_WAIT_S = 30.0


class ServedModel(NamedTuple):
    """A served model lasts across updates, which change only the weights."""

    generation: WeightGeneration  # that was current when a worker described the model
    description: messages.Description
    tokenizer: ModelTokenizer


class Router:
    """The HTTP routes reach the deployment through this object."""

    def __init__(self, options: ServerOptions) -> None:
        self.options = options
        self._chat_template = read_template(options.chat_template)
        self._clock = AwakeClock()
        self._channel = Channel("router", options.cluster_secret, self._on_message)
        endpoint = options.otlp_traces_endpoint
        self.tracer = Tracer(endpoint, "router", self._channel.id) if endpoint else None
        self.bootstrap = BootstrapClient(self._channel, options.bootstrap or "")
        self.dispatcher = Dispatcher(
            self._channel.id,
            self._channel.send,
            self._clock,
            options.peer_timeout,
        )
        self.admin_sync = AdminSync(self._channel.id, self.dispatcher, self._clock)
        self._last_heartbeat = messages.Heartbeat()
        self._role_policy = RolePolicy(self.dispatcher) if options.auto_roles else None
        self.metrics = Metrics(self.dispatcher)
        self.queue = RequestQueue(options.max_queued_requests)
        self.model: ServedModel | None = None
        self._to_load: asyncio.Queue[tuple[WeightGeneration, messages.Description]] = asyncio.Queue()
        # Each of these workers has been asked to describe that generation.
        self._asked: dict[str, WeightGeneration] = {}
        self._is_loading_model = False
        self._model_loaded = asyncio.Event()
        self._report_arrived = asyncio.Event()
        self._had_min_workers = False

    @property
    def healthy(self) -> bool:
        if len(self.dispatcher.ready_workers()) >= self.options.min_workers:
            self._had_min_workers = True
        return bool(self._had_min_workers and self.model and self._decode_workers())

    @property
    def _model_is_current(self) -> bool:
        ledger = self.dispatcher.ledger
        if ledger is None or self.model is None:
            return False
        return self.model.generation.origin == ledger.current.origin

    async def current_model(self) -> ServedModel | None:
        """Returns None unless a request could be served now.

        While new workers take over, this waits for their tokenizer.
        """
        with suppress(TimeoutError):
            async with asyncio.timeout(_TAKE_OVER_WAIT_S):
                while self.healthy and not self._model_is_current:
                    self._model_loaded.clear()
                    await self._model_loaded.wait()
        return self.model if self.healthy and self._model_is_current else None

    def _decode_workers(self) -> list[RemoteWorker]:
        """A new generation is current a moment before its first worker has answered a poll."""
        ready = self.dispatcher.ready_workers("decode")
        if ready or self._model_is_current:
            return ready
        workers = self.dispatcher.workers.values()
        starting = [worker for worker in workers if worker.state == "starting"]
        return [worker for worker in starting if worker.info.role == "decode"]

    @property
    def context_length(self) -> int:
        return max((worker.info.context_length for worker in self._decode_workers()), default=0)

    @property
    def max_running(self) -> int:
        return sum(worker.info.max_running for worker in self._decode_workers())

    async def refresh_reports(self) -> None:
        """Asks the workers for their figures now.

        A worker that is slow to answer keeps its last report.
        """
        self.dispatcher.poll()
        asked = self._clock()
        await self._wait_for_workers(lambda worker: worker.last_report < asked)

    async def settle_reports(self) -> None:
        """Waits for the figures of sequences that this router has just ended, as at a stop string.

        A worker sends those unasked. When it ends a sequence itself, they precede the last output.
        """
        began = self._clock()

        def is_awaited(worker: RemoteWorker) -> bool:
            since = worker.stale_since
            return since is not None and began - _REFRESH_WAIT_S < since <= began

        await self._wait_for_workers(is_awaited)

    async def _wait_for_workers(self, is_awaited: Callable[[RemoteWorker], bool]) -> None:
        workers = self.dispatcher.workers.values()
        with suppress(TimeoutError):
            async with asyncio.timeout(_REFRESH_WAIT_S):
                while any(is_awaited(worker) and worker.state != "lost" for worker in workers):
                    self._report_arrived.clear()
                    await self._report_arrived.wait()

    def send_heartbeat(self, proposal: Ledger | None = None) -> None:
        heartbeat = self.admin_sync.heartbeat()
        self._last_heartbeat = heartbeat
        self.bootstrap.send(replace(heartbeat, ledger=proposal) if proposal else heartbeat)

    async def run(self) -> None:
        loading = asyncio.create_task(self._load_models())
        try:
            while True:
                self.send_heartbeat()
                self._channel.tick()
                self.dispatcher.tick()
                switch = self._role_policy.tick(self._clock()) if self._role_policy else None
                if switch:
                    self.bootstrap.propose(switch)
                self._ask_for_description()
                await asyncio.wait([loading], timeout=POLL_INTERVAL_S)
                if loading.done():
                    return loading.result()
        finally:
            loading.cancel()
            # Otherwise other routers would wait for this one to obey a pause or an abort.
            self.bootstrap.leave()
            self._channel.close()
            if self.tracer:
                self.tracer.close()

    def _on_message(self, sender: str, message: messages.Message) -> None:
        self.dispatcher.receive(sender, message)
        match message:
            case messages.Members():
                self.bootstrap.on_answer()
                self.admin_sync.on_members(message)
                # Another router may be waiting for this news.
                if self.admin_sync.heartbeat() != self._last_heartbeat:
                    self.send_heartbeat()
            case messages.Report():
                self._report_arrived.set()
                if not self._asked:
                    self._ask_for_description()
            case messages.MetricsReport():
                self._report_arrived.set()
            case messages.Description() if sender in self._asked:
                self._to_load.put_nowait((self._asked[sender], message))
                self._asked.clear()
                self._is_loading_model = True

    def _ask_for_description(self) -> None:
        ledger = self.dispatcher.ledger
        workers = self.dispatcher.ready_workers()
        if ledger and workers and not self._model_is_current and not self._is_loading_model:
            origin = ledger.current.origin
            founders = [worker for worker in workers if worker.info.started_with.origin == origin]
            info = random.choice(founders or workers).info
            self._asked[info.id] = ledger.current
            self._channel.send(info.peer, messages.Describe())

    async def _load_models(self) -> None:
        while True:
            generation, description = await self._to_load.get()
            tokenizer = await asyncio.to_thread(
                make_tokenizer,
                description,
                self.options,
                self._chat_template,
            )
            self.model = ServedModel(generation, description, tokenizer)
            self._is_loading_model = False
            self._model_loaded.set()
