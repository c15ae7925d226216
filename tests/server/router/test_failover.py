"""Workers that die, freeze, leave and disagree."""

import json
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count, islice

import httpx
import pytest

from tests.support import tiny
from tests.support.deploy import WORKER, Api, Cluster, Role, body, free_port, join, until
from tests.support.hosts import two_hosts

SCHEMA = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 99}, "minItems": 20, "maxItems": 20}
JSON = {"response_format": {"type": "json_schema", "json_schema": {"name": "numbers", "schema": SCHEMA}}}
PENALTIES = {"repetition_penalty": 1.2, "frequency_penalty": 0.5, "presence_penalty": 0.3, "min_tokens": 30}


def slow(workers):
    for worker in workers:
        worker.set(step_delay=0.03)


@pytest.fixture(scope="module")
def two_decodes(tmp_path_factory, checkpoints):
    """A test that loses one of the decode workers must bring it back."""
    with Cluster(tmp_path_factory.mktemp("two_decodes"), checkpoints["deepseek"], decode=[{}, {}]) as cluster:
        yield cluster


@pytest.mark.parametrize(
    ("more", "blow"),
    [(JSON, signal.SIGKILL), (PENALTIES, signal.SIGKILL), ({}, signal.SIGSTOP)],
    ids=["json", "penalties", "frozen"],
)
def test_a_stream_goes_on_unbroken_when_its_decode_worker_is_lost(two_decodes, reference, more, blow):
    cluster, request = two_decodes, body(40, 90, **more)
    migrations_before = cluster.metric("num_migrations_total")
    slow(cluster.decodes)
    with cluster.stream(request) as events:
        start, victim = list(islice(events, 10)), cluster.busy("decode")
        victim.signal(blow)
        reply = join(start + list(events))
    if blow == signal.SIGSTOP:
        victim.signal(signal.SIGCONT)
    else:
        victim.process.join()
        victim.start()
    cluster.wait_for(victim)
    reference.check(cluster, [request], [reply])
    assert reply["stats"]["migrations"] == cluster.metric("num_migrations_total") - migrations_before == 1
    if more is JSON:
        assert len(json.loads(reply["choices"][0]["text"])) == 20


def test_a_stream_leaves_a_decode_worker_that_is_cut_off_and_the_worker_comes_back(tmp_path, checkpoints, reference):
    with two_hosts(tmp_path) as (near, far), ExitStack() as stack:

        def start(name, host, command, **options):
            usual = {"host": host.address, "cluster_secret": "sixteen letters!"}
            role = Role(tmp_path / name, command, usual | options, host.network)
            stack.callback(lambda: (role.kill(), print(role.log())))
            return role

        def states():
            return {worker["host"]: worker["state"] for worker in api.workers("decode")}

        bootstrap = f"{near.address}:8998"
        worker = WORKER | {"model_path": checkpoints["deepseek"], "bootstrap": bootstrap}
        worker |= {"disaggregation_transfer_backend": "tcp"}
        start("bootstrap", near, "bootstrap")
        start("router", near, "router", bootstrap=bootstrap, min_workers=2)
        start("prefill", near, "worker", disaggregation_mode="prefill", **worker)
        victim = start("far", far, "worker", disaggregation_mode="decode", **worker)
        api, requests = Api(f"http://{near.address}:30000"), [body(40, 60), body(41), body(42)]
        with near.inside():
            until(api.healthy, 200)
            victim.set(step_delay=0.1)  # so that the answer outlasts the unplugging, on a busy machine too
            with api.stream(requests[0]) as events:
                first = list(islice(events, 10))
                near.unplug(True)
                start("near", near, "worker", disaggregation_mode="decode", **worker)
                replies = [join(first + list(events))]
            assert states().get(far.address) != "ready"
            victim.set(step_delay=0.01)
            near.unplug(False)
            until(lambda: states() == {near.address: "ready", far.address: "ready"})
            replies += api.together(requests[1:])
            api.wait_clean()
    assert not reference.differences(api, requests, replies)
    assert [reply["stats"]["migrations"] for reply in replies] == [1, 0, 0]
    assert len({reply["stats"]["decode_worker"] for reply in replies[1:]}) == 2


