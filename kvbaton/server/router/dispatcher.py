"""Makes the router's decisions: where each sequence runs, and where it goes if a worker is lost."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable

from kvbaton.engine.errors import ErrorKind, SequenceError
from kvbaton.server.protocol import messages
from kvbaton.server.protocol.admin_state import Pause
from kvbaton.server.protocol.generations import Ledger, WeightGeneration
from kvbaton.server.protocol.messages import Message, Output, Peer
from kvbaton.server.protocol.timeouts import NO_WORKER_TIMEOUT_S, PEER_TIMEOUT_S
from kvbaton.server.router.answer_log import AnswerLog
from kvbaton.server.router.fleet import Fleet
from kvbaton.server.router.placement import Placer, RemoteWorker
from kvbaton.server.router.sequence import RoutedSequence
from kvbaton.server.router.submission import Submissions

log = logging.getLogger(__name__)

WORKER_DEATHS_ERROR = SequenceError(
    ErrorKind.WORKER_DEATHS,
    "workers keep dying while they have this request, so it is not given to another",
)
_NO_WORKER_ERROR = SequenceError(
    ErrorKind.NO_WORKER,
    "no decode worker with room for this request is available",
)
_OUTLIVED_WEIGHTS = "no worker with room for this request has its weights any more"


class Dispatcher:
    """Places sequences on workers, and passes their outputs on.

    The dispatcher has no socket or clock of its own, only the two functions that it is given, so
    the simulator can run it.

    The dispatcher polls every worker. A worker that is proved dead, or has been silent too long, is
    lost: its sequences are submitted to another with the tokens that they have so far, and their
    clients see only a pause.

    Any sequence on a worker that crashed may be the cause, so each becomes a *suspect*. Its next
    worker puts it on trial (see `Trials`). A few steps clear the suspect, since they take it past
    the step that was fatal. If the worker dies during the trial, the suspect is the culprit, and
    fails.

    A request runs on one generation of weights. The request waits for a worker with the current
    generation, but an older generation will not come back, so a request that has lost its last such
    worker is aborted.
    """

    def __init__(
        self,
        router_id: str,
        send: Callable[[Peer, Message], None],
        clock: Callable[[], float],
        peer_timeout_s: float = PEER_TIMEOUT_S,
    ) -> None:
        self._router_id = router_id
        self._send = send
        self._clock = clock
        self._fleet = Fleet(clock, peer_timeout_s)
        self.workers = self._fleet.workers
        self.ledger: Ledger | None = None
        self.pause = Pause()
        # Every poll asks the workers for these, for as long as an administrator waits.
        self.update: messages.Update | None = None
        self.refused_update_id = ""
        self.flush_id = ""
        self.counters: Counter[str] = Counter()
        self.assigned: dict[str, RoutedSequence] = {}
        # Each of these has waited for a decode worker since the given time.
        self.unassigned: dict[RoutedSequence, float] = {}
        self._suspended: dict[RoutedSequence, None] = {}  # off the workers, until they are resumed
        # These are placed at the end of the present call, so that a prompt's choices travel
        # together.
        self._to_place: list[RoutedSequence] = []
        self._placed_suspects: set[RoutedSequence] = set()  # some may have been cleared since
        self._num_attempts = 0
        self._answers = AnswerLog()

    @property
    def sequences(self) -> list[RoutedSequence]:
        return [*self.assigned.values(), *self.unassigned, *self._suspended]

    @property
    def is_paused(self) -> bool:
        return self.pause.is_paused

    def ready_workers(self, role: messages.Role | None = None) -> list[RemoteWorker]:
        """Returns the workers that take new requests, or will once they have loaded weights."""
        ledger = self.ledger
        if ledger is None:
            return []
        return [
            worker
            for worker in self.workers.values()
            if worker.state == "ready" and role in (None, worker.info.role) and _has_or_can_load(worker, ledger)
        ]

    def submit(self, *sequences: RoutedSequence) -> None:
        self._place_later(*sequences)
        self._place_all()

    def abort(self, *sequences: RoutedSequence) -> None:
        ids: defaultdict[Peer, list[str]] = defaultdict(list)
        for seq in sequences:
            if seq.worker:
                ids[seq.worker.info.peer].append(seq.id)
                seq.worker.stale_since = self._clock()
            self._detach(seq)
        for peer, own_ids in ids.items():
            self._send(peer, messages.Abort(own_ids))

    def suspend(self, *sequences: RoutedSequence) -> None:
        """Takes sequences off the workers until `resume`, as when their reader is slow."""
        self.abort(*sequences)
        self._suspended |= dict.fromkeys(sequences)

    def resume(self, *sequences: RoutedSequence) -> None:
        """Submits the sequences that are still suspended, which is a migration like any other."""
        self.submit(*[seq for seq in sequences if seq in self._suspended])

    def end_as_aborted(self, sequences: list[RoutedSequence], reason: str) -> None:
        """Ends the sequences. Their clients keep the tokens that they have so far."""
        self.abort(*sequences)
        for seq in sequences:
            seq.abort_reason = reason
            if self.ledger:  # the sequence may never have been placed
                seq.pin.follow(self.ledger.current)
            seq.pin.is_fixed = True
            self.counters["num_aborted_total"] += 1
            seq.deliver(Output(seq.id, serial=0, finish_reason="abort"))

    def take_pause(self, pause: Pause) -> None:
        """Obeys a pause or a resumption, if it is news.

        A pause takes every sequence back from its worker, and makes new ones wait.
        """
        if pause > self.pause:
            self.pause = pause
            taken_back = list(self.assigned.values()) if pause.is_paused else []
            self.abort(*taken_back)
            self.submit(*taken_back, *self.unassigned)

    def receive(self, sender: str, message: Message) -> None:
        if isinstance(message, messages.Members):
            self._on_members(message)
        elif sender in self.workers:
            self._on_worker_message(self.workers[sender], message)
        self._place_all()

    def poll(self) -> None:
        self._poll(list(self.workers.values()))

    def tick(self) -> None:
        now = self._clock()
        for worker in self._fleet.take_silent():
            self._lose(worker, "silent", crashed=False)
        self._place_all()
        reports = (worker.report for worker in self.ready_workers("decode"))
        # A load that has failed does not count, because its retries never end.
        is_loading = any(report.is_loading and not report.load_failure for report in reports)
        for seq, since in list(self.unassigned.items()):
            if self.is_paused or is_loading:  # either may take longer than any restart
                self.unassigned[seq] = now
            elif now - since > NO_WORKER_TIMEOUT_S:
                self._fail(seq, _NO_WORKER_ERROR)
        self.poll()

    def _poll(self, workers: list[RemoteWorker]) -> None:
        weights_ids = sorted(self._needed_weights_ids())
        to_update = self.ready_workers() if self.update else []
        for worker in workers:
            poll = messages.Poll(
                wanted=[id for id in worker.loads if self.assigned[id].worker is worker],
                weights_ids=weights_ids,
                update=self.update if worker in to_update else None,
                flush_id=self.flush_id,
                pause=self.pause,
                refused_update_id=self.refused_update_id,
                wants_snapshot=worker.cache.wants_snapshot,
            )
            self._send(worker.info.peer, poll)

    def _needed_weights_ids(self) -> set[bytes]:
        needed = {seq.weights_id for seq in self.assigned.values()}
        for seq in (*self.unassigned, *self._suspended):
            if seq.pin.is_fixed and seq.pin.generation:
                needed.add(seq.pin.generation.weights_id)
        if self.ledger:
            needed.add(self.ledger.current.weights_id)
        return needed

    def _place_later(self, *sequences: RoutedSequence) -> None:
        for seq in sequences:
            self._suspended.pop(seq, None)
            self.unassigned.setdefault(seq, self._clock())
        self._to_place += sequences

    def _place_all(self) -> None:
        if not self._to_place:
            return
        # A worker admits after each `Submit`, so the most urgent must arrive first.
        sequences = sorted(dict.fromkeys(self._to_place), key=lambda seq: seq.params.priority)
        self._to_place = []
        submissions = Submissions()
        for seq in sequences:
            if seq in self.unassigned:
                self._place(seq, submissions)
        for peer, submit in submissions.messages():
            self._send(peer, submit)

    def _place(self, seq: RoutedSequence, submissions: Submissions) -> None:
        """Gives an unassigned sequence to a worker, unless it has to wait."""
        if self.ledger:
            seq.pin.follow(self.ledger.current)
        if self.is_paused:
            return
        generation = seq.pin.generation or WeightGeneration()
        decodes = _preferred(seq, self._fleet.fitting("decode", generation, seq.room_needed))
        prefills = _preferred(seq, self._fleet.fitting("prefill", generation, seq.length - 1))
        if not decodes:
            if self.ledger and generation.weights_id != self.ledger.current.weights_id:
                self.end_as_aborted([seq], _OUTLIVED_WEIGHTS)
            return
        if seq.is_suspect:
            # A worker tries one suspect at a time, so a second would only take its streams' pages.
            busy = {other.worker for other in self._placed_suspects if other.is_suspect}
            decodes = [worker for worker in decodes if worker not in busy]
        awaits_scores = seq.needs_prompt_logprobs and any(other.worker for other in seq.siblings)
        if not decodes or awaits_scores:
            self.unassigned[seq] = self._clock()  # neither wait has a time limit
            return
        if self._fleet.has_had_prefill and not prefills:
            self.counters["prefill_unavailable_total"] += 1
        candidates = decodes
        scorers = [worker for worker in prefills if worker.capacity >= seq.length]
        if seq.needs_prompt_logprobs and scorers and not seq.is_suspect:
            # Scoring a prompt on a decode worker would delay that worker's streams.
            candidates = scorers
            prefills = []
        keys = seq.prefix_keys(generation.weights_id, candidates[0].info.page_size, self._answers)
        placer = Placer(self.workers.values(), keys, seq.params.priority)
        placement = placer.choose(candidates, prefills)
        self._num_attempts += 1
        seq.begin_attempt(f"{self._router_id}/{self._num_attempts}", generation.weights_id, placement)
        self._attach(seq, placer)
        submissions.add(seq, placement)

    def _attach(self, seq: RoutedSequence, placer: Placer) -> None:
        for worker in seq.workers:
            placer.add_load(worker, seq.id)
            worker.last_chosen = self._num_attempts
        del self.unassigned[seq]
        self.assigned[seq.id] = seq
        if seq.is_suspect:
            self._placed_suspects.add(seq)

    def _detach(self, seq: RoutedSequence) -> None:
        for worker in seq.workers:
            worker.loads.discard(seq.id)
        seq.worker = None
        seq.prefill = None
        self._placed_suspects.discard(seq)
        self._suspended.pop(seq, None)
        self.assigned.pop(seq.id, None)
        self.unassigned.pop(seq, None)

    def _fail(self, seq: RoutedSequence, error: SequenceError) -> None:
        self.abort(seq)
        seq.deliver(Output(seq.id, serial=0, finish_reason="error", error=error))

    def _place_again(self, seq: RoutedSequence) -> None:
        self._detach(seq)
        self._place_later(seq)

    def _migrate(self, seq: RoutedSequence) -> None:
        seq.num_migrations += 1
        self.counters["num_migrations_total"] += 1
        self._place_again(seq)

    def _on_members(self, message: messages.Members) -> None:
        self.take_pause(message.pause)
        if new_workers := self._fleet.update_members(message.members):
            self._poll(new_workers)
        if message.ledger and message.ledger.is_news_to(self.ledger):
            self.ledger = message.ledger
            self._place_later(*self.unassigned)

    def _on_worker_message(self, worker: RemoteWorker, message: Message) -> None:
        # A worker whose ranks have stalled may still send these two, so they are no sign of life.
        if isinstance(message, messages.CacheReport):
            return self._on_cache_report(worker, message)
        if isinstance(message, messages.MetricsReport):
            return worker.take_metrics(message)
        worker.last_heard = self._clock()
        match message:
            case messages.Outputs(outputs):
                for output in outputs:
                    if seq := self.assigned.get(output.id):
                        self._on_output(seq, output)
            case messages.Report():
                self._on_report(worker, message)
            case messages.Trial(serial) if serial >= worker.trial.serial:
                worker.trial = message
                self._send(worker.info.peer, messages.TrialSeen(serial))
            case messages.Gone():
                self._on_gone(worker)

    def _on_cache_report(self, worker: RemoteWorker, report: messages.CacheReport) -> None:
        worker.cache.take(report)
        for answer in report.answers:
            self._answers.add(answer)

    def _on_output(self, seq: RoutedSequence, output: Output) -> None:
        if output.serial != seq.next_serial:  # an output was lost
            return self._migrate(seq)
        pinned = seq.pin.generation
        if pinned and seq.weights_id != pinned.weights_id:  # another choice has moved the pin on
            self.abort(seq)
            return self._place_later(seq)
        was_suspect = seq.is_suspect
        seq.record(output)
        if seq.only_scores and output.finish_reason == "length" and seq.params.max_tokens:
            output.finish_reason = None  # only the scoring is over
            self._place_again(seq)
        if output.prompt_logprobs:
            self._share_scores(seq, output)
        if seq.prefill and (output.tokens or output.prompt_logprobs):
            seq.prefill.loads.discard(seq.id)
            seq.prefill = None
        if output.finish_reason and seq.worker:
            self._detach(seq)
        seq.deliver(output)
        if output.returned and seq.worker:
            self._on_returned(seq, seq.worker, output.returned)
        if was_suspect and (output.finish_reason or not seq.is_suspect):
            self._place_later(*self.unassigned)  # the next suspect's turn

    def _share_scores(self, seq: RoutedSequence, scores: Output) -> None:
        """One choice scores the prompt for all. The others wait, and then find its pages."""
        waiting = [other for other in seq.siblings if other in self.unassigned]
        for other in seq.siblings:
            other.deliver(Output(other.id, serial=0, prompt_logprobs=scores.prompt_logprobs))
        if not seq.needs_prompt_logprobs:
            self._place_later(*waiting)

    def _on_returned(
        self,
        seq: RoutedSequence,
        worker: RemoteWorker,
        returned: messages.Returned,
    ) -> None:
        if returned.lacks_weights:
            report = worker.report
            report.weights_ids = [each for each in report.weights_ids if each != seq.weights_id]
            return self._migrate(seq)
        if returned.dead_prefill_id is None:
            # The worker's next report will say how much room it has.
            worker.capacity = min(worker.capacity, seq.room_needed - 1)
            return self._migrate(seq)
        if prefill := self.workers.get(returned.dead_prefill_id):
            self._on_gone(prefill)
        if seq.worker is None:  # the prefill worker died during this sequence's trial
            return
        seq.recompute_below = seq.length - 1
        if seq.survives_death(worker_had_it=True):
            self._place_again(seq)
        else:
            self._fail(seq, WORKER_DEATHS_ERROR)

    def _on_report(self, worker: RemoteWorker, report: messages.Report) -> None:
        self.take_pause(report.pause)
        state_before = worker.state
        role_before = worker.info.role
        worker.take_report(report)
        if worker.state != state_before:
            log.info("%s is %s", worker.info.id, worker.state)
        for id in report.missing:
            if id in self.assigned:
                self._migrate(self.assigned[id])
        if worker.info.role == "decode":
            self._place_later(*self.unassigned)
        elif role_before == "decode":
            self._move_streams_off(worker)

    def _move_streams_off(self, worker: RemoteWorker) -> None:
        """Moves the sequences off a decode worker that has become a prefill worker.

        That worker has their pages, so it is the first choice for their hand-off, and little is
        computed again.

        A sequence finishes where it is if no other worker could take it, and so does a suspect.
        """
        self._fleet.has_had_prefill = True
        for seq in self._sequences_on(worker):
            if seq.only_scores or seq.is_suspect:
                continue
            generation = seq.pin.generation or WeightGeneration()
            if self._fleet.fitting("decode", generation, seq.room_needed):
                self.abort(seq)
                self._migrate(seq)

    def _sequences_on(self, worker: RemoteWorker) -> list[RoutedSequence]:
        return [seq for seq in self.assigned.values() if seq.worker is worker]

    def _on_gone(self, worker: RemoteWorker) -> None:
        for group in self._fleet.remove_dead(worker):
            self._lose(group, "gone", crashed=group.state != "draining")

    def _lose(self, worker: RemoteWorker, why: str, crashed: bool) -> None:
        on_trial = self.assigned.get(worker.trial.id or "")
        if crashed and on_trial and on_trial.is_suspect:
            self._fail(on_trial, WORKER_DEATHS_ERROR)
        sequences = self._sequences_on(worker)
        log.warning("%s is %s, with %d requests", worker.info.id, why, len(sequences))
        worker.state = "lost"
        # The notice of the trial's end may have been lost.
        worker.trial = messages.Trial(worker.trial.serial)
        for seq in sequences:
            if not crashed or seq.survives_death(worker_had_it=seq.next_serial > 0):
                self._migrate(seq)
            else:
                self._fail(seq, WORKER_DEATHS_ERROR)


def _has_or_can_load(worker: RemoteWorker, ledger: Ledger) -> bool:
    """Says whether the worker has the current weights, or can load them from an update's files."""
    if worker.runs(ledger.current):
        return True
    return ledger.current.source is not None and ledger.has_use_for(worker.info.started_with)


def _preferred(seq: RoutedSequence, workers: list[RemoteWorker]) -> list[RemoteWorker]:
    """Returns the workers that the client asked for. If none is left, any worker will do."""
    return [worker for worker in workers if worker.info.id in seq.pair] or workers
