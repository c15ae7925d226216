"""A whole cluster in one process: the real dispatcher, nodes and schedulers, on symbolic pages and seeded faults.

`python -m tests.support.simulator FIRST LAST` runs those seeds. A failure names its seed, and repeats exactly.
"""

import heapq
import itertools
import logging
import random
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from kvbaton.engine.scheduler import Scheduler
from kvbaton.engine.sequence import Result, SamplingParams
from kvbaton.engine.speculative.tuner import Depth
from kvbaton.server.protocol import messages as wire
from kvbaton.server.router.dispatcher import Dispatcher, Job
from kvbaton.server.worker import events
from kvbaton.server.worker.core import Node
from kvbaton.server.worker.state import Site

FIELDS = ("latent", "index", "mtp_index", "draft")
STOP = 0
FAULTS_END = 4.0
LATEST_LANDING = 3.0  # of a broken write's bytes


def states(tokens):
    """What each position's state must be: a pure function of the tokens up to it."""
    return list(itertools.accumulate(tokens, lambda state, token: hash((state, token)), initial=1))[1:]


def decode_step(tokens, depth, params):
    """A model that accepts about two drafts in three."""
    state, drafts, sampled, agreeing = states(tokens)[-1], [], [], True
    for n in range(depth + 1):
        token = hash((state, params.seed)) % 23
        guess = token if hash((state, 1)) % 3 else token + 1
        drafts += [guess] * (n < depth)
        sampled += [token] * agreeing
        agreeing &= guess == token and token != STOP
        state = hash((state, guess))
    return Result(drafts, sampled)


