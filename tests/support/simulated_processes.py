"""The simulator's processes: the real decisions, around a model whose states are hashes."""

import itertools
import math
from collections import deque
from functools import lru_cache, partial

from msgspec.structs import replace

from kvbaton.engine.runner.sequences import RunnerSequences
from kvbaton.engine.scheduler.scheduler import Scheduler, SchedulerConfig
from kvbaton.engine.scheduler.sequence import LogprobEntry, SequenceStatus, Standing
from kvbaton.engine.scheduler.step import StepResult
from kvbaton.rounding import cdiv
from kvbaton.server.bootstrap.registry import WorkerRegistry
from kvbaton.server.protocol import messages
from kvbaton.server.protocol.generations import WeightGeneration
from kvbaton.server.protocol.timeouts import PEER_TIMEOUT_S, POLL_INTERVAL_S, TRANSPORT_TIMEOUT_S
from kvbaton.server.router.admin_sync import AdminSync
from kvbaton.server.router.dispatcher import Dispatcher
from kvbaton.server.router.queue import RequestQueue
from kvbaton.server.router.roles import propose_switch
from kvbaton.server.router.update import Refusal, WeightUpdate
from kvbaton.server.worker import commands, events
from kvbaton.server.worker.core import WorkerCore
from kvbaton.server.worker.state import WorkerState

FIELDS = ("latent", "index", "mtp_index", "draft")
STOP = 0
POISON = 99  # a prompt that starts with this kills its worker
BAD_WEIGHTS = 13
FAULTS_END = 4.0
NEVER = 1e9
DRAIN_TIMEOUT = 30.0


def generation(weights, version=""):
    """Weights are a number."""
    return WeightGeneration(version, {"protocol": "", "weights": str(weights)}, b"%d" % weights, origin=version)


def states(tokens, weights_id):
    """What each position's state must be: a pure function of the weights and the tokens up to it."""
    return list(itertools.accumulate(tokens, lambda state, token: hash((state, token)), initial=int(weights_id)))[1:]


def decode_step(tokens, depth, params, weights_id):
    """A model that accepts about two drafts in three."""
    state, drafts, sampled, agreeing = states(tokens, weights_id)[-1], [], [], True
    for n in range(depth + 1):
        token = hash((state, params.seed)) % 23
        guess = token if hash((state, 1)) % 3 else token + 1
        drafts += [guess] * (n < depth)
        sampled += [token] * agreeing
        agreeing &= guess == token and token != STOP
        state = hash((state, guess))
    return StepResult(drafts, sampled)


def prompt_logprobs(tokens, weights_id):
    """Those of each token but the first, which follow from the state before it."""
    return [LogprobEntry(state, []) for state in states(tokens, weights_id)[:-1]]


@lru_cache(64)
def expected_answer(prompt, params, depth, weights_id):
    tokens, accepted = list(prompt), 0
    while (left := len(prompt) + params.max_tokens - len(tokens)) and (
        len(tokens) == len(prompt) or tokens[-1] != STOP
    ):
        result = decode_step(tokens, min(depth, left - 1) * (len(tokens) > 1), params, weights_id)
        tokens += result.tokens
        accepted += result.num_accepted
    return tokens, accepted


def with_rows(parts):
    """Leaves out the sequences that ended in the step before, after this step was planned."""
    return [part for part in parts if part.start < part.stop]


def inputs_of(part):
    return part.seq.tokens, part.seq.pages, part.seq.params, part.start, part.stop, part.num_drafts


class Process:
    def __init__(self, world, role):
        self.world, self.role, self.id = world, role, f"{role}-{next(world.order)}"
        self.dead, self.thaws, self.slept = False, 0.0, 0.0
        world.processes[self.id] = self
        self.later(world.rng.random() / 2, self.tick)

    def clock(self):
        return self.world.now - self.slept

    def later(self, delay, action):
        def run():
            if self.world.now < self.thaws:
                self.world.at(self.thaws, run)
            elif not self.dead:
                action()

        self.world.at(self.world.now + delay, run)

    def freeze(self, seconds):
        if self.world.now >= self.thaws:
            self.thaws, self.slept = self.world.now + seconds, self.slept + seconds


