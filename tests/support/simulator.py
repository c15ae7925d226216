"""A whole cluster in one process: the real dispatcher and worker cores, on symbolic pages and seeded faults.

The weights change too, by updates and by rolling replacements, and a state is right only for its request's. Workers
switch roles, and some have pipeline stages or overlap their steps, with several steps in flight. An administrator
pauses the deployment and aborts requests, and routers restart.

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

from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.server.protocol import messages
from kvbaton.server.protocol.timeouts import BOOTSTRAP_GRACE_S
from kvbaton.server.router.dispatcher import WORKER_DEATHS_ERROR
from kvbaton.server.router.sequence import RoutedSequence, WeightsPin
from tests.support.simulated_admin import ADMIN_REASON, Administrator
from tests.support.simulated_processes import (
    BAD_WEIGHTS,
    DRAIN_TIMEOUT,
    FAULTS_END,
    FIELDS,
    NEVER,
    POISON,
    STOP,
    Bootstrap,
    Router,
    Worker,
    expected_answer,
    generation,
    prompt_logprobs,
)

DEADLINE = 200.0  # for everything to end


class World:
    """A planted bug overrides one of the five methods that say what is copied where."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.now, self.queue, self.order, self.processes, self.last_arrival = 0.0, [], itertools.count(), {}, {}
        self.page_size, self.depth, self.longest = rng.choice([1, 2, 4]), rng.randint(0, 4), 24
        self.faulty, self.poisoned = rng.random() < 0.7, rng.random() < 0.15
        self.restarts, self.culprits, self.unfinished = 0, 0, 0
        self.unlucky_trials = set()  # the ids of suspects whose worker died in their trial, and not of the culprit
        self.late_grants = 0  # which a worker refused, since it had switched to decode and awaited pages itself
        self.administrator, self.lost_bootstrap = Administrator(self), False
        self.page_copies, self.updates, self.aborted, self.deepest = 0, 0, 0, 0
        self.pages_replaced, self.empty_plans = 0, 0  # the latter only while freed slots wait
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
        for _ in range(rng.randint(1, 7)):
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

    def strike(self):
        victim, chance = self.rng.choice([self.bootstrap, *self.routers, *self.workers()]), self.rng.random()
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
        rng = self.rng
        router, group = router or rng.choice(self.routers), str(next(self.order))
        start = earliest + rng.uniform(0, spread)
        salt, max_tokens = rng.choice(["", "", "other"]), rng.randint(1, self.longest - len(prompt))
        rid, scores = rng.choice(["a1", "a2", "b1", "b2"]), rng.choice([None, None, None, 0])
        pin, choices, routed = WeightsPin(), [], None
        for _ in range(n):
            params = SequenceParams(max_tokens, seed=rng.randint(0, 9), stop_token_ids=(STOP,), prompt_logprobs=scores)
            routed = RoutedSequence(prompt, params, salt, None, group, pin, sibling=routed, rid=rid)
            routed.deliver = partial(self.check_output, routed, router, [])
            choices.append(routed)
            if rng.random() < 0.2:
                router.later(start + rng.expovariate(8), partial(self.disconnect, routed, router))
            elif rng.random() < 0.2:
                router.later(start + rng.expovariate(8), partial(self.fall_behind, routed, router))
        router.unfinished += n
        router.later(start, partial(router.submit, choices))

    def disconnect(self, routed, router):
        if routed in router.dispatcher.sequences:
            router.dispatcher.abort(routed)
            router.unfinished -= 1

    def fall_behind(self, routed, router):
        """Its reader stops reading for a while."""
        if routed.worker and routed.answer:
            router.dispatcher.suspend(routed)
            router.later(self.rng.uniform(0, 3), partial(router.dispatcher.resume, routed))

    def check_output(self, routed, router, outputs, output):
        outputs.append(output)
        prompt, weights = routed.prompt, routed.pin.generation or self.started_with
        tokens, accepted = expected_answer(tuple(prompt), routed.params, self.depth, weights.weights_id)
        received = prompt + [token for output in outputs for token in output.tokens]
        assert received == tokens[: len(received)], "a token was lost, repeated or changed"
        if output.tokens and routed.params.prompt_logprobs is not None:
            scores = [logprob for output in outputs for logprob in output.prompt_logprobs]
            assert scores == prompt_logprobs(prompt, weights.weights_id), "a prompt's logprob was lost or repeated"
        if output.error == WORKER_DEATHS_ERROR:
            self.culprits += prompt[0] == POISON
            assert prompt[0] == POISON or routed.id in self.unlucky_trials, "an innocent request was blamed"
        elif output.error:
            capacities = [w.core.scheduler.capacity for w in self.workers() if w.core.state.role == "decode"]
            assert max(capacities) < routed.room_needed, f"a worker had room, and yet: {output.error}"
        elif routed.abort_reason == ADMIN_REASON:
            self.administrator.check_aborted(routed, router)
        elif output.finish_reason == "abort":
            self.aborted += 1
            assert self.changes_weights and (self.drain_timeout < 1 or not self.calm), "aborted with time to finish"
        elif output.finish_reason:
            assert (received, sum(output.counts.accepted_tokens for output in outputs)) == (tokens, accepted)
            may_recompute = self.switches_roles or not self.healthy
            assert may_recompute or not any(output.counts.recomputed_tokens for output in outputs), "recomputed"
        router.unfinished -= bool(output.finish_reason)

    @property
    def num_unfinished(self):
        return self.unfinished + sum(router.unfinished for router in self.routers)

    @property
    def calm(self):
        return not (self.faulty or self.poisoned or self.rolls)

    @property
    def healthy(self):
        return self.calm and not (self.changes_weights and self.drain_timeout < 1)

    def pages_held(self):
        return [worker.allocator.num_held for worker in self.workers()]

    def run(self):
        while self.now < 0.6 or self.num_unfinished or not all(worker.clean() for worker in self.workers()):
            assert self.now < DEADLINE, f"stuck: {self.num_unfinished} requests, {self.pages_held()} pages held"
            self.now, _, action = heapq.heappop(self.queue)
            action()
            assert not self.calm or any(each.core.state.role == "decode" for each in self.workers()), "no decode worker"
        for worker in self.workers():
            core = worker.core
            assert not (core.receiver.choices or core.receiver.sources or core.tier_loader.loads)
            assert not (core.state.queued_since or core.scheduler.waiting or core.scheduler.choice_groups.members)
            assert not (core.trials._newcomers or core.trials._suspects)
        num_failed = sum(worker.core.state.counters["kv_transfer_failures_total"] for worker in self.workers())
        assert not self.healthy or num_failed <= self.late_grants, "a healthy transfer failed"
        assert not any(remote.loads for router in self.routers for remote in router.dispatcher.workers.values())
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