def expected_answer(prompt, params, depth):
    tokens, accepted = list(prompt), 0
    while (left := len(prompt) + params.max_tokens - len(tokens)) and (tokens == prompt or tokens[-1] != STOP):
        result = decode_step(tokens, min(depth, left - 1) * (len(tokens) > 1), params)
        tokens += result.tokens
        accepted += result.accepted
    return tokens, accepted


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
    def __init__(self, world, role):
        super().__init__(world, role)
        rng, size = world.rng, world.page_size
        count = -(-world.longest // size) + rng.choice([0, 1, 4, 30])
        self.memory = [{"poison": page} for page in range(count)]
        self.writers, self.loads, self.keeping = {}, {}, 0
        self.host, self.host_limit = {}, rng.choice([0, 3, 999]) if world.faulty else 999
        tiers = ("host",) * bool(self.host_limit) + ("store",) * (world.store is not None)
        scheduler = Scheduler(count, rng.choice([1, 3, 8, 64]), rng.choice([1, 3, 16]))
        site = Site(scheduler, size, rng.choice([1, 8 << 20]), count * size, b"root", self.id.encode(), self.checksums)
        site.tiers, site.reuse, site.local_prefill_threshold = tiers, rng.random() < 0.8, rng.choice([0, 0, 0, 3])
        self.node, self.pages = Node(site, Depth(world.depth)), scheduler.pages
        self.member = wire.Member(self.id, role, "here:1", 0, {"model": "a"}, count * size, count * size, 16, "")

    def checksums(self, pages, labels):
        return [hash((frozenset(self.memory[page].items()), label)) for page, label in zip(pages, labels, strict=True)]

    def claim(self, pages, writer):
        for page in pages:
            assert page not in self.writers, f"{self.id}: page {page} has two writers"
            self.writers[page] = writer

    def unclaim(self, writer):
        self.writers = {page: other for page, other in self.writers.items() if other is not writer}

    def check_holds(self):
        assert all(self.pages.holds[page] for page in self.writers), f"{self.id}: a page is free, and has a writer"

    def receive(self, sender, message):
        self.handle(events.Received(sender, message))

    def tick(self):
        self.handle(events.Tick())
        self.later(wire.ASK_EVERY, self.tick)

    def handle(self, event):
        for command in self.node.handle(event, self.clock()):
            getattr(self, type(command).__name__.lower())(command)
        self.check_holds()  # not sooner: a load's pages are released with the command that ends it

    def send(self, command):
        self.world.post(self, *command)

    def step(self, command):
        size = self.world.page_size
        for work in command.works:
            self.claim(work.pages[work.start // size : (work.stop + work.depth - 1) // size + 1], command)

        def finish():
            results = [self.compute(work) for work in command.works]
            self.unclaim(command)
            self.handle(events.Stepped(results, 0.01))

        self.later(self.world.delay(0.05), finish)

    def compute(self, work):
        size, known = self.world.page_size, states(work.tokens)
        for position in range(work.start):
            page = self.memory[work.pages[position // size]]
            for field in FIELDS:
                assert page.get((field, position % size)) == known[position], f"{self.id}: read a wrong {field}"
        if work.start:
            assert self.memory[work.pages[(work.start - 1) // size]].get("carry") == known[work.start - 1], "carry"
        result = decode_step(work.tokens, work.depth, work.params) if work.samples else Result()
        written, committed = (
            states(work.tokens[: work.stop] + result.drafts),
            work.stop + max(len(result.tokens) - 1, 0),
        )
        for position in range(work.start, len(written)):
            page = self.memory[work.pages[position // size]]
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
            self.later(world.delay(0.002), partial(self.handle, events.Wrote(command.grant, checksums)))

        def land(pages):
            for page, content in zip(targets, pages, strict=True):
                target.memory[page] = content | {"flipped": 1} if world.unlucky(world.write_failures / 4) else content
            target.unclaim(command)

        def read():
            """The bytes leave while the writer is awake, and land while the target is."""
            if world.now < self.thaws and not self.dead:
                return world.at(min(self.thaws, world.now + 0.1), read)
            if not self.dead:
                assert sums == self.checksums(command.sources, command.labels), "a page changed while being sent"
            pages = [world.transferred(self.memory[page]) for page in command.sources]
            if broken or self.dead or target.dead:
                report(None)
                target.later(world.rng.uniform(0, LATEST_LANDING), partial(land, pages))
            elif world.now < target.thaws:
                world.at(target.thaws, read)
            else:
                land(pages)
                report(sums)

        world.at(world.now + world.rng.uniform(0, 0.05), read)

    def keep(self, command):
        before = [dict(self.memory[page]) for page, _ in command.entries]
        self.keeping += 1

        def finish():
            assert before == [self.memory[page] for page, _ in command.entries], "a page changed before it was saved"
            self.host |= {key: self.world.kept(self.memory[page]) for page, key in command.entries}
            self.host = dict(list(self.host.items())[-self.host_limit :])
            self.keeping -= 1
            self.handle(events.Kept(command.number))

        self.later(self.world.delay(0.01), finish)

    def share(self, command):
        self.world.store[command.key] = self.world.stored(self.memory[command.page])

    def load(self, command):
        self.loads[command.number] = command
        self.claim([page for page, _ in command.entries], command)
        source, entries = self.host if command.tier == "host" else self.world.store, list(command.entries)

        def next_page():
            nonlocal source
            if command.tier == "host":
                if self.keeping:
                    return self.later(0.005, next_page)
                source = self.host
            if command.number in self.loads:
                page, key = entries.pop(0)
                if key in source:
                    self.memory[page] = dict(source[key])
                    del self.writers[page]
                    if entries:
                        self.later(self.world.delay(0.005), next_page)
                self.handle(events.Loaded(command.number, key in source))

        self.later(self.world.delay(0.005), next_page)

    def endload(self, command):
        self.unclaim(self.loads.pop(command.number))


class Router(Process):
    def __init__(self, world):
        super().__init__(world, "router")
        self.dispatcher = Dispatcher(self.id, partial(world.post, self), self.clock)
        self.receive, self.dispatcher.fingerprint = self.dispatcher.receive, {"model": "a"}

    def tick(self):
        listed = [w.member for w in self.world.workers() if self.world.now >= w.thaws]
        self.receive("bootstrap", wire.Members([] if self.world.unlucky(0.1) else listed))
        self.dispatcher.tick()
        self.later(wire.ASK_EVERY, self.tick)


class World:
    """A planted bug overrides one of the five methods that say what is copied where."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.now, self.queue, self.order, self.processes, self.last_arrival = 0.0, [], itertools.count(), {}, {}
        self.page_size, self.depth, self.longest = rng.choice([1, 2, 4]), rng.randint(0, 4), 24
        self.faulty, self.crashes, self.unfinished = rng.random() < 0.75, 0, 0
        self.loss, self.stalls, self.write_failures = (rng.choice([0, 0.02, 0.2]) for _ in range(3))
        self.store = {} if rng.random() < 0.4 else None
        self.router = Router(self)
        for role, count in (("prefill", rng.randint(0, 2)), ("decode", rng.randint(1, 2))):
            for _ in range(count):
                Worker(self, role)
        stem, spread = [rng.randint(1, 3) for _ in range(14)], rng.choice([0.05, 1.5])
        for _ in range(rng.randint(1, 7)):
            self.request(stem[: rng.randint(0, 12)] + [rng.randint(1, 3) for _ in range(rng.randint(1, 3))], spread)
        for _ in range(rng.randint(0, 3) * self.faulty):
            self.at(rng.uniform(0.6, 1.0 + spread), self.strike)

    def fields_written(self, worker):
        return FIELDS

    def targets(self, write):
        return write.targets

    def transferred(self, page):
        return dict(page)

    kept = stored = transferred

    def workers(self):
        return [process for process in self.processes.values() if isinstance(process, Worker) and not process.dead]

    def at(self, time, action):
        heapq.heappush(self.queue, (time, next(self.order), action))

    def unlucky(self, chance):
        return self.faulty and self.now < FAULTS_END and self.rng.random() < chance

    def delay(self, usual):
        return self.rng.uniform(0, 6 if self.unlucky(self.stalls / 4) else usual)

    def post(self, sender, to, message):
        target, link = self.processes[to.id], (sender.id, to.id)
        if target.dead and to.address:
            sender.later(0.3, partial(sender.receive, to.id, wire.Gone()))
        elif not self.unlucky(self.loss):
            arrival = self.now + self.delay(0.002)
            if not self.unlucky(self.loss):  # a connection keeps order, but a new one can overtake the old
                arrival = self.last_arrival[link] = max(arrival, self.last_arrival.get(link, 0) + 1e-9)
            target.later(arrival - self.now, partial(target.receive, sender.id, message))

    def strike(self):
        victim = self.rng.choice([self.router, *self.workers()])
        if victim is self.router or self.rng.random() < 0.5:
            victim.freeze(self.rng.choice([0.5, 5, 10]))
        else:
            victim.dead = True
            self.crashes += 1
            self.at(self.now + self.rng.uniform(0, 2), partial(Worker, self, victim.role))

    def request(self, prompt, spread):
        rng, outputs = self.rng, []
        params = SamplingParams(
            rng.randint(1, self.longest - len(prompt)), seed=rng.randint(0, 9), stop_token_ids=(STOP,)
        )
        tokens, accepted = expected_answer(prompt, params, self.depth)

        def deliver(output):
            outputs.append(output)
            received = prompt + [token for output in outputs for token in output.tokens]
            assert received == tokens[: len(received)], "a token was lost, repeated or changed"
            if output.error:
                assert output.error == wire.KILLER, output.error
                assert self.crashes >= wire.MOST_KILLS
            elif output.finish_reason:
                assert (received, sum(output.counts.accepted_tokens for output in outputs)) == (tokens, accepted)
                assert self.faulty or not any(output.counts.recomputed_tokens for output in outputs), "recomputed"
            self.unfinished -= bool(output.finish_reason)

        def abort():
            if job.decode or job in self.router.dispatcher.homeless:
                self.router.dispatcher.abort(job)
                self.unfinished -= 1

        job, start = Job(list(prompt), params, rng.choice(["", "", "other"]), deliver), rng.uniform(0.6, 0.6 + spread)
        self.unfinished += 1
        self.router.later(start, partial(self.router.dispatcher.submit, job))
        if rng.random() < 0.2:
            self.router.later(start + rng.expovariate(8), abort)

    def settled(self):
        return not self.unfinished and all(w.node.idle and not w.pages.held and not w.writers for w in self.workers())

    def run(self):
        while self.now < 0.6 or not self.settled():
            assert self.now < 100, (
                f"stuck: {self.unfinished} requests, {[w.pages.held for w in self.workers()]} pages held"
            )
            self.now, _, action = heapq.heappop(self.queue)
            action()
        for worker in self.workers():
            node = worker.node
            assert not (node.fetcher.copies or node.fetcher.sources or node.site.queued or node.scheduler.waiting)
            assert self.faulty or not node.site.counters["kv_transfer_failures_total"], "a healthy transfer failed"
        assert not any(remote.jobs for remote in self.router.dispatcher.workers.values())
        return self


def simulate(seed, world=World):
    try:
        return world(seed).run()
    except Exception as error:
        raise AssertionError(f"seed {seed}: {error!r}") from error


def simulate_many(seeds):
    logging.disable()
    for seed in seeds:
        simulate(seed)
    return seeds


if __name__ == "__main__":
    first, last = map(int, sys.argv[1:3])
    with ProcessPoolExecutor() as pool:
        for done in pool.map(simulate_many, [range(s, min(s + 2500, last)) for s in range(first, last, 2500)]):
            print(f"seeds {first} to {done.stop - 1} passed")
