"""The router's decisions: which workers are alive, where each sequence runs, and where it goes when one is lost."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from kvbaton.server.protocol import messages
from kvbaton.server.protocol.generations import Ledger, WeightGeneration
from kvbaton.server.protocol.messages import Message, Output, Peer, WorkerInfo
from kvbaton.server.protocol.timeouts import NO_WORKER_TIMEOUT_S, PEER_TIMEOUT_S
from kvbaton.server.router.placement import RemoteWorker, best_first, prefix_keys
from kvbaton.server.router.sequence import RoutedSequence

log = logging.getLogger(__name__)

_MAX_PREFILL_CHOICES = 2  # each may cost a peer timeout before decode computes the prompt itself
_TRIAL_STEPS = 3  # that clear a suspect. More than one, because a worker's last outputs may die with it
_MAX_WORKER_DEATHS = 5  # under one sequence, even if it has been cleared of each
_SHOWN_AS_LOST_S = 4.0  # at least, so that whoever watches `/workers` can tell silence from death
WORKER_DEATHS_ERROR = "workers keep dying while they have this request, so it is not given to another"
_OUTLIVED_WEIGHTS = "no worker with room for this request has its weights any more"


class Dispatcher:
    """It has no socket or clock of its own, only the two functions that it is given, so the simulator can run it.

    It polls every worker. A worker that is proved dead, or has been silent too long, is lost: its sequences are
    submitted to another with the tokens that they have so far, and their clients see only a pause.

    Any sequence on a worker that crashed may be the cause, so each becomes a *suspect*. Suspects go on trial one at
    a time on each worker. A few steps clear one, which takes it past the step that was fatal. If its worker dies
    first, it is the culprit, and fails.

    A request runs on one generation of weights. It waits for a worker with the current one, but an older one will not
    come back, so a request that has lost its last such worker is aborted.
    """

    def __init__(
        self,
        router_id: str,
        send: Callable[[Peer, Message], None],
        clock: Callable[[], float],
        peer_timeout_s: float = PEER_TIMEOUT_S,
    ) -> None:
        self._peer_timeout_s = peer_timeout_s
        self._router_id = router_id
        self._send = send
        self._clock = clock
        self.workers: dict[str, RemoteWorker] = {}
        self.ledger: Ledger | None = None
        self.is_paused = False
        # What every poll asks of the workers, while an administrator waits for it.
        self.update: messages.Update | None = None
        self.flush_id = ""
        self.counters: Counter[str] = Counter()
        self.assigned: dict[str, RoutedSequence] = {}
        self.unassigned: dict[RoutedSequence, float] = {}  # since when each has waited for a decode worker
        self._held: set[RoutedSequence] = set()  # off the workers, until their clients have read what they have
        self._on_trial: set[RoutedSequence] = set()  # those that were assigned as suspects
        self._died_at: dict[str, float] = {}  # of the workers that the bootstrap service may list for a while yet
        self._num_attempts = 0
        self._has_seen_prefill = False

    @property
    def sequences(self) -> list[RoutedSequence]:
        return [*self.assigned.values(), *self.unassigned, *self._held]

    def ready_workers(self, role: messages.Role | None = None) -> list[RemoteWorker]:
        """Those that take new requests, or will once they have loaded the current weights."""
        if (ledger := self.ledger) is None:
            return []
        return [
            worker
            for worker in self.workers.values()
            if worker.state == "ready"
            and role in (None, worker.info.role)
            and (
                worker.runs(ledger.current) or (ledger.current.source and ledger.has_use_for(worker.info.started_with))
            )
        ]

    def submit(self, seq: RoutedSequence) -> None:
        if self.ledger:
            seq.pin.follow(self.ledger.current)
        if self.is_paused:
            self.unassigned[seq] = self._clock()
            return
        generation = seq.pin.generation or WeightGeneration()
        decodes = self._fitting("decode", generation, seq.room_needed)
        prefills = self._fitting("prefill", generation, len(seq.tokens) - 1)
        decodes = [worker for worker in decodes if worker.info.id in seq.pair] or decodes
        prefills = [worker for worker in prefills if worker.info.id in seq.pair] or prefills
        if not decodes:
            return self._wait_for_worker(seq, generation)
        seq.root_key = generation.root_key
        if seq.is_suspect:
            on_trial = self._workers_with_trials()
            if on_trial.issuperset(decodes) or (prefills and on_trial.issuperset(prefills)):
                self.unassigned[seq] = self._clock()  # waiting for a turn is not waiting for a worker
                return
            decodes = [worker for worker in decodes if worker not in on_trial]
            prefills = [worker for worker in prefills if worker not in on_trial]
            self._on_trial.add(seq)
        self.unassigned.pop(seq, None)
        if self._has_seen_prefill and not prefills:
            self.counters["prefill_unavailable_total"] += 1
        keys = prefix_keys(seq.tokens, seq.salt)
        scorers = [worker for worker in prefills if worker.capacity >= len(seq.tokens)]
        if seq.needs_prompt_logprobs and scorers and not seq.is_suspect:  # on decode it would hold up the streams
            return self._assign(seq, best_first(scorers, keys)[0], [], keys)
        num_choices = 1 if seq.is_suspect else _MAX_PREFILL_CHOICES
        self._assign(seq, best_first(decodes, keys)[0], best_first(prefills, keys)[:num_choices], keys)

    def abort(self, seq: RoutedSequence) -> None:
        if seq.decode:
            self._send(seq.decode.info.peer, messages.Abort(seq.id))
        self._detach(seq)

    def hold(self, seq: RoutedSequence) -> None:
        """Takes it back from its worker until `release`, which is a move like any other."""
        self.abort(seq)
        self._held.add(seq)
        self.counters["num_held_for_reader_total"] += 1

    def release(self, seq: RoutedSequence) -> None:
        if seq in self._held:
            self._held.remove(seq)
            self.submit(seq)

    def end_as_aborted(self, seq: RoutedSequence, reason: str) -> None:
        """Its client gets the tokens that it has so far."""
        self.abort(seq)
        seq.abort_reason = reason
        seq.pin.is_fixed = True
        self.counters["num_aborted_total"] += 1
        seq.deliver(Output(seq.id, serial=0, finish_reason="abort"))

    def pause(self) -> None:
        """Takes every sequence back from its worker, and holds new ones."""
        self.is_paused = True
        for seq in list(self.assigned.values()):
            self.abort(seq)
            self.submit(seq)

    def resume(self) -> None:
        self.is_paused = False
        self._submit_unassigned()

    def receive(self, sender: str, message: Message) -> None:
        if isinstance(message, messages.Members):
            return self._on_members(message)
        if (worker := self.workers.get(sender)) is None:
            return
        worker.last_heard = self._clock()
        match message:
            case messages.Outputs(outputs):
                for output in outputs:
                    if seq := self.assigned.get(output.id):
                        self._on_output(seq, output)
            case messages.Report():
                self._on_report(worker, message)
            case messages.Gone():
                self._on_gone(worker)

    def poll(self) -> None:
        self._poll(list(self.workers.values()))

    def tick(self) -> None:
        now = self._clock()
        for id, worker in list(self.workers.items()):
            if now - worker.last_heard > self._peer_timeout_s:
                if worker.state != "lost":
                    self._lose(worker, "silent", crashed=False)
                if not worker.listed and now - worker.last_heard > _SHOWN_AS_LOST_S + self._peer_timeout_s:
                    del self.workers[id]
        reports = (worker.report for worker in self.ready_workers("decode"))
        is_loading = any(report.is_loading and not report.load_failure for report in reports)  # retries never end
        for seq, since in list(self.unassigned.items()):
            if self.is_paused or is_loading:  # which may take longer than any restart
                self.unassigned[seq] = now
            elif now - since > NO_WORKER_TIMEOUT_S:
                self._fail(seq, "no decode worker with room for this request is available")
        self.poll()

    def _poll(self, workers: list[RemoteWorker]) -> None:
        generations = [seq.pin.generation for seq in (*self.unassigned, *self._held) if seq.pin.is_fixed]
        generations.append(self.ledger.current if self.ledger else None)
        root_keys = {seq.root_key for seq in self.assigned.values()} | {each.root_key for each in generations if each}
        updated = self.ready_workers() if self.update else []
        for worker in workers:
            wanted = [id for id in worker.loads if self.assigned[id].decode is worker]
            update = self.update if worker in updated else None
            self._send(worker.info.peer, messages.Poll(wanted, sorted(root_keys), update, self.flush_id))

    def _fitting(self, role: messages.Role, generation: WeightGeneration, num_tokens: int) -> list[RemoteWorker]:
        ready = (worker for worker in self.workers.values() if worker.info.role == role and worker.state == "ready")
        return [worker for worker in ready if worker.capacity >= num_tokens and worker.runs(generation)]

    def _workers_with_trials(self) -> set[RemoteWorker]:
        busy = {worker for seq in self._on_trial if seq.is_suspect for worker in seq.workers}
        return {group for worker in busy for group in self._dying_with(worker)}

    def _dying_with(self, worker: RemoteWorker) -> list[RemoteWorker]:
        """Itself, and any other data-parallel groups of the same ranks."""
        return [each for each in self.workers.values() if each.info.whole_id == worker.info.whole_id]

    def _wait_for_worker(self, seq: RoutedSequence, generation: WeightGeneration) -> None:
        if self.ledger and generation.root_key != self.ledger.current.root_key:
            self.end_as_aborted(seq, _OUTLIVED_WEIGHTS)
        else:
            self.unassigned.setdefault(seq, self._clock())

    def _submit_unassigned(self) -> None:
        for seq in list(self.unassigned):
            self.submit(seq)

    def _assign(
        self, seq: RoutedSequence, decode: RemoteWorker, prefills: list[RemoteWorker], keys: list[bytes]
    ) -> None:
        self._num_attempts += 1
        seq.id = f"{self._router_id}/{self._num_attempts}"
        seq.next_serial = 0
        seq.decode = decode
        seq.prefill = prefills[0] if prefills else None
        seq.only_scores = decode.info.role == "prefill"
        if seq.only_scores:
            seq.last_prefill_id = decode.info.id
        else:
            seq.last_decode_id = decode.info.id
        for worker in seq.workers:
            worker.assign(seq.id, keys, turn=self._num_attempts)
        self.assigned[seq.id] = seq
        submit = messages.Submit(
            id=seq.id,
            tokens=list(seq.tokens),
            prompt_length=seq.prompt_length,
            params=replace(seq.params, max_tokens=0, grammar=None) if seq.only_scores else seq.params,
            salt=seq.salt,
            prefills=[worker.info.peer for worker in prefills],
            num_scored=seq.num_scored,
            group=seq.group,
            urgent=seq.is_suspect,  # other suspects are waiting for it
            recompute_below=seq.recompute_below,
            root_key=seq.root_key,
            trace_context=seq.trace_context,
            always_hand_off=bool(seq.pair),
        )
        self._send(decode.info.peer, submit)

    def _detach(self, seq: RoutedSequence) -> None:
        for worker in seq.workers:
            worker.loads.pop(seq.id, None)
        seq.decode = seq.prefill = None
        self._on_trial.discard(seq)
        self._held.discard(seq)
        self.assigned.pop(seq.id, None)
        self.unassigned.pop(seq, None)

    def _fail(self, seq: RoutedSequence, error: str) -> None:
        self.abort(seq)
        seq.deliver(Output(seq.id, serial=0, finish_reason="error", error=error))

    def _migrate(self, seq: RoutedSequence) -> None:
        self._detach(seq)
        seq.num_migrations += 1
        self.counters["num_migrations_total"] += 1
        self.submit(seq)

    def _on_members(self, message: messages.Members) -> None:
        """Being left off the list is not death: the bootstrap service may just have restarted."""
        members = message.members
        listed_ids = {info.id for info in members}
        # One that is still listed long after it refused a connection is alive behind a firewall, and is tried again.
        long_ago = self._clock() - 2 * self._peer_timeout_s
        self._died_at = {id: time for id, time in self._died_at.items() if time > long_ago}
        for id, worker in self.workers.items():
            worker.listed = id in listed_ids
        for info in members:
            if info.id not in self.workers and info.whole_id not in self._died_at:
                self._add_worker(info)
        if message.ledger and message.ledger.is_news_to(self.ledger):
            self.ledger = message.ledger
            self._submit_unassigned()

    def _add_worker(self, info: WorkerInfo) -> None:
        self.workers[info.id] = RemoteWorker(info, last_heard=self._clock(), capacity=info.context_length)
        self._has_seen_prefill |= info.role == "prefill"
        self._poll([self.workers[info.id]])

    def _on_output(self, seq: RoutedSequence, output: Output) -> None:
        if output.serial != seq.next_serial:  # one was lost
            return self._migrate(seq)
        if seq.pin.generation and seq.root_key != seq.pin.generation.root_key:  # another choice has moved the pin on
            self.abort(seq)
            return self.submit(seq)
        was_suspect = seq.is_suspect
        seq.take(output)
        if seq.only_scores and output.finish_reason == "length" and seq.params.max_tokens:
            return self._generate_after_scoring(seq, output)
        if seq.prefill and (output.tokens or output.logprobs):
            del seq.prefill.loads[seq.id]
            seq.prefill = None
        if output.finish_reason and seq.decode:
            seq.decode.remember(prefix_keys(seq.tokens, seq.salt))  # the next turn of a chat starts with all this
            self._detach(seq)
        seq.deliver(output)
        if output.returned and seq.decode:
            self._on_returned(seq, seq.decode, output.returned)
        if was_suspect and (output.finish_reason or not seq.is_suspect):
            self._submit_unassigned()  # the next suspect's turn

    def _generate_after_scoring(self, seq: RoutedSequence, last_scores: Output) -> None:
        last_scores.finish_reason = None
        seq.deliver(last_scores)
        seq.was_scored_on_prefill = True
        self._detach(seq)
        self.submit(seq)

    def _on_returned(self, seq: RoutedSequence, decode: RemoteWorker, returned: messages.Returned) -> None:
        if returned.lacks_weights:
            decode.report.root_keys = [key for key in decode.report.root_keys if key != seq.root_key]
            return self._migrate(seq)
        if returned.dead_prefill_id is None:
            decode.capacity = min(decode.capacity, seq.room_needed - 1)  # until its next report says how much
            return self._migrate(seq)
        if prefill := self.workers.get(returned.dead_prefill_id):
            self._on_gone(prefill)
        seq.recompute_below = len(seq.tokens) - 1
        self._detach(seq)
        if self._suspect(seq):
            self.submit(seq)

    def _on_report(self, worker: RemoteWorker, report: messages.Report) -> None:
        before, role_before = worker.state, worker.info.role
        worker.take_report(report)
        if worker.state != before:
            log.info("%s is %s", worker.info.id, worker.state)
        for id in report.missing:
            if id in self.assigned:
                self._migrate(self.assigned[id])
        if worker.info.role == "decode":
            self._submit_unassigned()
        elif role_before == "decode":
            self._move_streams_off(worker)

    def _move_streams_off(self, worker: RemoteWorker) -> None:
        """It has their pages, so it is the first choice of prefill worker, and little is computed again.

        A sequence finishes where it is if no other worker could take it, and so does a suspect on trial.
        """
        self._has_seen_prefill = True
        for seq in [seq for seq in self.assigned.values() if seq.decode is worker and not seq.only_scores]:
            if (
                self._fitting("decode", seq.pin.generation or WeightGeneration(), seq.room_needed)
                and not seq.is_suspect
            ):
                worker.remember(prefix_keys(seq.tokens, seq.salt))
                self.abort(seq)
                self._migrate(seq)

    def _on_gone(self, worker: RemoteWorker) -> None:
        """Its other groups may last a moment longer. A suspect that went to one would be blamed for its end."""
        if not worker.has_reported:  # it may be alive at a wrong address, which `/workers` should show
            worker.state = "lost"
            return
        groups = self._dying_with(worker)
        self._died_at[worker.info.whole_id] = self._clock()
        for group in groups:
            del self.workers[group.info.id]
        for group in groups:
            self._lose(group, "gone", crashed=group.state != "draining")

    def _lose(self, worker: RemoteWorker, why: str, crashed: bool) -> None:
        sequences = [seq for seq in self.assigned.values() if seq.decode is worker]
        log.warning("%s is %s, with %d requests", worker.info.id, why, len(sequences))
        worker.state = "lost"
        for seq in sequences:
            # A worker that never got the sequence did not die of it. But its acknowledgement may have died with it,
            # so a sequence is given the benefit of that doubt only a few times.
            may_be_the_cause = crashed and (seq.next_serial > 0 or seq.num_migrations >= _MAX_WORKER_DEATHS)
            if not may_be_the_cause or self._suspect(seq):
                self._migrate(seq)

    def _suspect(self, seq: RoutedSequence) -> bool:
        """A worker has died while it had this sequence. Returns whether the sequence may go on."""
        seq.num_worker_deaths += 1
        if seq.is_suspect or seq.num_worker_deaths >= _MAX_WORKER_DEATHS:
            self._fail(seq, WORKER_DEATHS_ERROR)
            return False
        seq.trial_steps_left = _TRIAL_STEPS
        return True
