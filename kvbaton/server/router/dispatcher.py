"""The router's decisions: which workers are alive, where each sequence runs, and where it goes when one is lost."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from kvbaton.engine.sequence import SamplingParams
from kvbaton.server.protocol import messages
from kvbaton.server.protocol.messages import Message, Output, Peer, WorkerInfo
from kvbaton.server.protocol.timeouts import NO_WORKER_TIMEOUT_S, PEER_TIMEOUT_S
from kvbaton.server.router.placement import RemoteWorker, best_first, prefix_keys

log = logging.getLogger(__name__)

_MAX_PREFILL_CHOICES = 2  # each may cost a peer timeout before decode computes the prompt itself


@dataclass(eq=False)
class RoutedSequence:
    """A sequence as the router knows it. That is all there is to know, so any worker can take it over."""

    tokens: list[int]  # the prompt, then what has been generated
    params: SamplingParams
    salt: str
    deliver: Callable[[Output], None]  # gets every step's output once, in order
    prompt_length: int = field(init=False)
    num_scored: int = 0
    num_migrations: int = 0
    num_worker_deaths: int = 0
    # Of the present attempt. Each has a new id, so that an earlier worker's late outputs are ignored.
    id: str = ""
    next_serial: int = 0
    decode: RemoteWorker | None = None
    prefill: RemoteWorker | None = None  # until the first token

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def workers(self) -> list[RemoteWorker]:
        return [worker for worker in (self.decode, self.prefill) if worker]


class Dispatcher:
    """It has no socket or clock of its own, only the two functions that it is given, so the simulator can run it.

    It polls every worker. A worker that is proved dead, or has been silent too long, is lost: its sequences are
    submitted to another with the tokens that they have so far, and their clients see only a pause.
    """

    def __init__(self, router_id: str, send: Callable[[Peer, Message], None], clock: Callable[[], float]) -> None:
        self._router_id = router_id
        self._send = send
        self._clock = clock
        self.workers: dict[str, RemoteWorker] = {}
        self.fingerprint: dict[str, str] = {}
        self.counters: Counter[str] = Counter()
        self.assigned: dict[str, RoutedSequence] = {}
        self.unassigned: dict[RoutedSequence, float] = {}  # since when each has waited for a decode worker
        self._dead_ids: set[str] = set()  # which the bootstrap service may list for a while yet
        self._num_attempts = 0
        self._has_seen_prefill = False

    def ready_workers(self, role: messages.Role) -> list[RemoteWorker]:
        return [worker for worker in self.workers.values() if worker.info.role == role and worker.state == "ready"]

    def submit(self, seq: RoutedSequence) -> None:
        decodes = self._fitting("decode", seq.prompt_length + seq.params.max_tokens)
        if not decodes:
            self.unassigned.setdefault(seq, self._clock())
            return
        self.unassigned.pop(seq, None)
        keys = prefix_keys(seq.tokens, seq.salt)
        prefills = best_first(self._fitting("prefill", len(seq.tokens) - 1), keys)[:_MAX_PREFILL_CHOICES]
        if self._has_seen_prefill and not prefills:
            self.counters["prefill_unavailable_total"] += 1

        self._num_attempts += 1
        seq.id = f"{self._router_id}/{self._num_attempts}"
        seq.next_serial = 0
        seq.decode = best_first(decodes, keys)[0]
        seq.prefill = prefills[0] if prefills else None
        for worker in seq.workers:
            worker.assign(seq.id, keys, turn=self._num_attempts)
        self.assigned[seq.id] = seq
        submit = messages.Submit(
            id=seq.id,
            tokens=list(seq.tokens),
            prompt_length=seq.prompt_length,
            params=seq.params,
            salt=seq.salt,
            prefills=[worker.info.peer for worker in prefills],
            num_scored=seq.num_scored,
            num_worker_deaths=seq.num_worker_deaths,
        )
        self._send(seq.decode.info.peer, submit)

    def abort(self, seq: RoutedSequence) -> None:
        if seq.decode:
            self._send(seq.decode.info.peer, messages.Abort(seq.id))
        self._detach(seq)

    def receive(self, sender: str, message: Message) -> None:
        if isinstance(message, messages.Members):
            return self._on_members(message.members)
        if (worker := self.workers.get(sender)) is None:
            return
        worker.last_heard = self._clock()
        match message:
            case Output() if message.id in self.assigned:
                self._on_output(self.assigned[message.id], message)
            case messages.Report():
                self._on_report(worker, message)
            case messages.Gone():
                del self.workers[sender]
                self._dead_ids.add(sender)
                self._lose(worker, "gone", crashed=worker.state != "draining")

    def poll(self) -> None:
        for worker in self.workers.values():
            wanted = list(worker.loads) if worker.info.role == "decode" else []
            self._send(worker.info.peer, messages.Poll(wanted))

    def tick(self) -> None:
        now = self._clock()
        for id, worker in list(self.workers.items()):
            if now - worker.last_heard > PEER_TIMEOUT_S:
                if worker.state != "lost":
                    self._lose(worker, "silent", crashed=False)
                if not worker.listed:
                    del self.workers[id]
        for seq, since in list(self.unassigned.items()):
            if now - since > NO_WORKER_TIMEOUT_S:
                self._fail(seq, "no decode worker is available")
        self.poll()

    def _fitting(self, role: messages.Role, num_tokens: int) -> list[RemoteWorker]:
        return [worker for worker in self.ready_workers(role) if worker.info.context_length >= num_tokens]

    def _detach(self, seq: RoutedSequence) -> None:
        for worker in seq.workers:
            worker.loads.pop(seq.id, None)
        seq.decode = seq.prefill = None
        self.assigned.pop(seq.id, None)
        self.unassigned.pop(seq, None)

    def _fail(self, seq: RoutedSequence, error: str) -> None:
        self.abort(seq)
        seq.deliver(Output(seq.id, serial=0, finish_reason="error", error=error))

    def _migrate(self, seq: RoutedSequence) -> None:
        if seq.num_worker_deaths >= messages.MAX_WORKER_DEATHS:
            return self._fail(seq, messages.WORKER_DEATHS_ERROR)
        self._detach(seq)
        seq.num_migrations += 1
        self.counters["num_migrations_total"] += 1
        self.submit(seq)

    def _on_members(self, members: list[WorkerInfo]) -> None:
        """Being left off the list is not death: the bootstrap service may just have restarted."""
        listed_ids = {info.id for info in members}
        self._dead_ids &= listed_ids
        for id, worker in self.workers.items():
            worker.listed = id in listed_ids
        for info in members:
            if info.id not in self.workers and info.id not in self._dead_ids:
                self._add_worker(info)

    def _add_worker(self, info: WorkerInfo) -> None:
        if info.fingerprint != self.fingerprint:
            if self.workers:  # another model can be served only once this one's workers have all gone
                return
            for seq in list(self.unassigned):
                self._fail(seq, "the deployment changed its model")
            self.fingerprint = info.fingerprint
        self.workers[info.id] = RemoteWorker(info, last_heard=self._clock())
        self._has_seen_prefill |= info.role == "prefill"
        self._send(info.peer, messages.Poll([]))

    def _on_output(self, seq: RoutedSequence, output: Output) -> None:
        if output.serial != seq.next_serial:  # one was lost
            return self._migrate(seq)
        seq.next_serial += 1
        seq.num_worker_deaths = output.num_worker_deaths
        seq.tokens += output.tokens
        if not output.tokens:
            seq.num_scored += len(output.logprobs)
        if seq.prefill and (output.tokens or output.logprobs):
            del seq.prefill.loads[seq.id]
            seq.prefill = None
        if output.finish_reason and seq.decode:
            seq.decode.remember(prefix_keys(seq.tokens, seq.salt))  # the next turn of a chat starts with all this
            self._detach(seq)
        seq.deliver(output)

    def _on_report(self, worker: RemoteWorker, report: messages.Report) -> None:
        before = worker.state
        worker.state = "draining" if report.draining else "ready"
        if worker.state != before:
            log.info("%s is %s", worker.info.id, worker.state)
        worker.metrics = report.metrics
        worker.last_report = worker.last_heard
        for id in report.missing:
            if id in self.assigned:
                self._migrate(self.assigned[id])
        for seq in list(self.unassigned):
            self.submit(seq)

    def _lose(self, worker: RemoteWorker, why: str, crashed: bool) -> None:
        sequences = [seq for seq in self.assigned.values() if seq.decode is worker]
        log.warning("%s is %s, with %d requests", worker.info.id, why, len(sequences))
        worker.state = "lost"
        for seq in sequences:
            if crashed and seq.next_serial > 0:  # a worker that never got the sequence did not die of it
                seq.num_worker_deaths += 1
            self._migrate(seq)
