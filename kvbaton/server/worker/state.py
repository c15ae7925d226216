"""Defines the state that `WorkerCore` shares with its parts."""

from collections import Counter
from dataclasses import dataclass, field

from msgspec.structs import replace

from kvbaton.engine.scheduler.scheduler import Scheduler
from kvbaton.engine.scheduler.sequence import Sequence, SequenceParams
from kvbaton.server.protocol.admin_state import Pause
from kvbaton.server.protocol.generations import WeightGeneration
from kvbaton.server.protocol.messages import Message, Output, Outputs, Peer, Role, WorkerInfo
from kvbaton.server.protocol.timeouts import PEER_TIMEOUT_S
from kvbaton.server.worker.commands import Command, RecordSpan, Send

MAX_QUARANTINED_SHARE = 0.25  # of the pool. A worker that has lost more for long restarts


@dataclass
class WorkerState:
    scheduler: Scheduler
    page_bytes: int
    context_length: int
    descriptor: bytes  # how peers write to this pool
    started_with: WeightGeneration = field(default_factory=WeightGeneration)
    peer: Peer = field(default_factory=lambda: Peer(""))  # how peers call this worker
    fetches_pages: bool = True
    tiers: tuple[str, ...] = ()  # "host", "store" or both, in the order that they are tried
    local_prefill_threshold: int = 0
    peer_timeout_s: float = PEER_TIMEOUT_S
    drain_timeout_s: float = 30.0
    role: Role = "decode"
    num_switches: int = 0
    group: int = 0  # which of the worker's data-parallel groups this is
    # Group 0 lists all the other groups, and each of those lists group 0.
    other_groups: tuple[Peer, ...] = ()

    # The worker takes sequences for these weights. The oldest come first.
    weights_ids: list[bytes] = field(init=False)
    pause: Pause = field(default_factory=Pause)  # is only remembered here, for routers that restart
    draining: bool = False
    has_drained: bool = False  # this group is done, and waits only for the other groups
    now: float = 0.0  # the time of the event being handled
    commands: list[Command] = field(default_factory=list)  # what the event has led to so far
    # These are the `Outputs` messages among those commands, by router.
    _outputs: dict[str, Outputs] = field(default_factory=dict)
    counters: Counter[str] = field(default_factory=Counter)  # by their names as metrics
    # This part of each counter is from the worker's other role.
    other_role_counters: Counter[str] = field(default_factory=Counter)
    # No work has begun on these sequences.
    queued_since: dict[Sequence, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.weights_ids = [self.started_with.weights_id]

    def with_role(self, info: WorkerInfo) -> WorkerInfo:
        return replace(info, role=self.role, num_switches=self.num_switches)

    def send(self, to: Peer, message: Message) -> None:
        self.commands.append(Send(to, message))

    def send_output(self, router_id: str, output: Output) -> None:
        """An event's outputs for one router travel together."""
        if router_id not in self._outputs:
            self._outputs[router_id] = Outputs([])
            self.send(Peer(router_id), self._outputs[router_id])
        self._outputs[router_id].outputs.append(output)

    def record_span(self, name: str, trace_context: str, began: float, **attributes: str | int) -> None:
        if trace_context:
            self.commands.append(RecordSpan(name, trace_context, self.now - began, attributes))

    def take_commands(self) -> list[Command]:
        commands = self.commands
        self.commands = []
        self._outputs = {}
        return commands

    def new_sequence(
        self,
        id: str,
        tokens: list[int],
        prompt_length: int,
        params: SequenceParams | None,
        weights_id: bytes,
        salt: str,
        sibling: Sequence | None = None,
    ) -> Sequence:
        seq = self.scheduler.new_sequence(
            id,
            tokens,
            prompt_length,
            params,
            weights_id,
            salt,
            sibling=sibling,
        )
        self.queued_since[seq] = self.now
        self.counters["prefix_cache_queries_total"] += seq.num_cacheable
        return seq

    def end_queue_time(self, seq: Sequence) -> None:
        if seq in self.queued_since:
            seq.counts.queue_ms += 1000 * (self.now - self.queued_since.pop(seq))
