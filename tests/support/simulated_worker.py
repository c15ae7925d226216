"""A simulated worker: the real core, and what stands in for its executor and its runner."""

import itertools
import math
from collections import deque
from functools import partial

from msgspec.structs import replace

from kvbaton.engine.cache.ends import is_end
from kvbaton.engine.runner.sequences import RunnerSequences
from kvbaton.engine.scheduler.scheduler import Scheduler, SchedulerConfig
from kvbaton.engine.scheduler.sequence import SequenceStatus, Standing
from kvbaton.rounding import cdiv
from kvbaton.server.protocol import messages
from kvbaton.server.protocol.timeouts import POLL_INTERVAL_S
from kvbaton.server.worker import commands, events
from kvbaton.server.worker.core import WorkerCore
from kvbaton.server.worker.state import WorkerState
from tests.support.simulated_copies import Copies
from tests.support.simulated_model import POISON, Pages
from tests.support.simulated_processes import BAD_WEIGHTS, DRAIN_TIMEOUT, FAULTS_END, NEVER, Process


def with_rows(parts):
    """Leaves out the sequences that ended in the step before, after this step was planned."""
    return [part for part in parts if part.start < part.stop]


def inputs_of(part):
    return part.seq.tokens, part.seq.pages, part.seq.params, part.start, part.stop, part.num_drafts