def test_with_no_decode_worker_new_requests_get_503_and_a_stream_waits_for_one(deploy, reference):
    cluster, request = deploy(), body(40, 90)
    slow([cluster.decode])
    with cluster.stream(request) as events:
        start = list(islice(events, 10))
        cluster.decode.kill()
        until(lambda: not cluster.healthy())
        refused = cluster.http.post("/v1/completions", json=body(10))
        cluster.decode.start()
        reply = join(start + list(events))
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
    assert 'outcome="unavailable",role="router",worker="router"} 1.0' in cluster.http.get("/metrics").text
    reference.check(cluster, [request], [reply])


def test_a_stream_that_no_decode_worker_comes_for_ends_with_an_error(deploy):
    cluster = deploy(prefill=(), timeouts={"NO_WORKER_TIMEOUT_S": 1})
    slow([cluster.decode])
    with cluster.stream(body(40, 500)) as events:
        next(events)
        cluster.decode.kill()
        *_, last = events
    assert "no decode worker with room" in last["error"]["message"]


def test_workers_drop_a_dead_routers_requests_and_serve_another_router(deploy, reference):
    cluster, port = deploy(), free_port()
    cluster.start("router", {"port": port, "bootstrap": cluster.address, "min_workers": 2})
    other = Api(f"http://127.0.0.1:{port}")
    until(other.healthy)
    cluster.decode.set(step_delay=0.2)  # so that the answer would take minutes
    with pytest.raises(httpx.TransportError), cluster.stream(body(40, 2000)) as events:
        next(events)
        cluster.router.kill()
        assert other.metric("kv_pages_held") > 0
        list(events)
    other.wait_clean()
    cluster.decode.set()
    reference.check(other, [body(30)])


def test_another_prefill_worker_takes_over_and_then_decode_itself(deploy, reference):
    cluster = deploy(prefill=[{}, {}], chunked_prefill_size=8)
    for alive in (1, 0):
        slow(cluster.prefills)
        request = body(tiny.prompt(200, alive))
        with cluster.stream(request) as events:
            victim = cluster.busy("prefill")
            until(lambda: cluster.metric("kv_pages_held", "prefill"))
            victim.kill()
            reply = join(list(events))
        assert cluster.metric("kv_pages_quarantined") > 0
        reference.check(cluster, [request], [reply], recomputed=not alive)
    assert cluster.healthy()


def test_a_frozen_prefill_worker_keeps_its_pages_in_quarantine_until_it_thaws(deploy, reference):
    cluster, first = deploy(max_total_tokens=256), body(100)
    cluster.prefill.set(freeze_at_write=1)
    began = time.monotonic()
    replies = [cluster.complete(first)]
    assert time.monotonic() - began < 10
    time.sleep(5)  # past every timeout
    assert cluster.metric("kv_pages_quarantined") == 13
    second = body(tiny.prompt(100, 1), 50)  # it needs all the other pages
    slow([cluster.decode])
    with cluster.stream(second) as events:
        start = list(islice(events, 5))
        cluster.prefill.signal(signal.SIGCONT)
        replies.append(join(start + list(events)))
    reference.check(cluster, [first, second], replies, recomputed=True)
    cluster.wait_for(cluster.prefill)
    (after,) = reference.check(cluster, [body(tiny.prompt(100, 2))])
    assert after["stats"]["transferred_tokens"] == 99


def test_the_second_of_three_chunks_fails_to_send(deploy, reference):
    cluster = deploy(chunked_prefill_size=16)
    cluster.prefill.set(fail_write=2, step_delay=0.2)
    (reply,) = reference.check(cluster, [body(49)], recomputed=True)
    assert (reply["stats"]["transferred_tokens"], reply["stats"]["recomputed_tokens"]) == (16, 32)
    cluster.prefill.set(write_delay=1.5)  # fast control and slow data: nothing runs early, and nothing times out
    reference.check(cluster, [body(17)])


