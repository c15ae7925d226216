"""A fleet on a simulated clock: the real dispatcher, policy, registry and worker cores, with measured times."""

import heapq
import itertools
import random
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from kvbaton.engine.scheduler.scheduler import Scheduler, SchedulerConfig
from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.engine.scheduler.step import StepResult
from kvbaton.server.bootstrap.registry import WorkerRegistry
from kvbaton.server.protocol import messages
from kvbaton.server.protocol.generations import WeightGeneration
from kvbaton.server.protocol.timeouts import PEER_TIMEOUT_S, POLL_INTERVAL_S
from kvbaton.server.router.dispatcher import Dispatcher
from kvbaton.server.router.roles import RolePolicy
from kvbaton.server.router.sequence import RoutedSequence
from kvbaton.server.worker import commands, events
from kvbaton.server.worker.core import WorkerCore
from kvbaton.server.worker.state import WorkerState

MAX_RUNNING = 16
_POOL = SchedulerConfig(num_pages=2048, page_size=64, chunk_size=256, max_running=MAX_RUNNING)
_POOL_TOKENS = _POOL.num_pages * _POOL.page_size
_WEIGHTS = WeightGeneration(fingerprint={"weights": "simulated"})
_MESSAGE_S = 0.001


class Times(NamedTuple):
    """In seconds."""

    step: float  # and for each row of it:
    decode_row: float
    prompt_row: float
    transfer: float  # of a token's state
    switch: float

    def of_step(self, decode_rows: int, prompt_rows: int) -> float:
        return self.step + self.decode_row * decode_rows + self.prompt_row * prompt_rows


class Request(NamedTuple):
    arrival: float
    prompt_tokens: int
    answer_tokens: int


class Fleet:
    def __init__(self, roles: list[messages.Role], times: Times, auto_roles: bool) -> None:
        self._times, self._now = times, 0.0
        self._queue: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._registry = WorkerRegistry(partial(self._post, "bootstrap"), PEER_TIMEOUT_S)
        self._dispatcher = Dispatcher("router", partial(self._post, "router"), lambda: self._now)
        self._policy = RolePolicy(self._dispatcher) if auto_roles else None
        info = messages.WorkerInfo("", "decode", "here:1", 0, _WEIGHTS, _POOL_TOKENS, _POOL_TOKENS, MAX_RUNNING, "")
        self._infos = [replace(info, id=str(n), role=role, page_size=_POOL.page_size) for n, role in enumerate(roles)]
        self._cores = {
            info.id: WorkerCore(WorkerState(Scheduler(_POOL), 1, _POOL_TOKENS, b"", _WEIGHTS, role=info.role))
            for info in self._infos
        }

    @property
    def num_switches(self) -> int:
        return sum(core.state.num_switches for core in self._cores.values())

    def serve(self, requests: list[Request]) -> list[list[float]]:
        """For each request, when each of its tokens came. A request that failed has too few."""
        token_times: list[list[float]] = [[] for _ in requests]
        unfinished, rng = set(range(len(requests))), random.Random(0)

        def deliver(index: int, output: messages.Output) -> None:
            token_times[index] += [self._now] * len(output.tokens)
            if output.finish_reason:
                unfinished.remove(index)

        for index, request in enumerate(requests):
            prompt = rng.choices(range(1, 50_000), k=request.prompt_tokens)
            seq = RoutedSequence(prompt, SequenceParams(request.answer_tokens), "", partial(deliver, index))
            self._later(request.arrival, partial(self._dispatcher.submit, seq))
        self._tick()
        while unfinished:
            self._now, _, action = heapq.heappop(self._queue)
            action()
        return token_times

    def _later(self, delay: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._queue, (self._now + delay, next(self._order), action))

    def _post(self, sender: str, to: messages.Peer, message: messages.Message) -> None:
        if to.id == "router":
            self._later(_MESSAGE_S, partial(self._dispatcher.receive, sender, message))
        else:
            self._later(_MESSAGE_S, partial(self._handle, to.id, events.MessageReceived(sender, message)))

    def _tick(self) -> None:
        for info in self._infos:
            self._registry.receive(info.id, messages.Heartbeat(self._cores[info.id].state.with_role(info)), self._now)
            self._handle(info.id, events.Tick())
        self._registry.receive("router", messages.Heartbeat(), self._now)
        self._dispatcher.tick()
        if self._policy and (switch := self._policy.tick(self._now)):
            self._later(self._times.switch, lambda: self._registry.receive("router", switch, self._now))
        self._later(POLL_INTERVAL_S, self._tick)

    def _handle(self, id: str, event: events.Event) -> None:
        def ends(seconds: float, event: events.Event) -> None:
            self._later(seconds, partial(self._handle, id, event))

        for command in self._cores[id].handle(event, self._now):
            match command:
                case commands.Send(to, message):
                    self._post(id, to, message)
                case commands.RunStep(plan):
                    sequences = plan.sequences
                    prompt_rows = sum(seq.num_tokens for seq in sequences if not seq.samples)
                    seconds = self._times.of_step(sum(seq.samples for seq in sequences), prompt_rows)
                    ends(seconds, events.StepDone([StepResult(tokens=[1] * seq.samples) for seq in sequences], seconds))
                case commands.WritePages(peer_id, grant_id, _, pages):
                    seconds = self._times.transfer * len(pages) * _POOL.page_size
                    ends(seconds, events.WriteDone(peer_id, grant_id, [0] * len(pages)))
                case commands.TakeChecksums(grant_id, pages):
                    ends(0, events.ChecksumsDone(grant_id, [0] * len(pages)))