class Worker(Process):
    def __init__(self, world, role, num_stages, small, may_overlap=False):
        """Some sequences outgrow a small one."""
        super().__init__(world, role)
        rng, size = world.rng, world.page_size
        count = cdiv(world.longest, size) + rng.choice([0, 1, 4, 30])
        if small:
            count = cdiv(world.longest * 2 // 3, size)
        self.memory, self.writers = Pages(self, count), {}
        self.copies = copies = Copies(self)
        tiers = ("host",) * bool(copies.host_limit) + ("store",) * (world.store is not None)
        config = SchedulerConfig(
            num_pages=count,
            page_size=size,
            chunk_size=rng.choice([1, 3, 8, 64]),
            max_running=rng.choice([1, 3, 16]),
            fixed_draft_depth=world.depth,
            prefix_caching=rng.random() < 0.85,
            keeps_ends=world.keeps_ends,
            preemption_threshold=rng.choice([0, 0, 0, 2, math.inf]),
            num_stages=num_stages,
            overlaps_steps=num_stages == 1 and may_overlap and rng.random() < 0.5,
        )
        state = WorkerState(
            Scheduler(config),
            page_bytes=rng.choice(world.page_bytes),
            context_length=count * size,
            descriptor=self.id.encode(),
            started_with=world.started_with,
            peer=messages.Peer(self.id, "here:1"),
            fetches_pages=rng.random() < 0.95,
            tiers=tiers,
            drain_timeout_s=world.drain_timeout,
            local_prefill_threshold=rng.choice([0, 0, 0, 3]),
            role=role,
        )
        self.pipeline = deque([] for _ in range(config.num_steps_in_flight - 1))
        self.overlaps, self.next_plan = config.overlaps_steps, None
        self.slots, self.sequences, self.early_stage = state.scheduler._slots, RunnerSequences(), RunnerSequences()
        self.core, self.allocator = WorkerCore(state), state.scheduler.allocator
        queues = state.scheduler._queues
        queues.retract = partial(self.check_retraction, queues.retract)
        self.allocator._take_superseded = partial(self.count_dropped_end, self.allocator._take_superseded)
        self.info = messages.WorkerInfo(
            self.id,
            role,
            "here:1",
            0,
            world.started_with,
            count * size,
            count * size,
            config.max_running,
            "",
            page_size=size,
        )
        self.fetches = set()  # that it has been asked for, by peer and grant
        self.siblings = [self]  # the data-parallel groups of its worker
        self.ran_the_culprit, self.last_tried_id = False, None
        self.exit_by, self.joined, self.is_replaced = None, False, False
        self.weights, self.fits_twice = {world.started_with.weights_id}, rng.random() < 0.6
        self.executors = {
            commands.Send: self.send,
            commands.RunStep: self.step,
            commands.TrimPage: copies.trim,
            commands.WritePages: copies.write,
            commands.TakeChecksums: copies.take_checksums,
            commands.LoadPages: copies.load,
            commands.EndLoad: copies.end_load,
            commands.SavePages: copies.save,
            commands.CheckWeights: self.check_weights,
            commands.LoadWeights: self.load_weights,
            commands.DropWeights: lambda command: self.weights.remove(command.weights_id),
            commands.RemoveOldCopies: lambda command: None,
        }

    def check_weights(self, command):
        """A path is the number of its weights. The bad ones are missing from some hosts, until they are current."""
        is_needed = command.source.path.encode() == self.world.current.weights_id and self.world.now > FAULTS_END
        is_missing = int(command.source.path) == BAD_WEIGHTS and self.role == "decode" and not is_needed
        event = (
            events.WeightsFailed("missing") if is_missing else events.WeightsChecked(command.source, self.fits_twice)
        )
        self.later(self.world.delay(0.05), partial(self.handle, event))

    def load_weights(self, command):
        key = command.source.path.encode()
        if not command.only_read:
            self.weights.add(key)
            assert len(self.weights) <= 1 + self.fits_twice, "more weights than fit"
        self.later(self.world.delay(0.3), partial(self.handle, events.WeightsLoaded(command.source.path, key)))

    def claim(self, pages, writer):
        for page in pages:
            assert page not in self.writers, f"{self.id}: page {page} has two writers"
            assert self.allocator.key_of(page) is None, f"{self.id}: page {page} has a key, and a writer"
            self.writers[page] = writer

    def unclaim(self, writer):
        self.writers = {page: other for page, other in self.writers.items() if other is not writer}

    def check_retraction(self, retract, seq):
        """A running sequence goes only after all the less urgent ones, unless it has outgrown the worker."""
        scheduler = self.core.scheduler
        is_for_room = seq.status is SequenceStatus.RUNNING and seq.min_length <= scheduler.capacity
        if is_for_room and not scheduler.config.preemption_threshold:
            others = (other for other in scheduler.running if other.standing >= Standing.NORMAL)
            assert all(other.priority <= seq.priority for other in others), "a less urgent sequence was spared"
        retract(seq)

    def count_dropped_end(self, take_page):
        self.world.ends_dropped += 1
        return take_page()

    def check_holds(self):
        assert all(self.allocator.ref_counts[page] for page in self.writers), (
            f"{self.id}: a page is free, and has a writer"
        )

    def receive(self, sender, message):
        if isinstance(message, messages.Refused):
            return self.joined or self.die()
        if isinstance(message, messages.Grant) and message.is_fetch:
            self.fetches.add((sender, message.grant_id))
            self.world.ends_fetched += is_end(message.keys[-1])
        elif isinstance(message, messages.Grant) and self.core.state.num_switches:
            self.world.late_grants += self.core.receiver.awaits_hand_off
        self.handle(events.MessageReceived(sender, message))
        if isinstance(message, messages.Members):
            self.joined = True
            if self.core.state.role != "decode" and self.world.calm:
                assert any(each.core.state.role == "decode" for each in self.world.workers()), "no decode worker"

    def tick(self):
        self.world.heartbeat(self, replace(self.core.heartbeat(self.info), joined=self.joined))
        self.handle(events.Tick())
        state = self.core.state
        if (self.core.needs_restart or self.core.groups.any_is_draining) and not state.draining:
            state.draining, self.exit_by = True, self.world.now + DRAIN_TIMEOUT
        elif state.draining and (self.core.idle or self.world.now > self.exit_by):
            state.has_drained = True
        if state.has_drained and state.group == 0 and self.core.groups.all_have_drained:
            self.world.restarts += 1
            self.die()
        self.later(POLL_INTERVAL_S, self.tick)

    def die(self):
        self.dead = True
        if self.core.trials._notice and not any(group.ran_the_culprit for group in self.siblings):
            self.world.unlucky_trials.add(self.last_tried_id)
        if not self.is_replaced:
            self.world.replace(self)

    def clean(self):
        """Nothing is held, but for a small quarantine that a lost host keeps for ever."""
        transfers = self.core.receiver.transfers.values()
        lost = [each for each in transfers if self.world.processes[each.peer.id].thaws == NEVER and not each.seq]
        writes = self.core.sender.transfers.values()
        stuck = [each for each in writes if self.world.processes[each.peer_id].thaws == NEVER and each.has_ended]
        pages = {page for transfer in lost for page in transfer.pages}
        pages |= {page for transfer in stuck for page in transfer.pages_in_flight}
        return (
            not (self.core.streams or self.core.tier_loader.loads)
            and (len(lost), len(stuck)) == (len(transfers), len(writes))
            and self.allocator.num_held == len(pages) <= self.allocator.num_pages / 4
            and pages.issuperset(self.writers)
            and self.core.trials._floor.group is None
            and (self.is_replaced or self.weights == {self.world.current.weights_id})
        )

    def cached_keys(self):
        """Those that it should have reported."""
        if not self.core.scheduler.config.prefix_caching:
            return set()
        return self.allocator._page_by_key.keys() | self.copies.host.keys()

    def handle(self, event):
        for command in self.core.handle(event, self.clock()):
            self.executors[type(command)](command)
        self.check_holds()

    def send(self, command):
        world, (to, message) = self.world, command
        if isinstance(message, messages.Trial):
            self.last_tried_id = message.id or self.last_tried_id
        elif isinstance(message, messages.Grant) and (seq := self.core.receiver.transfers[message.grant_id].seq):
            world.owners[f"{self.id}/{message.grant_id}"] = routed = world.owners[seq.id]
            assert message.priority == routed.params.priority, "a priority was lost"
            if message.is_fetch:
                world.threaten_fetch(self, world.processes[to.id])
        elif isinstance(message, messages.GrantPoll) and message.cancelled:
            world.interruptions += any(seq.must_yield for seq in self.core.scheduler.filling)
        elif isinstance(message, messages.GrantClosed) and (to.id, message.grant_id) in self.fetches:
            world.full_holders += not self.allocator.num_available
        world.post(self, to, message)

    def step(self, command):
        """With overlap, the runner launches a plan only once it has collected the step before."""
        self.world.empty_plans += not command.plan.sequences and bool(self.slots._freed_since_last_plan)
        if self.overlaps:
            self.next_plan = command.plan
        else:
            self.launch(command.plan)
        self.run_step()

    def launch(self, plan):
        """A step's pages may be written at any time until it has left the pipeline. Its chunks are written in order."""
        known = {slot: len(seq.pages) for slot, seq in self.sequences.by_slot.items()}
        known |= {new.slot: 0 for new in plan.new_sequences}
        self.world.pages_replaced += sum(edit.start < known[edit.slot] for edit in plan.page_edits)
        parts = self.sequences.begin_step(plan)
        in_use = {slot.index for slot in self.slots._slots.values() if slot.is_announced}
        assert self.sequences.by_slot.keys() == in_use.union(self.slots._freed_since_last_plan), "a freed slot was lost"
        if not self.overlaps:  # an early stage samples nothing, so all its tokens come from the plans
            assert list(map(inputs_of, self.early_stage.begin_step(plan))) == list(map(inputs_of, parts))
        self.unclaim(self.pipeline)
        self.pipeline.append(parts)
        self.claim_for_steps()
        self.world.deepest = max(self.world.deepest, sum(map(bool, self.pipeline)))

    def run_step(self):
        self.later(self.world.step_seconds(), self.finish_step)

    def claim_for_steps(self):
        size, pages = self.world.page_size, {}
        for part in with_rows(itertools.chain(*self.pipeline)):
            written = part.seq.pages[part.start // size : (part.stop + part.num_drafts - 1) // size + 1]
            pages.setdefault(part.seq, set()).update({*written, part.end_page} - {None})
        self.claim(itertools.chain(*pages.values()), self.pipeline)

    def finish_step(self, groups_are_busy=False):
        parts = self.pipeline.popleft()
        running = with_rows(parts)
        sources = {part.copy_from for part in running} - {None}
        assert all(self.allocator.ref_counts[page] and page not in self.writers for page in sources), "copy"
        if any(part.seq.tokens[0] == POISON for part in running):
            self.ran_the_culprit = True
            return self.die()
        assert all(part.seq.weights_id in self.weights for part in running), "its weights were dropped"
        self.memory.run(running)
        self.note_chunks()
        self.unclaim(self.pipeline)
        self.claim_for_steps()
        if self.overlaps:
            self.launch(self.next_plan)
        self.handle(events.StepDone([part.result for part in parts], 0.01, groups_are_busy))

    def note_chunks(self):
        """Tells each request what the step that is ending has computed for it."""
        for seq, scheduled in self.core.scheduler._steps[0].sequences.items():
            routed = self.world.owners.get(seq.id)
            if routed and scheduled.chunk and seq.status is not SequenceStatus.REMOVED:
                assert seq.priority == routed.params.priority, "a priority was lost"
                routed.computed.update(range(scheduled.chunk.start, scheduled.chunk.stop))