@pytest.mark.timeout(600)
@pytest.mark.slow
def test_ten_kills_and_restarts_of_each_role_under_load(deploy, reference):
    cluster = deploy(**{role: [{"port": free_port()} for _ in range(2)] for role in ("prefill", "decode")})
    slow(cluster.prefills + cluster.decodes)
    survivors, stop, done = {cluster.prefills[1].pid, cluster.decodes[1].pid}, threading.Event(), []

    flying = set()

    def load(client):
        for n in count():
            request = body(tiny.prompt(30, (client, n)), 10)
            flying.add((client, n))
            try:
                done.append((request, cluster.complete(request)))
            finally:
                flying.remove((client, n))
            if stop.is_set():
                return

    with ThreadPoolExecutor() as threads:
        clients = [threads.submit(load, client) for client in range(4)]
        try:
            for victim in [cluster.prefill, cluster.decode] * 10:
                until(lambda: any(w["running"] for w in cluster.workers() if w["pid"] == victim.pid))  # noqa: B023
                victim.kill()
                exposed = set(flying)
                victim.start()
                cluster.wait_for(victim)
                until(lambda: not exposed & flying)  # noqa: B023  (a request under two deaths would get an error)
        finally:
            stop.set()
        for client in clients:
            client.result()
    requests, replies = zip(*done, strict=True)
    reference.check(cluster, requests, replies, recomputed=None)
    assert cluster.metric("num_migrations_total") >= 5
    assert survivors < {worker["pid"] for worker in cluster.workers()}


def test_workers_join_and_drain_and_the_bootstrap_service_restarts(deploy, reference):
    cluster, request = deploy(), body(40, 200)
    slow([cluster.decode])
    with cluster.stream(request) as events:
        start = [next(events)]
        cluster.bootstrap.kill()
        during = cluster.complete(body(30))
        cluster.bootstrap.start()
        newcomers = cluster.add("prefill"), cluster.add("decode")
        cluster.decode.set(hold_steps=True)
        cluster.wait_for(*newcomers)
        for old in (cluster.prefill, cluster.decode):
            old.signal(signal.SIGTERM)
        until(lambda: "draining" in [worker["state"] for worker in cluster.workers("decode")])
        after = cluster.complete(body(31))  # the old decode worker could not have answered this
        cluster.decode.set()
        reply = join(start + list(events))
    assert [r["stats"]["transferred_tokens"] for r in (during, after)] == [29, 30]
    for old in (cluster.prefill, cluster.decode):
        old.process.join(20)
        assert old.process.exitcode == 0
    until(lambda: {worker["pid"] for worker in cluster.workers()} == {worker.pid for worker in newcomers})
    reference.check(cluster, [request], [reply])
    assert cluster.metric("num_migrations_total") == 0


def test_a_mismatched_worker_is_refused_with_the_field_named(pair, checkpoints, tmp_path):
    odd = {
        "weights": {"model_path": tiny.write_checkpoint(tmp_path, "deepseek", seed=1)},
        "kv_cache_dtype": {"kv_cache_dtype": "bfloat16"},
        "page_size": {"page_size": 4},
        "draft_layers": {"speculative_draft_model_path": checkpoints["small"]},
        "transfer_backend": {"disaggregation_transfer_backend": "tcp"},
    }
    for field, worker in {field: pair.add("prefill", **options) for field, options in odd.items()}.items():
        worker.process.join(200)
        assert worker.process.exitcode == 2
        assert f"refused this worker: its {field} is" in worker.log().splitlines()[-1]
    assert len(pair.workers()) == 2


def test_routing_follows_cached_prefixes_and_load(deploy):
    cluster = deploy(prefill=[{}, {}], decode=[{}, {}])
    stems = [tiny.prompt(400, n) for n in range(3)]
    for stem in stems:
        cluster.complete(body(stem, 1))
    for stem in stems * 2:
        assert cluster.complete(body([*stem, 1, 2], 1))["stats"]["transferred_tokens"] < 10
    for worker in cluster.decodes:
        worker.set(hold_steps=True)
    with ThreadPoolExecutor() as threads:
        replies = threads.submit(cluster.together, [body(stems[0], 2) for _ in range(8)])
        until(lambda: sum(worker["running"] for worker in cluster.workers("decode")) == 8)
        spread = sorted(worker["running"] for worker in cluster.workers("decode"))
        slow(cluster.decodes)
        assert len(replies.result()) == 8
    assert spread[0] >= 3


def test_the_cluster_secret_keeps_strangers_out(deploy, reference):
    cluster = deploy(cluster_secret="sixteen letters!")
    del cluster.options["cluster_secret"]
    strangers = cluster.add("decode"), cluster.add("decode", cluster_secret="sixteen letters?")
    until(lambda: all("waiting for the bootstrap service" in stranger.log() for stranger in strangers))
    assert len(cluster.workers()) == 2
    reference.check(cluster, [body(30)])
