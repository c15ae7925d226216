"""The admin routes: who may call them, and pausing, aborting and flushing."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from kvbaton.server.api.sglang import admin
from tests.server.api.routers import start_router
from tests.support.deploy import Cluster, body, join, until


@pytest.fixture(scope="module")
def shared(tmp_path_factory, checkpoints):
    options = {"router": {"open_admin_routes": True}, "max_total_tokens": 1024}
    with Cluster(tmp_path_factory.mktemp("admin"), checkpoints["deepseek"], **options) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared):
    shared.decode.set(step_delay=0.03)
    yield shared
    shared.decode.set()
    shared.wait_clean()


def test_each_route_needs_the_admin_key_and_no_other(pair, shared):
    keyed = start_router(shared, api_key="user", admin_api_key="root")
    for path in {route.path for route in admin.routes.routes}:
        assert pair.http.post(path).status_code == 403
        assert shared.http.post(path, headers={"origin": "https://example.com"}).status_code == 403
        for headers in {}, {"authorization": "Bearer user"}:
            assert keyed.http.post(path, headers=headers).status_code == 401
    as_root = {"authorization": "Bearer root"}
    assert keyed.http.get("/flush_cache", headers=as_root).status_code == 200
    assert keyed.http.post("/generate", headers=as_root).status_code == 401


def test_a_pause_holds_requests_and_changes_no_answer(cluster, reference):
    running, late = body(20, max_tokens=100), body(20)
    with cluster.stream(running) as events, ThreadPoolExecutor(1) as thread:
        first = next(events)
        cluster.complete({"mode": "retract"}, "/pause_generation")
        waiting = thread.submit(cluster.complete, late)
        until(lambda: not cluster.metric("kv_pages_held"))
        generated = cluster.metric("generation_tokens_total")
        assert (
            cluster.http.get("/health_generate").status_code == 200
            and cluster.http.get("/server_info").json()["paused"]
        )
        assert cluster.metric("generation_tokens_total") == generated and not waiting.done()
        cluster.complete({}, "/continue_generation")
        reference.check(
            cluster, [running, late], [join([first, *events]), waiting.result()], drafts=False, recomputed=None
        )
    assert "use retract" in cluster.http.post("/pause_generation", json={"mode": "in_place"}).text


def test_an_abort_ends_the_request_that_it_names_with_its_tokens_so_far(cluster, reference):
    params = {"max_new_tokens": 300, "sampling_seed": 5, "ignore_eos": True}
    request = {"input_ids": [[1, 2, 3], [4, 5]], "rid": ["a", "b"], "sampling_params": params}
    with ThreadPoolExecutor(1) as thread:
        generated = cluster.metric("generation_tokens_total")
        answering = thread.submit(cluster.complete, request, "/generate")
        until(lambda: cluster.metric("generation_tokens_total") > generated + 20)
        assert cluster.complete({"rid": "b"}, "/abort_request")["num_aborted"] == 1
        cluster.decode.set()
        kept, aborted = answering.result()
    assert [reply["meta_info"]["finish_reason"]["type"] for reply in (kept, aborted)] == ["length", "abort"]
    params["max_new_tokens"] = len(aborted["output_ids"])
    expected = reference.complete({"input_ids": [4, 5], "sampling_params": params}, "/generate")
    assert (aborted["text"], aborted["output_ids"]) == (expected["text"], expected["output_ids"])


@pytest.mark.parametrize(
    ("path", "fields", "ending"),
    [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "hi"}]}, '"finish_reason":"abort"'),
        ("/v1/responses", {"input": "hi"}, '"status":"incomplete"'),
        ("/v1/messages", {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 900}, '"pause_turn"'),
    ],
)
def test_the_default_pause_aborts_in_every_dialect(cluster, path, fields, ending):
    with ThreadPoolExecutor(1) as thread:
        answering = thread.submit(cluster.http.post, path, json=fields | {"ignore_eos": True})
        cluster.busy("decode")
        assert cluster.http.post("/pause_generation").status_code == 200
        assert ending in answering.result().text
    cluster.complete({}, "/continue_generation")


def test_a_flush_empties_every_pool_and_host_tier(shared):
    def cached(request):
        return shared.complete(request)["usage"]["prompt_tokens_details"]["cached_tokens"]

    evicted, in_pool = body(401, max_tokens=1), body(801, max_tokens=1)
    assert [cached(evicted), cached(in_pool), cached(evicted), cached(in_pool)] == [0, 0, 400, 800]
    assert shared.metric("host_hits_total")
    flushes = shared.metric("cache_flushes_total")
    shared.complete({}, "/flush_cache")
    assert [cached(in_pool), cached(evicted), shared.metric("cache_flushes_total")] == [0, 0, flushes + 2]


def test_an_abort_reaches_another_routers_requests_by_a_prefix_and_is_no_success(cluster):
    other = start_router(cluster)
    params = {"max_new_tokens": 200, "ignore_eos": True}
    request = {"input_ids": [[1, 2], [3, 4], [5, 6]], "rid": ["job1_0", "job1_1", "job2_0"], "sampling_params": params}
    with ThreadPoolExecutor(1) as thread:
        answering = thread.submit(other.complete, request, "/generate")
        until(lambda: cluster.metric("num_requests_running", "decode") == 3)
        assert cluster.complete({"rid": "job1"}, "/abort_request")["num_aborted"] == 2
        cluster.decode.set()
        assert [reply["meta_info"]["finish_reason"]["type"] for reply in answering.result()] == [
            "abort",
            "abort",
            "length",
        ]
    until(lambda: 'outcome="aborted",role="router",worker="router"} 1.0' in other.http.get("/metrics").text)
    assert other.metric("requests_total") == 1 and other.metric("e2e_request_latency_seconds_count") == 0
    again = other.complete(request | {"sampling_params": {"max_new_tokens": 2, "ignore_eos": True}}, "/generate")
    assert [reply["meta_info"]["finish_reason"]["type"] for reply in again] == ["length"] * 3


def test_a_pause_holds_on_every_router_and_on_one_that_starts_during_it(cluster):
    other = start_router(cluster)
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(other.complete, body(20, max_tokens=500))
        until(lambda: cluster.metric("num_requests_running", "decode"))
        cluster.complete({}, "/pause_generation")
        assert running.result()["choices"][0]["finish_reason"] == "abort"
        late = start_router(cluster, open_admin_routes=True)
        assert [api.http.get("/server_info").json()["paused"] for api in (cluster, other, late)] == [True] * 3
        late.complete({}, "/continue_generation")
    assert [api.http.get("/server_info").json()["paused"] for api in (cluster, other, late)] == [False] * 3
