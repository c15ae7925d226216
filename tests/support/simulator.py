"""A whole cluster in one process: the real dispatcher and worker cores, on symbolic pages and seeded faults.

The weights change too, by updates and by rolling replacements, and a state is right only for its request's. Workers
switch roles, and some have pipeline stages or overlap their steps, with several steps in flight. An administrator
pauses the deployment and aborts requests, and routers restart. Conversations take several turns, whose pages are
fetched from wherever the cache reports place them. Requests have priorities, and a router's queue may be full.

Some faults pass: delays, lost messages, broken writes, freezes and crashes. Others never do: a host that loses power
or stays frozen, a store that is slow or dead, and a request that kills each worker that runs it. Every request must end
all the same.

`python -m tests.support.simulator FIRST LAST` runs those seeds. A failure names its seed, and repeats exactly.
"""

import heapq
import itertools
import logging
import random
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from kvbaton.engine.cache.ends import is_end
from kvbaton.server.protocol import messages
from kvbaton.server.protocol.key_set import KeySet, short_key
from kvbaton.server.protocol.timeouts import BOOTSTRAP_GRACE_S
from tests.support.simulated_admin import Administrator
from tests.support.simulated_model import FIELDS, POISON, generation
from tests.support.simulated_processes import BAD_WEIGHTS, DRAIN_TIMEOUT, FAULTS_END, NEVER, Bootstrap, Router
from tests.support.simulated_requests import Request
from tests.support.simulated_worker import Worker

DEADLINE = 200.0  # for everything to end
LOOK_INTERVAL = 0.1  # between two looks at whether it has


