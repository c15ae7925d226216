"""Makes all of a worker's decisions, in either role. It turns events into commands, without I/O."""

import itertools
from collections import Counter, deque
from functools import partial
from typing import NamedTuple

from kvbaton.engine.scheduler.scheduler import NextStep
from kvbaton.engine.scheduler.sequence import Sequence, SequenceStatus
from kvbaton.engine.scheduler.step import StepPlan
from kvbaton.server.protocol import messages, step_times
from kvbaton.server.protocol.messages import Peer
from kvbaton.server.protocol.timeouts import LASTING_QUARANTINE_S, QUARANTINE_RESTART_S
from kvbaton.server.worker import events
from kvbaton.server.worker.cache_contents import CacheContents
from kvbaton.server.worker.cache_reports import CacheReporter
from kvbaton.server.worker.commands import Command, RunStep, Send, TrimPage
from kvbaton.server.worker.groups import OtherGroups
from kvbaton.server.worker.handoff.receiver import PageReceiver
from kvbaton.server.worker.handoff.sender import PageSender
from kvbaton.server.worker.handoff.sources import PageSources
from kvbaton.server.worker.state import MAX_QUARANTINED_SHARE, WorkerState
from kvbaton.server.worker.streams import StreamManager
from kvbaton.server.worker.tier_loader import TierLoader
from kvbaton.server.worker.tier_saver import TierSaver
from kvbaton.server.worker.trials import Trials
from kvbaton.server.worker.weights.manager import WeightManager
from kvbaton.server.worker.weights.proxy import WeightManagerProxy

_MAX_FLUSHES_AT_ONCE = 64  # one for each router
_REPORTS = (messages.Report, messages.CacheReport, messages.MetricsReport)


class _Load(NamedTuple):
    num_running: int
    num_waiting: int