class Worker(Process):
    def __init__(self, world, role, num_stages, small, may_overlap=False):
        """Some sequences outgrow a small one."""
        super().__init__(world, role)
        rng, size = world.rng, world.page_size
        count = cdiv(world.longest, size) + rng.choice([0, 1, 4, 30])
        if small:
            count = cdiv(world.longest * 2 // 3, size)
        self.memory = [{"poison": page} for page in range(count)]
        self.writers, self.loads, self.saving = {}, {}, 0
        self.host, self.host_limit = {}, rng.choice([0, 3, 999]) if world.faulty else 999
        tiers = ("host",) * bool(self.host_limit) + ("store",) * (world.store is not None)
        config = SchedulerConfig(
            num_pages=count,
            page_size=size,
            chunk_size=rng.choice([1, 3, 8, 64]),
            max_running=rng.choice([1, 3, 16]),
            fixed_draft_depth=world.depth,
            prefix_caching=rng.random() < 0.85,
            preemption_threshold=rng.choice([0, 0, 0, 2, math.inf]),
            num_stages=num_stages,
            overlaps_steps=num_stages == 1 and may_overlap and rng.random() < 0.5,
        )
        state = WorkerState(
            Scheduler(config),
            page_bytes=rng.choice([1, 8 << 20]),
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
            commands.WritePages: self.write,
            commands.TakeChecksums: self.take_checksums,
            commands.LoadPages: self.load,
            commands.EndLoad: self.end_load,
            commands.SavePages: self.save,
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

    def checksums(self, pages, labels):
        return [hash((frozenset(self.memory[page].items()), label)) for page, label in zip(pages, labels, strict=True)]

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

    def check_holds(self):
        assert all(self.allocator.ref_counts[page] for page in self.writers), (
            f"{self.id}: a page is free, and has a writer"
        )

    def receive(self, sender, message):
        if isinstance(message, messages.Refused):
            return self.joined or self.die()
        if isinstance(message, messages.Grant) and message.is_fetch:
            self.fetches.add((sender, message.grant_id))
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
        return self.allocator._page_by_key.keys() | self.host.keys()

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
            pages.setdefault(part.seq, set()).update(written)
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
        for part in running:
            part.result = self.compute(part)
            part.append_result()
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

    def compute(self, part):
        seq, size = part.seq, self.world.page_size
        known = states(seq.tokens, seq.weights_id)
        if part.copy_from is not None:
            self.memory[seq.pages[part.start // size]] = dict(self.memory[part.copy_from])
            self.world.page_copies += 1
        for position in range(part.start):
            page = self.memory[seq.pages[position // size]]
            for field in FIELDS:
                assert page.get((field, position % size)) == known[position], f"{self.id}: read a wrong {field}"
        if part.start:
            assert self.memory[seq.pages[(part.start - 1) // size]].get("carry") == known[part.start - 1], "carry"
        result = decode_step(seq.tokens, part.num_drafts, seq.params, seq.weights_id) if part.samples else StepResult()
        if part.score_from is not None:
            scores = prompt_logprobs(seq.tokens, seq.weights_id)
            result.prompt_logprobs = scores[max(part.start, part.score_from) : part.stop]
        written = states(seq.tokens[: part.stop] + result.drafts, seq.weights_id)
        committed = part.stop + max(len(result.tokens) - 1, 0)
        for position in range(part.start, len(written)):
            page = self.memory[seq.pages[position // size]]
            page.update({(field, position % size): written[position] for field in self.world.fields_written(self)})
            if position < committed:
                page["carry"] = written[position]
        return result

    def write(self, command):
        world, target = self.world, self.world.processes[command.descriptor.decode()]
        sums, targets = self.checksums(command.sources, command.labels), world.targets(command)
        broken = world.unlucky(world.write_failures)
        if not target.dead:
            target.claim(targets, command)
            target.check_holds()

        def report(checksums):
            self.later(
                world.delay(0.002), partial(self.handle, events.WriteDone(command.peer_id, command.grant_id, checksums))
            )

        def land(pages):
            for page, content in zip(targets, pages, strict=True):
                target.memory[page] = content | {"flipped": 1} if world.unlucky(world.write_failures / 4) else content
            target.unclaim(command)

        def read():
            """The bytes leave while the writer is awake, and land while the target is."""
            if self.thaws == NEVER:
                return None
            if world.now < self.thaws and not self.dead:
                return world.at(min(self.thaws, world.now + 0.1), read)
            if not self.dead:
                assert sums == self.checksums(command.sources, command.labels), "a page changed while being sent"
            pages = [world.transferred(self.memory[page]) for page in command.sources]
            if broken or self.dead or target.dead:
                report(None)
                target.later(world.rng.uniform(0, TRANSPORT_TIMEOUT_S), partial(land, pages))
            elif target.thaws == NEVER:
                if not target.takes_packets:  # or else the transport sees nothing wrong, and waits for ever
                    self.later(TRANSPORT_TIMEOUT_S, partial(report, None))
            elif world.now < target.thaws:
                world.at(target.thaws, read)
            else:
                land(pages)
                report(sums)

        world.at(world.now + world.write_seconds(), read)

    def take_checksums(self, command):
        def finish():
            assert all(self.allocator.ref_counts[page] for page in command.pages), "a page was freed while being read"
            self.handle(events.ChecksumsDone(command.grant_id, self.checksums(command.pages, command.labels)))

        self.later(self.world.delay(0.01), finish)

    def save(self, command):
        before = [dict(self.memory[page]) for page, _ in command.pages]
        self.saving += 1

        def finish():
            assert before == [self.memory[page] for page, _ in command.pages], "a page changed before it was saved"
            lost = []
            if command.tier == "host":
                self.host |= {key: self.world.offloaded(self.memory[page]) for page, key in command.pages}
                lost = list(self.host)[: -self.host_limit]
                for key in lost:
                    del self.host[key]
            else:
                self.world.store |= {key: self.world.stored(self.memory[page]) for page, key in command.pages}
            self.saving -= 1
            self.handle(events.PagesSaved(command.save_id, lost))

        self.later(self.world.delay(0.01), finish)

    def load(self, command):
        self.loads[command.load_id] = command
        self.claim([page for page, _ in command.pages], command)
        source, entries = self.host if command.tier == "host" else self.world.store, list(command.pages)

        slowness = self.world.store_slowness if command.tier == "store" else 0

        def next_page():
            nonlocal source
            if command.tier == "host":
                if self.saving:
                    return self.later(0.005, next_page)
                source = self.host
            if command.load_id in self.loads:
                page, key = entries.pop(0)
                if key in source:
                    self.memory[page] = dict(source[key])
                    del self.writers[page]
                    if entries:
                        self.later(slowness + self.world.delay(0.005), next_page)
                self.handle(events.PageLoaded(command.load_id, key in source))

        self.later(slowness + self.world.delay(0.005), next_page)

    def end_load(self, command):
        load = self.loads.pop(command.load_id)

        def finish():
            self.unclaim(load)
            self.handle(events.LoadEnded(command.load_id))

        self.later(self.world.delay(0.002), finish)


class Router(Process):
    def __init__(self, world, is_successor=False):
        super().__init__(world, "router")
        self.is_successor, self.unfinished = is_successor, 0  # its requests and updates, which die with it
        self.dispatcher = Dispatcher(self.id, self.send, self.clock)
        self.admin_sync = AdminSync(self.id, self.dispatcher, self.clock)
        self.queue, self.arriving_priority = RequestQueue(world.max_queued), None

    def send(self, to, message):
        if isinstance(message, messages.Submit):
            self.world.administrator.check_submit(self)
            self.world.owners |= {choice.id: self.dispatcher.assigned[choice.id] for choice in message.choices}
        self.world.post(self, to, message)

    def send_heartbeat(self, proposal=None):
        heartbeat = self.admin_sync.heartbeat()
        self.world.heartbeat(self, replace(heartbeat, ledger=proposal or heartbeat.ledger))

    def receive(self, sender, message):
        if isinstance(message, messages.CacheReport) and not message.follows and sender in self.dispatcher.workers:
            self.world.gaps_mended += len(self.dispatcher.workers[sender].cache.keys) > 0
        self.dispatcher.receive(sender, message)
        if isinstance(message, messages.Members):
            self.admin_sync.on_members(message)

    def tick(self):
        self.send_heartbeat()
        self.dispatcher.tick()
        self.later(POLL_INTERVAL_S, self.tick)

    def switch_a_role(self):
        if workers := list(self.dispatcher.workers.values()):
            switch = propose_switch(self.dispatcher, self.world.rng.choice(workers))
            if not isinstance(switch, Refusal):
                self.world.heartbeat(self, switch)
                self.later(self.world.rng.random() / 10, self.dispatcher.poll)

    def update(self, weights):
        if self.dispatcher.update or not self.dispatcher.ready_workers("decode"):
            return self.later(0.1, partial(self.update, weights))
        self.see_through(WeightUpdate(self.dispatcher, str(next(self.world.order)), str(weights), ""), weights)

    def see_through(self, update, weights):
        if (outcome := update.outcome()) is None:
            if update.proposal:
                self.send_heartbeat(update.proposal)
            self.dispatcher.poll()
            return self.later(0.1, partial(self.see_through, update, weights))
        update.close()
        self.unfinished -= 1
        if isinstance(outcome, Refusal):
            assert weights == BAD_WEIGHTS or not self.world.calm or len(self.world.routers) > 1, outcome
        else:
            assert weights != BAD_WEIGHTS or not self.world.calm, "a bad checkpoint was taken"
            self.world.updates += 1


class Bootstrap(Process):
    def __init__(self, world, age):
        super().__init__(world, "bootstrap")
        self.slept = world.now - age
        self.registry = WorkerRegistry(partial(world.post, self), PEER_TIMEOUT_S)

    def receive(self, sender, message):
        self.registry.receive(sender, message, self.clock())

    def tick(self):
        self.registry.tick(self.clock())
        self.later(POLL_INTERVAL_S, self.tick)