class World:
    """A planted bug overrides one of the five methods that say what is copied where."""

    page_sizes, page_bytes, longest, keeps_ends = (1, 2, 4), (1, 8 << 20), 24, False
    request_class = Request

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.now, self.queue, self.order, self.processes, self.last_arrival = 0.0, [], itertools.count(), {}, {}
        self.page_size, self.depth = rng.choice(self.page_sizes), rng.randint(0, 4)
        self.faulty, self.poisoned = rng.random() < 0.7, rng.random() < 0.15
        self.restarts, self.culprits, self.unfinished = 0, 0, 0
        self.unlucky_trials = set()  # the ids of suspects whose worker died in their trial, and not of the culprit
        self.late_grants = 0  # which a worker refused, since it had switched to decode and awaited pages itself
        self.administrator, self.lost_bootstrap = Administrator(self), False
        self.page_copies, self.updates, self.aborted, self.deepest = 0, 0, 0, 0
        self.pages_replaced, self.empty_plans = 0, 0  # the latter only while freed slots wait
        self.has_priorities, self.max_queued = rng.random() < 0.6, rng.choice([0, 0, 1, 999, 999, 999])
        self.refused, self.displaced, self.interruptions, self.turns_checked = 0, 0, 0, 0
        self.fetch_strikes, self.gaps_mended = 0, 0  # the latter by a snapshot of a cache
        self.full_holders = 0  # fetches that ended while their holder had no page available
        self.ends = {}  # the content of each, by its key
        self.ends_fetched, self.ends_loaded, self.ends_dropped, self.parts_written = 0, 0, 0, 0
        self.owners = {}  # the routed sequence that each sequence on a worker is for, by its id there
        self.started_with, self.rolls, self.drain_timeout = generation(1), False, rng.choice([0.1, 30])
        self.bootstrap = Bootstrap(self, age=BOOTSTRAP_GRACE_S)
        self.loss, self.stalls, self.write_failures = (rng.choice([0, 0.02, 0.2]) for _ in range(3))
        self.store = {} if rng.random() < 0.4 else None
        self.store_slowness = rng.choice([0, 0, 0.6, NEVER]) if self.faulty else 0
        self.routers = [Router(self) for _ in range(rng.choice([1, 1, 2]))]
        for role, count in (("prefill", rng.randint(0, 2)), ("decode", rng.randint(1, 2))):
            for _ in range(count):
                self.start_worker(role)
        if self.faulty and rng.random() < 0.2:
            self.start_worker("decode", small=True)
        stem, spread = [rng.randint(1, 3) for _ in range(14)], rng.choice([0.05, 1.5])
        self.changes_weights = rng.random() < 0.3
        for _ in range(rng.randint(1, 3) * self.changes_weights):
            router, weights = rng.choice(self.routers), rng.choice([1, 2, 3, 4, BAD_WEIGHTS])
            router.unfinished += 1
            router.later(rng.uniform(0.6, 1.0 + spread), partial(router.update, weights))
        if self.changes_weights and rng.random() < 0.3:
            self.rolls, self.unfinished = True, self.unfinished + 1
            self.at(rng.uniform(0.6, 1.0 + spread), self.roll)
        self.switches_roles = rng.random() < 0.3
        for _ in range(rng.randint(1, 12) * self.switches_roles):
            router = rng.choice(self.routers)
            router.later(rng.uniform(0.6, 1.5 + spread), router.switch_a_role)
        for _ in range(rng.randint(1, 6)):
            prompt = stem[: rng.randint(0, 12)] + [rng.randint(1, 3) for _ in range(rng.randint(1, 3))]
            self.request(prompt, spread, n=rng.choice([1, 1, 1, 3]))
        if self.poisoned:
            self.request([POISON, *stem[: rng.randint(0, 12)]], spread, n=1)
        for _ in range(rng.randint(0, 3) * self.faulty):
            self.at(rng.uniform(0.6, 1.0 + spread), self.strike)
        self.pauses = rng.random() < 0.2
        if self.pauses:
            self.unfinished += 1
            self.at(rng.uniform(0.6, 1.0 + spread), partial(self.administrator.pause, rng.uniform(0, 3)))
        for _ in range(rng.randint(1, 3) * (rng.random() < 0.2)):
            self.unfinished += 1
            self.at(rng.uniform(0.6, 1.0 + spread), partial(self.administrator.abort, rng.choice(["", "a", "b1"])))

    def start_worker(self, role, small=False):
        Worker(self, role, self.rng.choice([1, 1, 2, 3]), small, may_overlap=True)

    def fields_written(self, worker):
        return FIELDS

    def targets(self, write):
        return write.targets

    def transferred(self, page):
        return dict(page)

    offloaded = stored = transferred

    def workers(self):
        workers = (process for process in self.processes.values() if isinstance(process, Worker))
        return [worker for worker in workers if not worker.dead and worker.thaws != NEVER]

    def at(self, time, action):
        heapq.heappush(self.queue, (time, next(self.order), action))

    def unlucky(self, chance):
        return self.faulty and self.now < FAULTS_END and self.rng.random() < chance

    def delay(self, usual):
        return self.rng.uniform(0, 6 if self.unlucky(self.stalls / 4) else usual)

    def step_seconds(self):
        return self.delay(0.05)

    def write_seconds(self):
        return self.rng.uniform(0, 0.05)

    def refuses(self, sender, target):
        return target.dead

    def post(self, sender, to, message):
        target, link = self.processes[to.id], (sender.id, to.id)
        if to.address and self.refuses(sender, target):
            sender.later(0.3, partial(sender.receive, to.id, messages.Gone()))
        elif not self.unlucky(self.loss):
            arrival = self.now + self.delay(0.002)
            if not self.unlucky(self.loss):  # a connection keeps order, but a new one can overtake the old
                arrival = self.last_arrival[link] = max(arrival, self.last_arrival.get(link, 0) + 1e-9)
            target.later(arrival - self.now, partial(target.receive, sender.id, message))

    def heartbeat(self, sender, message):
        self.post(sender, messages.Peer(self.bootstrap.id), message)

    @property
    def current(self):
        ledger = self.bootstrap.registry.ledger
        return ledger.current if ledger else self.started_with

    def roll(self):
        """New workers start, and the old ones are drained once those are current."""
        old, self.started_with = self.workers(), generation(5, "rolled")
        for worker in old:
            worker.is_replaced = True
            if worker.core.state.group == 0:
                self.start_worker(worker.role)

        def drain_old():
            if self.current.origin != "rolled":
                return self.at(self.now + 0.2, drain_old)
            self.unfinished -= 1
            for worker in old:
                worker.core.state.draining, worker.exit_by = True, self.now + DRAIN_TIMEOUT

        drain_old()

    def replace(self, worker):
        if worker.core.state.group == 0:
            self.at(self.now + self.rng.uniform(0, 2), partial(self.start_worker, worker.role))

    def threaten_fetch(self, receiver, holder):
        """A fetch is over so soon that chance alone seldom strikes during one."""
        if self.fetch_strikes < 2 and self.unlucky(0.3):
            self.fetch_strikes += 1
            strikes = [partial(self.strike, victim) for victim in (holder, holder, receiver)]
            self.at(self.now + self.rng.uniform(0, 0.02), self.rng.choice([*strikes, holder.allocator.flush]))

    def strike(self, victim=None):
        targets = [self.bootstrap, *self.routers, *self.workers()]
        victim, chance = victim if victim in targets else self.rng.choice(targets), self.rng.random()
        if victim is self.bootstrap:
            victim.dead, self.bootstrap, self.lost_bootstrap = True, Bootstrap(self, age=0), True
        elif victim in self.routers and chance > 0.7:
            self.restart_router(victim)
        elif victim in self.routers or chance < 0.4:
            victim.freeze(self.rng.choice([0.5, 5, 10]))  # one group of several holds up the rest
        elif chance < 0.65:  # it loses power or stays frozen, so it is never proved dead
            for group in [group for group in victim.siblings if not group.dead]:
                group.thaws, group.takes_packets = NEVER, chance < 0.55
                self.replace(group)
        else:
            victim.die()

    def restart_router(self, router):
        router.dead = True
        self.routers[self.routers.index(router)] = successor = Router(self, is_successor=True)
        self.request([1, 2, 3], spread=0, n=1, router=successor, earliest=0)

    def request(self, prompt, spread, n, router=None, earliest=0.6):
        router = router or self.rng.choice(self.routers)
        self.request_class(self, router, prompt, n, start=earliest + self.rng.uniform(0, spread))

    @property
    def num_unfinished(self):
        return self.unfinished + sum(router.unfinished for router in self.routers)

    @property
    def calm(self):
        return not (self.faulty or self.poisoned or self.rolls)

    @property
    def healthy(self):
        return self.calm and not (self.changes_weights and self.drain_timeout < 1)

    @property
    def every_page_can_be_fetched(self):
        """In a calm world no cache loses a page. But a holder needs room to read its host tier."""
        states = [worker.core.state for worker in self.workers()]
        are_willing = all(state.fetches_pages and state.scheduler.config.prefix_caching for state in states)
        return are_willing and not self.full_holders and not self.total("kv_fetches_skipped_total")

    def total(self, counter):
        return sum(worker.core.state.counters[counter] for worker in self.workers())

    def pages_held(self):
        return [worker.allocator.num_held for worker in self.workers()]

    def routers_know_the_caches(self):
        for worker in self.workers():
            ends = set(filter(is_end, worker.cached_keys()))
            keys = KeySet(map(short_key, worker.cached_keys() - ends))
            remotes = (router.dispatcher.workers.get(worker.id) for router in self.routers)
            if any(remote and (remote.cache.keys, set(remote.cache.ends)) != (keys, ends) for remote in remotes):
                return False
        return True

    def is_over(self):
        if self.now < 0.6 or self.num_unfinished:
            return False
        return all(worker.clean() for worker in self.workers()) and self.routers_know_the_caches()

    def run(self):
        while not self.is_over():
            assert self.now < DEADLINE, f"stuck: {self.num_unfinished} requests, {self.pages_held()} pages held"
            next_look = self.now + LOOK_INTERVAL
            while self.now < next_look:
                self.now, _, action = heapq.heappop(self.queue)
                action()
        for worker in self.workers():
            core = worker.core
            assert not (core.receiver.sources or core.receiver.prefill_ids or core.tier_loader.loads)
            assert not (core.state.queued_since or core.scheduler.waiting or core.scheduler.choice_groups.members)
            assert not (core.trials._newcomers or core.trials._suspects or core.scheduler.ends.untrimmed)
            assert set(worker.allocator.ends) == set(filter(is_end, worker.allocator._page_by_key)), "an end leaked"
        if self.healthy:
            num_failed = self.total("kv_transfer_failures_total") + self.total("kv_fetch_failures_total")
            assert num_failed <= self.late_grants, "a healthy transfer failed"
            assert self.total("kv_fetch_misses_total") <= self.full_holders + self.ends_dropped, (
                "a holder kept its pages back"
            )
        assert not any(remote.loads for router in self.routers for remote in router.dispatcher.workers.values())
        assert not any(router.queue.num_sequences for router in self.routers), "a place in the queue was lost"
        return self


def simulate(seed, world=World):
    try:
        return world(seed).run()
    except Exception as error:
        raise AssertionError(f"seed {seed}: {error!r}") from error


def simulate_many(world, seeds):
    logging.disable()
    for seed in seeds:
        simulate(seed, world)
    return seeds


def main(world):
    first, last = map(int, sys.argv[1:3])
    batches = [range(start, min(start + 2500, last)) for start in range(first, last, 2500)]
    with ProcessPoolExecutor() as pool:
        for done in pool.map(partial(simulate_many, world), batches):
            print(f"seeds {first} to {done.stop - 1} passed")


if __name__ == "__main__":
    main(World)
