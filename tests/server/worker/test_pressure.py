"""Small pools: retraction, the host tier, and requests that leave at every stage."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import tiny
from tests.support.deploy import Cluster, body, join, until

POOL = 160


@pytest.fixture(scope="module")
def small(tmp_path_factory, checkpoints):
    options = {"max_total_tokens": POOL, "chunked_prefill_size": 16}
    with Cluster(tmp_path_factory.mktemp("small"), checkpoints["deepseek"], **options) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def healthy_again(small):
    yield
    small.prefill.set()
    small.decode.set()


def crowd(cluster, salt):
    """Four requests that fit the pool at first, and then outgrow it."""
    cluster.decode.set(**cluster.decode.rules | {"step_delay": 0.005})
    requests = [body(tiny.prompt(25 + n), 90, cache_salt=salt) for n in range(4)]
    replies = cluster.together(requests)
    assert sum(reply["stats"]["retractions"] for reply in replies) > 0
    return requests, replies


def test_retracted_requests_come_back_whole_and_their_pages_can_be_shared(small, reference):
    before = small.metric("host_hits_total", "decode")
    requests, replies = crowd(small, "retracted")
    reference.check(small, requests, replies)
    assert small.metric("host_hits_total", "decode") > before
    assert [reply["stats"]["transferred_tokens"] for reply in replies] == [24, 25, 26, 27]
    longer = [r["prompt"] + reply["choices"][0]["token_ids"] for r, reply in zip(requests, replies, strict=True)]
    sharers = reference.check(small, [body(prompt, cache_salt="retracted") for prompt in longer])
    assert all(reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= 112 for reply in sharers)


def test_a_host_tier_that_lost_index_keys_would_be_noticed(small, reference):
    small.decode.set(blank_in_host="target.1.index")
    assert "logprobs" in reference.differences(small, *crowd(small, "blanked"))


@pytest.mark.parametrize("options", [{"hicache_size": 0}, {"disable_radix_cache": True}], ids=str)
def test_retraction_without_a_host_tier_or_a_prefix_cache(deploy, reference, options):
    cluster = deploy(max_total_tokens=POOL, **options)
    replies = reference.check(cluster, *crowd(cluster, ""))
    prefilled_again = sum(reply["stats"]["transferred_tokens"] for reply in replies) > 24 + 25 + 26 + 27
    assert prefilled_again == ("hicache_size" in options)


def test_many_requests_that_each_need_most_of_the_pool_all_finish(small, reference):
    reference.check(small, [body(tiny.prompt(84, n), 12) for n in range(64)])


def test_a_request_that_can_never_fit_is_refused_and_one_that_just_fits_is_not(small, reference):
    response = small.http.post("/v1/completions", json=body(POOL - 5, 6))
    assert (response.status_code, response.json()["error"]["code"]) == (400, "context_length_exceeded")
    reference.check(small, [body(POOL - 5, 5)])


def test_requests_that_reach_the_workers_in_opposite_orders(deploy, reference):
    """Two pools of one request feed a third. Whichever grant comes second waits, and no timeout fires."""
    cluster = deploy(decode=[{}, {}], max_total_tokens=104)
    cluster.prefill.set(write_delay=0.1)
    reference.check(cluster, [body(tiny.prompt(90, n), 10) for n in range(8)])
    assert cluster.metric("kv_transfer_failures_total") == 0


def test_no_page_is_evicted_while_it_is_being_sent(deploy, reference):
    cluster = deploy(prefill=[{"max_total_tokens": 64, "chunked_prefill_size": 8}])
    cluster.prefill.set(write_delay=0.03)
    reference.check(cluster, [body(tiny.prompt(20 + n)) for n in range(24)])
    assert cluster.metric("kv_checksum_failures_total") == 0
    reference.check(cluster, [body(100)])  # too long for that prefill worker, which is counted
    assert cluster.metric("prefill_unavailable_total") == 1


@pytest.mark.parametrize("stage", ["queued", "prefilling", "writing", "first step", "decoding", "not streamed"])
def test_a_disconnect_frees_the_pages_on_both_workers(small, reference, stage):
    request, generated = body(100, 60, cache_salt=stage), small.metric("generation_tokens_total")
    small.decode.set(step_delay=0.05, hold_steps=stage in ("queued", "first step"))
    small.prefill.set(step_delay=0.1 * (stage == "prefilling"), hold_writes=stage == "writing")
    if stage == "not streamed":
        with pytest.raises(Exception, match="timed out"):
            small.http.post("/v1/completions", json=request, timeout=0.5)
    else:
        with small.stream(request) as events:
            if stage == "queued":
                with small.stream(body(100, cache_salt="behind")):
                    small.decode.wait_at("hold_steps")
                    until(lambda: small.metric("num_requests_waiting", "decode"))
            elif stage == "prefilling":
                until(lambda: small.metric("kv_pages_held", "prefill"))
                time.sleep(0.15)
            elif stage == "decoding":
                next(events)
            else:
                small.prefill.wait_at("hold_writes") if stage == "writing" else small.decode.wait_at("hold_steps")
    until(lambda: not any(worker["running"] for worker in small.workers()))
    small.prefill.set()
    small.decode.set()
    small.wait_clean()
    assert small.metric("generation_tokens_total") - generated < 60
    reference.check(small, [body(70, cache_salt="other traffic"), request])


def test_a_late_write_cannot_land_in_another_requests_pages(small, reference):
    small.prefill.set(hold_writes=True)
    with small.stream(body(100, cache_salt="late")):
        small.prefill.wait_at("hold_writes")
    until(lambda: small.metric("kv_pages_quarantined", "decode") == 13)
    other = body(tiny.prompt(100, 1))
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(small.complete, other)
        until(lambda: small.metric("num_requests_waiting", "decode"))
        assert small.metric("kv_pages_held", "decode") == 13
        small.prefill.set()
        reference.check(small, [other], [waiting.result()])


def test_a_full_queue_answers_429(deploy, reference):
    cluster = deploy(prefill=(), max_running_requests=1, router={"max_queued_requests": 1})
    cluster.decode.set(hold_steps=True)
    requests = [body(10), body(11)]
    with cluster.stream(requests[0]) as first, cluster.stream(requests[1]) as second:
        refused = cluster.http.post("/v1/completions", json=body(12))
        cluster.decode.set()
        reference.check(cluster, requests, [join(list(first)), join(list(second))])
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    reference.check(cluster, [body(12)])
