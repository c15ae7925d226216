"""The router's side of the cluster: runs the dispatcher over a channel, and gets the tokenizer from a worker."""

import asyncio
import itertools
import logging
from contextlib import suppress
from typing import NamedTuple

from kvbaton.server.bootstrap.client import BootstrapClient
from kvbaton.server.options import ServerOptions
from kvbaton.server.protocol import messages
from kvbaton.server.protocol.channel import Channel
from kvbaton.server.protocol.clock import AwakeClock
from kvbaton.server.protocol.timeouts import POLL_INTERVAL_S
from kvbaton.server.router.dispatcher import Dispatcher
from kvbaton.server.router.metrics import Metrics
from kvbaton.text.formats.jinja import read_template
from kvbaton.text.sampling_defaults import read_sampling_defaults
from kvbaton.text.tokenizer import ModelTokenizer

log = logging.getLogger(__name__)

_REFRESH_WAIT_S = 0.2


class _Described(NamedTuple):
    fingerprint: dict[str, str]
    description: messages.Description


class Router:
    """What the HTTP routes see of the deployment."""

    def __init__(self, options: ServerOptions) -> None:
        self.options = options
        self._chat_template = read_template(options.chat_template)
        self._clock = AwakeClock()
        self._channel = Channel("router", options.cluster_secret, self._on_message)
        self._bootstrap = BootstrapClient(self._channel, options.bootstrap or "")
        self.dispatcher = Dispatcher(self._channel.id, self._channel.send, self._clock, options.peer_timeout)
        self.metrics = Metrics(self.dispatcher)
        self.num_sequences = 0  # accepted, and not yet sent in full
        self._tokenizer: ModelTokenizer | None = None
        self._tokenizer_fingerprint: dict[str, str] | None = None
        self._described: _Described | None = None  # while a tokenizer is being made from it
        self._description_arrived = asyncio.Event()
        self._report_arrived = asyncio.Event()
        self._had_min_workers = False

    @property
    def tokenizer(self) -> ModelTokenizer | None:
        """None until it is loaded for the model that is being served."""
        return self._tokenizer if self._tokenizer_fingerprint == self.dispatcher.fingerprint else None

    @property
    def healthy(self) -> bool:
        decodes = self.dispatcher.ready_workers("decode")
        if len(decodes) + len(self.dispatcher.ready_workers("prefill")) >= self.options.min_workers:
            self._had_min_workers = True
        return bool(self._had_min_workers and decodes and self.tokenizer)

    @property
    def context_length(self) -> int:
        return max((worker.info.context_length for worker in self.dispatcher.ready_workers("decode")), default=0)

    def has_room(self, num_sequences: int) -> bool:
        """An idle router takes any request, even one with more choices than the queue holds."""
        max_running = sum(worker.info.max_running for worker in self.dispatcher.ready_workers("decode"))
        capacity = max_running + self.options.max_queued_requests
        return self.num_sequences == 0 or self.num_sequences + num_sequences <= capacity

    async def refresh_metrics(self) -> None:
        """Ask the workers for their figures now. One that is slow to answer keeps its last report."""
        self.dispatcher.poll()
        asked = self._clock()
        workers = self.dispatcher.workers.values()
        with suppress(TimeoutError):
            async with asyncio.timeout(_REFRESH_WAIT_S):
                while any(worker.last_report < asked and worker.state != "lost" for worker in workers):
                    self._report_arrived.clear()
                    await self._report_arrived.wait()

    async def run(self) -> None:
        loading = asyncio.create_task(self._load_tokenizers())
        try:
            for turn in itertools.count():
                self._bootstrap.heartbeat()
                self._channel.tick()
                self.dispatcher.tick()
                workers = list(self.dispatcher.workers.values())
                if workers and not self.tokenizer and not self._described:
                    self._channel.send(workers[turn % len(workers)].info.peer, messages.Describe())
                await asyncio.wait([loading], timeout=POLL_INTERVAL_S)
                if loading.done():
                    return loading.result()
        finally:
            loading.cancel()
            self._channel.close()

    def _on_message(self, sender: str, message: messages.Message) -> None:
        self.dispatcher.receive(sender, message)
        match message:
            case messages.Members():
                self._bootstrap.on_answer()
            case messages.Report():
                self._report_arrived.set()
            case messages.Description() if sender in self.dispatcher.workers:
                self._described = _Described(self.dispatcher.workers[sender].info.fingerprint, message)
                self._description_arrived.set()

    async def _load_tokenizers(self) -> None:
        while True:
            await self._description_arrived.wait()
            if self._described and not self.tokenizer:
                fingerprint, description = self._described
                self._tokenizer = await asyncio.to_thread(self._make_tokenizer, description)
                self._tokenizer_fingerprint = fingerprint
            self._described = None
            self._description_arrived.clear()

    def _make_tokenizer(self, description: messages.Description) -> ModelTokenizer:
        return ModelTokenizer(
            description.files,
            model_name=description.name,
            model_type=description.model_type,
            vocab_size=description.vocab_size,
            eos_token_ids=description.eos_token_ids,
            chat_template=self._chat_template,
            tool_format=self.options.tool_call_parser,
            sampling_defaults=read_sampling_defaults(description.files, self.options.sampling_defaults),
        )
