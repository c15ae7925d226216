"""The router's side of the cluster: runs the dispatcher over a mailbox, and learns the model from a worker."""

import asyncio
import logging
from contextlib import suppress

from kvbaton.cli.flags import Options
from kvbaton.server.bootstrap.service import Registration
from kvbaton.server.protocol import messages as wire
from kvbaton.server.protocol.channel import Clock, Mailbox
from kvbaton.server.router.dispatcher import Dispatcher
from kvbaton.server.router.metrics import Metrics
from kvbaton.text.tokenizer import ModelText, read_template

log = logging.getLogger(__name__)

_REFRESH_WAIT = 0.2


class Router:
    def __init__(self, options: Options) -> None:
        self.options, self._template = options, read_template(options.chat_template)
        self._mailbox, self._clock = Mailbox("router", options.cluster_secret, self._receive), Clock()
        self._registration = Registration(self._mailbox, options.bootstrap or "")
        self.dispatcher = Dispatcher(self._mailbox.id, self._mailbox.send, self._clock)
        self.metrics = Metrics(self.dispatcher)
        self.generations = 0  # accepted, and not yet sent in full
        self._model: tuple[dict[str, str], ModelText] | None = None  # with the fingerprint that it is for
        self._description: tuple[dict[str, str], wire.Description] | None = None
        self._news, self._reported = asyncio.Event(), asyncio.Event()
        self._started = False

    @property
    def text(self) -> ModelText | None:
        return self._model[1] if self._model and self._model[0] == self.dispatcher.fingerprint else None

    @property
    def healthy(self) -> bool:
        decodes = self.dispatcher.ready("decode")
        self._started |= len(decodes) + len(self.dispatcher.ready("prefill")) >= self.options.min_workers
        return bool(self._started and decodes and self.text)

    @property
    def context(self) -> int:
        return max((worker.member.context for worker in self.dispatcher.ready("decode")), default=0)

    def has_room(self, generations: int) -> bool:
        running = sum(worker.member.max_running for worker in self.dispatcher.ready("decode"))
        return not self.generations or self.generations + generations <= running + self.options.max_queued_requests

    def _receive(self, sender: str, message: wire.Message) -> None:
        if isinstance(message, wire.Members):
            self._registration.answered()
        if isinstance(message, wire.Description) and (worker := self.dispatcher.workers.get(sender)):
            self._description = worker.member.fingerprint, message
            self._news.set()
        self.dispatcher.receive(sender, message)
        if isinstance(message, wire.Report):
            self._reported.set()

    async def refresh(self) -> None:
        """Ask the workers for their figures now. One that is slow to answer keeps its last report."""
        self.dispatcher.poll()
        asked = self._clock()
        with suppress(TimeoutError):
            async with asyncio.timeout(_REFRESH_WAIT):
                while any(w.reported < asked and w.state != "lost" for w in self.dispatcher.workers.values()):
                    self._reported.clear()
                    await self._reported.wait()

    async def _learn_model(self) -> None:
        while True:
            await self._news.wait()
            if self._description and not self.text:
                fingerprint, description = self._description
                text = await asyncio.to_thread(ModelText, description, self._template, self.options.tool_call_parser)
                self._model = fingerprint, text
            self._description = None
            self._news.clear()

    async def run(self) -> None:
        learning, turn = asyncio.create_task(self._learn_model()), 0
        try:
            while not learning.done():
                self._registration.beat()
                self._mailbox.tick()
                self.dispatcher.tick()
                if not (self.text or self._description) and (workers := list(self.dispatcher.workers.values())):
                    turn += 1
                    self._mailbox.send(workers[turn % len(workers)].member.peer, wire.Describe())
                await asyncio.wait([learning], timeout=wire.ASK_EVERY)
            learning.result()
        finally:
            learning.cancel()
            self._mailbox.close()