class WorkerCore:
    """Serves both roles, which differ only in the messages that arrive. Sequences take one path:

        decode:   Submit --+                                                                +--> Output
                           +--> admit --> TierLoader --> PageReceiver ----> steps ----------+
        prefill:  Grant ---+    (pool)    (host, store)  (other workers)    (what is left)  +--> PageSender

    After every event the core admits what fits, and starts a step if none is running. Time comes in
    with the events, so the simulator can run a whole cluster of cores.
    """

    def __init__(self, state: WorkerState) -> None:
        self.state = state
        self.scheduler = state.scheduler
        self.cache_reporter = CacheReporter(state)
        shares_pages = self.scheduler.config.prefix_caching
        contents = CacheContents(self.scheduler.allocator, self.cache_reporter if shares_pages else None)
        self._contents = contents
        self.receiver = PageReceiver(state, contents, on_done=self._start, on_prefill_death=self._on_prefill_death)
        self.tier_saver = TierSaver(state, contents)
        self.tier_loader = TierLoader(state, self.tier_saver, on_done=self.receiver.begin)
        self.sender = PageSender(state, contents, self.tier_loader, remove_sequence=self._remove)
        self.groups = OtherGroups(state, self._weights_ids_in_use)
        self.trials = Trials(state, self.groups)
        self._weight_manager = WeightManager(state, self.groups) if state.group == 0 else None
        self.weights = self._weight_manager or WeightManagerProxy(self.groups)
        self.stream_manager = StreamManager(state, self.receiver, self.trials, self._remove)
        self.streams = self.stream_manager.streams
        self.is_stepping = False
        self._has_news = False  # in this event, a sequence has had its first token or has ended
        self._reported_load = self._load()
        self._reported_metrics = self.metrics()
        self._flush_ids: deque[str] = deque(maxlen=_MAX_FLUSHES_AT_ONCE)  # the latest that were done

    @property
    def idle(self) -> bool:
        has_copies = self.sender.transfers or self.tier_loader.loads or self.tier_saver.is_busy
        return not (self.streams or self.scheduler.in_flight or self.scheduler.ends.untrimmed or has_copies)

    @property
    def needs_restart(self) -> bool:
        """Says whether too many pages wait on a silent peer. Only a new process gets those back."""
        num_lost = self._num_quarantined(for_at_least_s=QUARANTINE_RESTART_S)
        return num_lost > MAX_QUARANTINED_SHARE * self.scheduler.allocator.num_pages

    @property
    def expects_writes(self) -> bool:
        """Says whether a peer, or another rank that has loaded a page, may write here."""
        return bool(self.receiver.transfers or self.tier_loader.loads)

    def handle(self, event: events.Event, now: float) -> list[Command]:
        self.state.now = now
        match event:
            case events.MessageReceived(sender, message):
                self._on_message(sender, message)
            case events.Tick():
                self._tick()
            case events.StepDone():
                self._on_step_done(event)
            case events.PageTrimmed(page):
                self.scheduler.ends.on_trimmed(page)
            case events.WriteDone():
                self.sender.on_write_done(event)
            case events.ChecksumsDone():
                self.receiver.on_checksums(event)
            case events.PageLoaded():
                self.tier_loader.on_page_loaded(event)
            case events.LoadEnded(load_id):
                self.tier_loader.on_load_ended(load_id)
            case events.PagesSaved():
                self.tier_saver.on_pages_saved(event)
            case events.GrammarCompiled():
                self.stream_manager.on_grammar_compiled(event)
            case events.WeightsChecked() | events.WeightsLoaded() | events.WeightsFailed():
                if self._weight_manager:
                    self._weight_manager.on_event(event)
        self.scheduler.capacity = self._capacity(self._num_quarantined())
        self._admit()
        self.trials.advance()
        self._start_step()
        for seq in self.scheduler.take_interrupted():
            self.tier_loader.interrupt(seq)
            self.receiver.interrupt(seq)
        self.sender.write_ready_pages()
        return self._take_commands()

    def heartbeat(self, info: messages.WorkerInfo) -> messages.Heartbeat:
        """Returns what the worker has to tell the bootstrap service now."""
        return messages.Heartbeat(
            self.state.with_role(info),
            ledger=self.weights.ledger,
            pause=self.state.pause,
            doubted_ids=self.receiver.doubted_ids,
        )

    def metrics(self) -> dict[str, float]:
        scheduler = self.scheduler
        allocator = scheduler.allocator
        load = self._load()
        return {
            **self.state.counters,
            **self._scheduler_counters(),
            "num_requests_running": load.num_running,
            "num_requests_waiting": load.num_waiting,
            "kv_cache_usage_perc": allocator.num_held / allocator.num_pages,
            "kv_pages": allocator.num_pages,
            "kv_pages_held": allocator.num_held,
            "kv_pages_quarantined": self._num_quarantined(),
            "num_weight_sets": len(self.state.weights_ids),
        }

    def _scheduler_counters(self) -> Counter[str]:
        scheduler = self.scheduler
        return Counter(
            num_retractions_total=scheduler.num_retractions,
            kv_ends_kept_total=scheduler.ends.num_kept,
            kv_ends_skipped_total=scheduler.ends.num_skipped,
        )

    def _on_message(self, sender: str, message: messages.Message) -> None:
        match message:
            case messages.Members():
                self.weights.on_ledger(message.ledger)
                self.state.pause = max(self.state.pause, message.pause)
                self.receiver.on_peers_lost(message.lost_ids)
                for info in message.members:
                    self._take_role(info)
            # From a router.
            case messages.Submit():
                self.stream_manager.on_submit(sender, message)
            case messages.Abort(ids):
                self.stream_manager.on_abort(ids)
            case messages.TrialSeen():
                self.trials.on_seen(message)
            case messages.Poll():
                self._on_poll(sender, message)
            # From a worker that wants pages.
            case messages.Grant():
                seq = self.sender.on_grant(sender, message, self.receiver.awaits_hand_off)
                if seq:
                    self.receiver.sources[seq] = PageSources(message.holders, message.trace_context)
                    self.trials.add(seq, message.suspect)
            case messages.GrantPoll():
                self.sender.on_poll(sender, message)
            # From a worker that sends pages.
            case messages.GrantsInProgress():
                self.receiver.on_progress(sender, message)
            case messages.PagesWritten() | messages.GrantClosed():
                self.receiver.on_grant_message(sender, message)
            case messages.Gone():
                self.receiver.on_peer_gone(sender)
            # From another data-parallel group of this worker.
            case messages.GroupStatus():
                self.groups.on_status(sender, message)

    def _take_role(self, info: messages.WorkerInfo) -> None:
        state = self.state
        if info.num_switches <= state.num_switches:
            return
        state.counters["role_switches_total"] += 1
        if info.role != state.role:
            totals = state.counters + self._scheduler_counters()
            state.other_role_counters = totals - state.other_role_counters
        state.role = info.role
        state.num_switches = info.num_switches
        if info.role == "prefill":
            self.receiver.abandon_hand_offs()

    def _load(self) -> _Load:
        scheduler = self.scheduler
        return _Load(len(scheduler.running), len(scheduler.waiting) + len(scheduler.filling))

    def _occupancy(self) -> float:
        """Returns the running sequences' share of the slots or of the pool, if that is more."""
        running = self.scheduler.running
        config = self.scheduler.config
        num_pages = len(set[int]().union(*(seq.pages for seq in running)))
        return max(len(running) / config.max_running, num_pages / config.num_pages)

    def _weights_ids_in_use(self) -> set[bytes]:
        sent = (transfer.seq for transfer in self.sender.transfers.values() if transfer.seq)
        streamed = (stream.seq for stream in self.streams.values())
        return {seq.weights_id for seq in itertools.chain(sent, streamed, self.scheduler.in_flight)}

    def _num_quarantined(self, for_at_least_s: float = 0.0) -> int:
        if not (self.receiver.transfers or self.sender.transfers):
            return 0  # which is the usual case, and is asked after every event
        num_being_received = self.receiver.num_quarantined(for_at_least_s)
        return num_being_received + self.sender.num_quarantined(for_at_least_s)

    def _capacity(self, num_quarantined: int) -> int:
        """Returns the most tokens that one sequence can have here."""
        config = self.scheduler.config
        num_usable_pages = config.num_pages - num_quarantined
        return min(self.state.context_length, num_usable_pages * config.page_size)

    def _lasting_capacity(self) -> int:
        return self._capacity(self._num_quarantined(for_at_least_s=LASTING_QUARANTINE_S))

    def _tick(self) -> None:
        if self._weight_manager:
            self._weight_manager.tick()
        self.groups.send_status()
        self.trials.tick()
        self.tier_loader.tick()
        self.receiver.tick()
        capacity = self._lasting_capacity()
        self.sender.tick(capacity)
        self.stream_manager.tick(capacity)

    def _on_poll(self, router_id: str, poll: messages.Poll) -> None:
        self.state.pause = max(self.state.pause, poll.pause)
        self.stream_manager.on_poll(router_id, poll)
        if poll.flush_id and poll.flush_id not in self._flush_ids:
            self._flush_ids.append(poll.flush_id)
            self.scheduler.allocator.flush()
            self.tier_saver.flush_host_tier()
            self.state.counters["cache_flushes_total"] += 1
        prepared = self.weights.on_poll(router_id, poll)
        cache_serial = self.cache_reporter.on_poll(router_id, poll)
        other_streams = [stream for stream in self.streams.values() if stream.router_id != router_id]
        report = messages.Report(
            draining=self.state.draining,
            missing=[id for id in poll.wanted if id not in self.streams],
            metrics=self.metrics(),
            capacity=self._lasting_capacity(),
            num_other_sequences=len(other_streams),
            num_prefill_tokens=self.sender.num_tokens_to_compute,
            weights_ids=list(self.state.weights_ids),
            is_loading=self.weights.is_loading,
            load_failure=self.weights.failure,
            prepared=prepared,
            flush_id=poll.flush_id,
            role=self.state.role,
            num_switches=self.state.num_switches,
            num_grants=self.sender.num_hand_offs,
            occupancy=self._occupancy(),
            dead_links=sorted(self.receiver.dead_links),
            other_role_counters=dict(self.state.other_role_counters),
            pause=self.state.pause,
            cache_serial=cache_serial,
        )
        self.state.send(Peer(router_id), report)

    def _on_prefill_death(self, seq: Sequence, prefill_id: str) -> None:
        """Gives the sequence back. It may have killed that worker, so the router puts it on trial."""
        self.stream_manager.give_back(seq, messages.Returned(dead_prefill_id=prefill_id))

    def _on_step_done(self, event: events.StepDone) -> None:
        state = self.state
        self.is_stepping = False
        self.groups.on_step_done(event.groups_are_busy)
        outcome = self.scheduler.update(event.results, event.seconds)
        state.counters["prefill_tokens_total"] += outcome.num_prefill_tokens
        if outcome.num_prefill_tokens:
            self.receiver.rates.on_computed(outcome.num_prefill_tokens, event.seconds)
        if event.results:
            step_times.observe(state.counters, event.seconds)
        if outcome.published and "store" in state.tiers and self.scheduler.config.prefix_caching:
            self.tier_saver.save("store", outcome.published)
        state.commands += itertools.starmap(TrimPage, outcome.untrimmed)
        for seq, result in outcome.advanced:
            if result.tokens:
                self.trials.on_sampled(seq)
                is_first_token = len(seq.tokens) - len(result.tokens) == seq.prompt_length
                self._has_news |= is_first_token
            if seq.params and (result.tokens or result.prompt_logprobs or result.error):
                self.stream_manager.output(seq, result)

    def _remove(self, seq: Sequence) -> None:
        self.cache_reporter.on_answer_ended(seq)
        self._has_news = True
        self.stream_manager.drop(seq)
        self.state.queued_since.pop(seq, None)
        self.trials.drop(seq)
        self.tier_loader.drop(seq)
        self.receiver.drop(seq)
        self.scheduler.remove(seq)

    def _admit(self) -> None:
        if self.scheduler.waiting:
            for seq, evicted in self.scheduler.admit():
                self.tier_saver.before_filling(seq, evicted, partial(self._fill, seq))

    def _fill(self, seq: Sequence) -> None:
        if seq.status is SequenceStatus.FILLING:  # it may have been removed during the offload
            self.tier_loader.begin(seq)

    def _start(self, seq: Sequence) -> None:
        """Ends the filling of a sequence, with a load of its end if the host tier has the longest."""
        end = None if seq.must_yield or seq.ends_in_partial_page else seq.next_end(self._contents.ends)
        if end and end not in self.scheduler.allocator:
            self.tier_loader.load_end(seq, end, then=partial(self.scheduler.start, seq))
        else:
            self.scheduler.start(seq)

    def _start_step(self) -> None:
        if self.is_stepping:
            return
        step = self.scheduler.schedule(self.trials.barred()) if self.scheduler.running else None
        self.trials.on_step_planned()
        in_flight = self.scheduler.in_flight
        if not (in_flight or self.groups.need_a_step):
            return  # the plan is empty, so dropping it loses no change
        step = step or NextStep(StepPlan(), evicted=[])
        self.is_stepping = True
        self.groups.on_step_begun()
        for seq in in_flight:
            self.state.end_queue_time(seq)
        self.tier_saver.after_offloading(step.evicted, partial(self._run_step, step.plan))
        self.tier_saver.offload_ahead()

    def _run_step(self, plan: StepPlan) -> None:
        self.state.commands.append(RunStep(plan))

    def _metrics_are_due(self) -> bool:
        """Routers always know the load, and all of an idle worker's figures. The rest awaits a poll."""
        if self._load() != self._reported_load:
            return True
        return self.idle and self.metrics() != self._reported_metrics

    def _take_commands(self) -> list[Command]:
        """Puts any news for the routers ahead of the event's other commands.

        A request's last output lets its client send the next turn, or read the metrics, at any router.
        """
        state = self.state
        if not (self._has_news or self._metrics_are_due()):
            return state.take_commands()
        if self._has_news:
            self.cache_reporter.flush()
        self._has_news = False
        self._reported_load = self._load()
        self._reported_metrics = self.metrics()
        report = messages.MetricsReport(self._reported_metrics, state.num_switches)
        for router_id in self.cache_reporter.router_ids:
            state.send(Peer(router_id), report)
        # The sort is stable, so no report overtakes an earlier one.
        return sorted(state.take_commands(), key=_is_report, reverse=True)


def _is_report(command: Command) -> bool:
    return isinstance(command, Send) and isinstance(command.message, _REPORTS)
