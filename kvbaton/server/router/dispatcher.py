"""The router's decisions: which workers are alive, where each job runs, and where it goes when its worker is lost.

A job's state is its tokens, so moving it is submitting it again. Like a worker's node, this does no I/O itself.
"""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from kvbaton.engine.sequence import SamplingParams
from kvbaton.server.protocol import messages as wire
from kvbaton.server.protocol.messages import MOST_KILLS, PATIENCE, Member, Message, Output, Peer
from kvbaton.server.router.placement import Remote, prefix_blocks, rank

log = logging.getLogger(__name__)

_WAIT_FOR_WORKER = 120.0  # long enough for one to restart
_PREFILLS = 2  # each may cost PATIENCE before decode computes the prompt itself


@dataclass(eq=False)
class Job:
    tokens: list[int]  # the prompt, then what has been generated
    params: SamplingParams
    salt: str
    deliver: Callable[[Output], None]  # gets every step's output once, in order
    prompt_length: int = field(init=False)
    migrations: int = 0
    scored: int = 0
    kills: int = 0
    # The present attempt:
    id: str = ""
    serial: int = 0
    decode: Remote | None = None
    prefill: Remote | None = None

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)


class Dispatcher:
    def __init__(self, name: str, send: Callable[[Peer, Message], None], clock: Callable[[], float]) -> None:
        self._name, self._send, self._clock = name, send, clock
        self.workers: dict[str, Remote] = {}
        self.fingerprint: dict[str, str] = {}
        self.counters: Counter[str] = Counter()
        self.jobs: dict[str, Job] = {}
        self.homeless: dict[Job, float] = {}
        self._dead: set[str] = set()  # which the bootstrap service may list for a while yet
        self._attempts = 0
        self._disaggregated = False

    def ready(self, role: wire.Role) -> list[Remote]:
        return [worker for worker in self.workers.values() if worker.member.role == role and worker.state == "ready"]

    def submit(self, job: Job) -> None:
        fitting = [w for w in self.ready("decode") if w.member.context >= job.prompt_length + job.params.max_tokens]
        if not fitting:
            self.homeless.setdefault(job, self._clock())
            return
        self.homeless.pop(job, None)
        self._attempts += 1
        blocks = prefix_blocks(job.tokens, job.salt)
        prefills = rank([w for w in self.ready("prefill") if w.member.context >= len(job.tokens) - 1], blocks)[
            :_PREFILLS
        ]
        self.counters["prefill_unavailable_total"] += self._disaggregated and not prefills
        job.id, job.serial = f"{self._name}/{self._attempts}", 0
        job.decode, job.prefill = rank(fitting, blocks)[0], prefills[0] if prefills else None
        for worker in filter(None, (job.decode, job.prefill)):
            worker.take(job.id, blocks, self._attempts)
        self.jobs[job.id] = job
        peers = [worker.member.peer for worker in prefills]
        request = (list(job.tokens), job.prompt_length, job.params, job.salt, peers, job.scored, job.kills)
        self._send(job.decode.member.peer, wire.Submit(job.id, *request))

    def abort(self, job: Job) -> None:
        if job.decode:
            self._send(job.decode.member.peer, wire.Abort(job.id))
        self._detach(job)

    def _detach(self, job: Job) -> None:
        for worker in filter(None, (job.decode, job.prefill)):
            worker.jobs.pop(job.id, None)
        job.decode = job.prefill = None
        self.jobs.pop(job.id, None)
        self.homeless.pop(job, None)

    def _fail(self, job: Job, error: str) -> None:
        self.abort(job)
        job.deliver(Output(job.id, 0, finish_reason="error", error=error))

    def _move(self, job: Job) -> None:
        if job.kills >= MOST_KILLS:
            return self._fail(job, wire.KILLER)
        self._detach(job)
        job.migrations += 1
        self.counters["num_migrations_total"] += 1
        self.submit(job)

    def receive(self, sender: str, message: Message) -> None:
        if isinstance(message, wire.Members):
            return self._listed(message.members)
        if (worker := self.workers.get(sender)) is None:
            return
        worker.heard = self._clock()
        if isinstance(message, Output) and message.id in self.jobs:
            self._output(self.jobs[message.id], message)
        elif isinstance(message, wire.Report):
            self._reported(worker, message)
        elif isinstance(message, wire.Gone):
            del self.workers[sender]
            self._dead.add(sender)
            self._lose(worker, crashed=worker.state != "draining")

    def _listed(self, members: list[Member]) -> None:
        """Being left off the list is not death: the bootstrap service may just have restarted."""
        listed = {member.id for member in members}
        self._dead &= listed
        for id, worker in self.workers.items():
            worker.listed = id in listed
        for member in members:
            if member.id in self.workers or member.id in self._dead:
                continue
            if member.fingerprint != self.fingerprint:
                if self.workers:
                    continue
                for job in list(self.homeless):
                    self._fail(job, "the deployment changed its model")
                self.fingerprint = member.fingerprint
            self.workers[member.id] = Remote(member, self._clock())
            self._disaggregated |= member.role == "prefill"
            self._send(member.peer, wire.Poll([]))

    def _output(self, job: Job, output: Output) -> None:
        if output.serial != job.serial:  # one was lost
            return self._move(job)
        job.serial, job.kills = job.serial + 1, output.kills
        job.tokens += output.tokens
        job.scored += 0 if output.tokens else len(output.logprobs)
        if job.prefill and (output.tokens or output.logprobs):
            del job.prefill.jobs[job.id]
            job.prefill = None
        if output.finish_reason and job.decode:
            job.decode.remember(prefix_blocks(job.tokens, job.salt))
            self._detach(job)
        job.deliver(output)

    def _reported(self, worker: Remote, report: wire.Report) -> None:
        state = "draining" if report.draining else "ready"
        if state != worker.state:
            log.info("%s is %s", worker.member.id, state)
        worker.state, worker.metrics, worker.reported = state, report.metrics, worker.heard
        for job in [*(self.jobs.get(id) for id in report.missing)]:
            if job:
                self._move(job)
        for job in list(self.homeless):
            self.submit(job)

    def _lose(self, worker: Remote, crashed: bool) -> None:
        jobs = [job for job in self.jobs.values() if job.decode is worker]
        log.warning(
            "%s is %s, with %d requests",
            worker.member.id,
            "silent" if worker.member.id in self.workers else "gone",
            len(jobs),
        )
        worker.state = "lost"
        for job in jobs:
            job.kills += crashed and job.serial > 0  # a worker that never saw it did not die of it
            self._move(job)

    def poll(self) -> None:
        for worker in self.workers.values():
            self._send(worker.member.peer, wire.Poll(list(worker.jobs) if worker.member.role == "decode" else []))

    def tick(self) -> None:
        now = self._clock()
        for id, worker in list(self.workers.items()):
            if now - worker.heard > PATIENCE:
                if worker.state != "lost":
                    self._lose(worker, crashed=False)
                if not worker.listed:
                    del self.workers[id]
        for job in [job for job, since in self.homeless.items() if now - since > _WAIT_FOR_WORKER]:
            self._fail(job, "no decode worker is available")
        self.poll()
