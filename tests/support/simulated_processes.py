"""The simulator's processes, which take the real decisions. `simulated_worker.py` has the worker."""

from functools import partial

from msgspec.structs import replace

from kvbaton.server.bootstrap.registry import WorkerRegistry
from kvbaton.server.protocol import messages
from kvbaton.server.protocol.timeouts import PEER_TIMEOUT_S, POLL_INTERVAL_S
from kvbaton.server.router.admin_sync import AdminSync
from kvbaton.server.router.dispatcher import Dispatcher
from kvbaton.server.router.queue import RequestQueue
from kvbaton.server.router.roles import propose_switch
from kvbaton.server.router.update import Refusal, WeightUpdate

BAD_WEIGHTS = 13
FAULTS_END = 4.0
NEVER = 1e9
DRAIN_TIMEOUT = 30.0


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
