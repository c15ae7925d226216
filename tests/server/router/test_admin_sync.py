"""Pauses and aborts between routers, with every message handed over at once."""

from collections import deque
from functools import partial

from msgspec.structs import replace

from kvbaton.engine.scheduler.scheduler import Scheduler, SchedulerConfig
from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.server.bootstrap.registry import WorkerRegistry
from kvbaton.server.protocol.generations import WeightGeneration
from kvbaton.server.protocol.messages import Members, WorkerInfo
from kvbaton.server.protocol.timeouts import PEER_TIMEOUT_S, POLL_INTERVAL_S
from kvbaton.server.router.admin_sync import AdminSync
from kvbaton.server.router.dispatcher import Dispatcher
from kvbaton.server.router.sequence import RoutedSequence
from kvbaton.server.worker import commands, events
from kvbaton.server.worker.core import WorkerCore
from kvbaton.server.worker.state import WorkerState

WORKER = WorkerInfo("worker", "decode", "here:1", 0, WeightGeneration(), 64, 64, 8, "")


class Deployment:
    """Its one worker never ends a step, so a request runs until it is taken back."""

    def __init__(self, *router_ids):
        self.now, self.queue, self.routers, self.frozen = 0.0, deque(), {}, set()
        self.worker = WorkerCore(WorkerState(Scheduler(SchedulerConfig(64, 1, 8, 8)), 1, 64, b""))
        self.restart_bootstrap()
        for id in router_ids:
            self.start_router(id)
        self.wait(3)

    def restart_bootstrap(self):
        self.registry, self.started = WorkerRegistry(partial(self.post, "bootstrap"), PEER_TIMEOUT_S), self.now

    def start_router(self, id):
        dispatcher = Dispatcher(id, partial(self.post, id), lambda: self.now)
        self.routers[id] = dispatcher, AdminSync(id, dispatcher, lambda: self.now)

    def post(self, sender, to, message):
        self.queue.append((sender, to.id, message))

    def request(self, router_id, rid="", ids=()):
        seq = RoutedSequence([1, 2], SequenceParams(), "", lambda output: None, rid=rid, ids=ids)
        self.routers[router_id][0].submit(seq)
        return seq

    def wait(self, seconds):
        for _ in range(int(seconds / POLL_INTERVAL_S)):
            self.now += POLL_INTERVAL_S
            age = self.now - self.started
            self.registry.tick(age)
            self.registry.receive("worker", replace(self.worker.heartbeat(WORKER), joined=True), age)
            for id, (dispatcher, admin_sync) in self.routers.items():
                if id not in self.frozen:
                    self.registry.receive(id, admin_sync.heartbeat(), age)
                    dispatcher.poll()
            while self.queue:
                self.deliver(*self.queue.popleft())

    def deliver(self, sender, to_id, message):
        if to_id == "worker":
            for command in self.worker.handle(events.MessageReceived(sender, message), self.now):
                if isinstance(command, commands.Send):
                    self.post("worker", *command)
        elif to_id in self.routers and to_id not in self.frozen:
            dispatcher, admin_sync = self.routers[to_id]
            dispatcher.receive(sender, message)
            if isinstance(message, Members):
                admin_sync.on_members(message)


def test_a_pause_outlasts_the_restart_of_every_router_together_with_the_bootstrap_service():
    deployment = Deployment("a")
    deployment.routers["a"][1].set_paused(True, deployment.now)
    deployment.wait(1)
    del deployment.routers["a"]
    deployment.restart_bootstrap()
    deployment.start_router("b")
    deployment.request("b")
    deployment.wait(3)
    assert not deployment.worker.streams
    deployment.routers["b"][1].set_paused(False, deployment.now)
    deployment.wait(1)
    assert len(deployment.worker.streams) == 1


def test_a_pause_that_only_a_worker_remembers_does_not_undo_a_later_resumption():
    deployment = Deployment("z")
    deployment.routers["z"][1].set_paused(True, deployment.now)
    deployment.wait(1)
    del deployment.routers["z"]
    deployment.restart_bootstrap()
    deployment.start_router("b")
    deployment.routers["b"][1].set_paused(False, deployment.now)  # before it has heard from the worker
    deployment.request("b")
    deployment.wait(3)
    assert len(deployment.worker.streams) == 1


def test_a_router_that_was_frozen_obeys_the_abort_that_it_missed_and_a_new_one_does_not():
    deployment = Deployment("a", "frozen")
    missed = deployment.request("frozen", rid="job1_0")
    deployment.frozen.add("frozen")
    deployment.wait(PEER_TIMEOUT_S + 1)
    admin_sync = deployment.routers["a"][1]
    abort = admin_sync.abort("job1", "why")
    deployment.wait(1)
    assert admin_sync.abort_is_done(abort) and not missed.abort_reason
    abort.is_awaited = False
    deployment.start_router("new")
    later = deployment.request("new", rid="job1_1")
    deployment.frozen.clear()
    deployment.wait(2)
    assert (missed.abort_reason, later.abort_reason) == ("why", None)
    assert not admin_sync.heartbeat().aborts.unfinished


def test_a_generated_id_must_be_given_whole():
    deployment = Deployment("a")
    seq, admin_sync = deployment.request("a", ids=("cmpl-b7", "b7e1")), deployment.routers["a"][1]
    assert [admin_sync.abort(name, "why").num_aborted["a"] for name in ("b", "cmpl", "b7e1")] == [0, 0, 1]
    assert seq.abort_reason == "why"
