"""Workers that change roles: in real processes under load, and as the policy and the bootstrap service decide it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from kvbaton.server.bootstrap.registry import WorkerRegistry
from kvbaton.server.protocol.messages import Heartbeat, Leave, Switch, WorkerInfo
from kvbaton.server.protocol.timeouts import PEER_TIMEOUT_S, POLL_INTERVAL_S
from kvbaton.server.router.roles import RolePolicy
from tests.server.router.test_dispatcher import REPORT, WEIGHTS, add_workers, dispatcher_with
from tests.support.deploy import Cluster, body, join, until


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, checkpoints):
    router = {"open_admin_routes": True}
    with Cluster(tmp_path_factory.mktemp("roles"), checkpoints["deepseek"], decode=({}, {}), router=router) as cluster:
        yield cluster


def switch(cluster, id, role):
    return cluster.http.post(f"/workers/{id}/role", json={"role": role})


def roles(cluster):
    return {worker["id"]: worker["role"] for worker in cluster.workers()}


def test_a_stream_leaves_a_switched_worker_which_then_sends_its_pages(cluster, reference):
    request = body(60, max_tokens=100)
    for worker in cluster.decodes:
        worker.set(step_delay=0.05)
    with cluster.stream(request) as events:
        begun = [next(events) for _ in range(20)]
        (id,) = [worker["id"] for worker in cluster.workers("decode") if worker["running"]]
        assert switch(cluster, id, "prefill").json() == {"id": id, "role": "prefill"}
        assert roles(cluster)[id] == "prefill"
        for worker in cluster.decodes:
            worker.set()
        reply = join([*begun, *events])
    (other,) = cluster.workers("decode")
    assert (reply["stats"]["decode_worker"], reply["stats"]["migrations"]) == (other["id"], 1)
    reference.check(cluster, [request], [reply])
    refused = switch(cluster, other["id"], "prefill")
    assert refused.status_code == 409 and "only decode worker" in refused.text
    assert switch(cluster, id, "decode").status_code == switch(cluster, id, "decode").status_code == 200
    assert cluster.metric("role_switches_total") == 2
    assert (switch(cluster, "nobody", "decode").status_code, switch(cluster, id, "both").status_code) == (404, 400)


def test_switching_back_and_forth_under_load_changes_no_bit_and_leaks_no_page(cluster, reference):
    done, pids = threading.Event(), {worker["pid"] for worker in cluster.workers()}

    def keep_asking(length):
        while not done.is_set():
            request = body(length, max_tokens=40)
            yield request, cluster.complete(request)

    for worker in *cluster.prefills, *cluster.decodes:
        worker.set(step_delay=0.02)
    with ThreadPoolExecutor(6) as threads:
        asking = [threads.submit(list, keep_asking(length)) for length in range(20, 200, 30)]
        try:
            for id, role in list(roles(cluster).items()) * 3:
                until(lambda: all(worker["running"] for worker in cluster.workers("decode")))
                for each in ("prefill", "decode") if role == "decode" else ("decode", "prefill"):
                    assert switch(cluster, id, each).status_code == 200
        finally:
            done.set()
    requests, replies = zip(*(pair for each in asking for pair in each.result()), strict=True)
    assert sum(reply["stats"]["migrations"] for reply in replies) >= 3
    reference.check(cluster, requests, replies, recomputed=None)
    assert {worker["pid"] for worker in cluster.workers()} == pids


def test_the_flag_gives_an_idle_decode_worker_to_a_queue_of_prompts(cluster, reference):
    cluster.prefill.set(step_delay=1.0)
    router = cluster.start("router", {"port": 0, "bootstrap": cluster.address, "auto_roles": True})
    requests = [body(1000 + n, max_tokens=2) for n in range(12)]
    with ThreadPoolExecutor(1) as thread:
        replies = thread.submit(cluster.together, requests)
        until(lambda: len(cluster.workers("prefill")) == 2)
        router.kill()
        cluster.prefill.set()
        reference.check(cluster, requests, replies.result(), recomputed=None)


class Registered:
    def __init__(self, *roles):
        self.told = {}
        self.registry = WorkerRegistry(lambda peer, message: self.told.update({peer.id: message}), PEER_TIMEOUT_S)
        self.infos = [WorkerInfo(str(n), role, "here:1", 0, WEIGHTS, 8, 8, 8, "") for n, role in enumerate(roles)]
        self.roles()

    def roles(self):
        """As the workers are told, though their heartbeats still have their first."""
        for info in self.infos:
            self.registry.receive(info.id, Heartbeat(info), now=10)
        return [self.told[info.id].members[0].role for info in self.infos]


def test_two_routers_cannot_each_take_one_of_the_last_two_decode_workers():
    deployment = Registered("decode", "decode")
    for id in "01":
        deployment.registry.receive("router", Switch(id, seen={"0": 0, "1": 0}), now=10)
    assert deployment.roles() == ["prefill", "decode"]


def test_a_worker_returns_to_decode_when_the_last_one_there_has_gone():
    deployment = Registered("decode", "prefill")
    for id in "10":
        deployment.registry.receive("router", Switch(id, seen={}), now=10)
    deployment.registry.tick(now=10)
    assert deployment.roles() == ["prefill", "decode"]
    deployment.registry.receive(deployment.infos.pop().id, Leave(), now=10)
    deployment.registry.tick(now=10)
    assert deployment.roles() == ["decode"]


def switches_under(load, seconds=120):
    """Of two prefill and two decode workers. `load` gives the prompts, and how many workers the streams would fill."""
    dispatcher = dispatcher_with([8] * 2)
    add_workers(dispatcher, [8] * 2, "prefill")
    policy, made = RolePolicy(dispatcher), []
    for tick in range(int(seconds / POLL_INTERVAL_S)):
        now = tick * POLL_INTERVAL_S
        prompts, streams = load(now)
        for id, worker in dispatcher.workers.items():
            share = 1 / len(dispatcher.ready_workers(worker.info.role))
            dispatcher.receive(
                id, replace(REPORT, num_grants=round(prompts * share), occupancy=min(1, streams * share))
            )
        if chosen := policy.tick(now):
            worker = dispatcher.workers[chosen.worker_id]
            worker.info = worker.info.switched()
            made.append((now, worker.info.role))
    return made


@pytest.mark.parametrize(
    ("load", "expected"),
    [
        (lambda now: (0, 0), []),
        (lambda now: (20, 0.5), [(4.5, "prefill")]),
        (lambda now: (0, 4), [(4.5, "decode")]),
        (lambda now: (20, 4), []),  # neither can spare one
        (lambda now: (20 * (now % 20 == 0), 0.5), []),  # bursts that pass by themselves
        (lambda now: (20, 0.5) if now < 6 else (0, 4), [(4.5, "prefill"), (35, "decode"), (40, "decode")]),
    ],
    ids=["idle", "prompts", "answers", "both", "bursts", "turning"],
)
def test_the_policy_follows_a_lasting_load_and_waits_before_it_turns_back(load, expected):
    assert switches_under(load) == expected
