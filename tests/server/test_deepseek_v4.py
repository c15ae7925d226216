"""DeepSeek-V4 on real processes, with its real window and ratios: tokens, logprobs, drafts and page bytes."""

import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

from kvbaton.tools.clients.client import Client
from kvbaton.tools.clients.verify import verify
from tests.support.deploy import Cluster, Served, body, join, until
from tests.support.oracle import oracle, token_logprobs
from tests.support.turns import check_second_turn

PAGES = {"page_size": 256, "max_total_tokens": 16384, "speculative_num_steps": 6}
DSPARK = {"page_size": 32, "speculative_num_steps": 5}


@pytest.fixture(scope="module")
def colocated(references):
    return references("v4", **PAGES)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, checkpoints):
    """Its workers differ in their draft depths, which in SGLang #38819 made their rings differ."""
    prefill = {"speculative_algorithm": "none", "chunked_prefill_size": 150}
    with Cluster(tmp_path_factory.mktemp("v4"), checkpoints["v4"], prefill=[prefill], **PAGES) as pair:
        yield pair


def check_death(cluster, reference, request):
    """The prompt has one whole page, which the new worker takes from the store."""
    with cluster.stream(request) as events:
        start = list(islice(events, 3))
        cluster.decode.signal(signal.SIGKILL)
        cluster.decode.start()
        reply = join(start + list(events))
    reference.check(cluster, [request], [reply])
    assert reply["stats"]["migrations"] == 1
    assert cluster.metric("store_hits_total", "decode") == 1


def test_a_hand_off_around_every_edge(cluster, colocated, checkpoints):
    """In TensorRT-LLM #18554 and vLLM #43996, drafts that crossed a block's edge lost a block of the window."""
    lengths = [edge + offset for edge in (8, 128, 256) for offset in range(-7, 3)] + [384, 385, 512, 513, 514]
    requests = [body(n, 9, temperature=n % 2 * 0.7, cache_salt=str(n)) for n in lengths]
    replies = colocated.check(cluster, requests)
    assert [reply["stats"]["transferred_tokens"] for reply in replies] == [n - 1 for n in lengths]
    assert 0 < sum(r["stats"]["accepted_tokens"] for r in replies) < sum(r["stats"]["drafted_tokens"] for r in replies)
    assert cluster.metric("prefill_tokens_total", "decode") == 0 and "transport ucx" in cluster.decode.log()
    model = oracle(checkpoints["v4"])
    for request, reply in list(zip(requests, replies, strict=True))[2::5]:
        (choice,), length = reply["choices"], len(request["prompt"])
        expected = token_logprobs(model, request["prompt"] + choice["token_ids"])[length - 1 :]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "field", ["mtp.0.window.latent", "layers.0.window.rope", "layers.2.snapshots", "layers.3.index_snapshots"]
)
def test_state_that_stayed_behind_would_be_noticed(cluster, colocated, field):
    """SGLang #30461 never sent the MTP layer's window, which no token or logprob shows."""
    cluster.prefill.set(damage=f"target.{field}")
    requests = [body(250, 30, cache_salt=field)]
    differences = colocated.differences(cluster, requests, cluster.together(requests))
    cluster.prefill.set()
    assert "drafts or pages" in differences
    assert ("logprobs" in differences) == ("mtp" not in field)


def test_a_second_turn_hits_the_pages_that_decode_wrote(cluster, colocated):
    """The prefill worker goes on from rings that drafts have passed through."""
    reply = check_second_turn(cluster, colocated, length=240, answer_length=30)
    assert (reply["stats"]["fetched_tokens"], reply["stats"]["transferred_tokens"]) == (256, 274 - 256)


def test_verify(cluster):
    assert verify(Client(cluster.url))


@pytest.mark.parametrize("cache_dtype", [pytest.param("bfloat16", marks=pytest.mark.slow), "fp8_e4m3"])
def test_retraction_the_host_tier_the_store_and_a_death(deploy, references, tmp_path, cache_dtype):
    """SGLang #33385 crashed on retraction, and in #33656 the host tier put the window's rows in the wrong places."""
    options = PAGES | {"kv_cache_dtype": cache_dtype}
    reference = references("v4", **options)
    cluster = deploy("v4", **options | {"max_total_tokens": 3 * 256, "hicache_storage": tmp_path})
    cluster.decode.set(hold_steps=True)  # until two are running, which cannot both grow to a second page
    requests, answers = [body(225, 60, temperature=1), body(254, 200, temperature=1)], []  # the later grows first
    with ThreadPoolExecutor(2) as threads:
        for request in requests:
            answers.append(threads.submit(cluster.complete, request))
            until(lambda: cluster.metric("num_requests_running", "decode") == len(answers))
        cluster.decode.set(step_delay=0.02)
    replies = reference.check(cluster, requests, [answer.result() for answer in answers])
    assert sum(reply["stats"]["retractions"] for reply in replies) > 0
    assert cluster.metric("host_hits_total", "decode") > 0

    check_death(cluster, reference, body(300, 60))


def test_dsparks_drafts_survive_a_hand_off_from_stages_that_do_not_draft(deploy, references):
    """In SGLang #37175 and #33043, stages paired the wrong layers, and draft state broke the transfer."""
    reference = references("v4 dspark", **DSPARK)
    cluster = deploy("v4 dspark", prefill=(), **DSPARK)
    cluster.wait_for(*cluster.add_ranks("prefill", pp_size=2, speculative_algorithm="none").leaders)
    lengths = [edge + offset for edge in (11, 19, 32) for offset in range(-5, 3)]  # the window, the ring and the page
    replies = reference.check(cluster, [body(n, 9, temperature=n % 2 * 0.7, cache_salt=str(n)) for n in set(lengths)])
    assert 0 < sum(r["stats"]["accepted_tokens"] for r in replies) < sum(r["stats"]["drafted_tokens"] for r in replies)
    assert cluster.metric("prefill_tokens_total", "decode") == 0
    check_second_turn(cluster, reference, length=25, answer_length=20)


@pytest.mark.parametrize("variant", ["v4 dspark", pytest.param("v41 dspark", marks=pytest.mark.slow)])
def test_dsparks_drafts_survive_the_store_and_a_death_and_lost_keys_show(deploy, references, tmp_path, variant):
    """In SGLang #32422, acceptance decayed after a hand-off, while the text stayed right."""
    reference = references(variant, **DSPARK)
    cluster = deploy(variant, **DSPARK, hicache_storage=tmp_path)
    cluster.decode.set(step_delay=0.02)
    check_death(cluster, reference, body(40, 120))

    cluster.prefill.set(damage="target.mtp.2.window.latent")
    requests = [body(30, 30, cache_salt="damaged")]
    differences = reference.differences(cluster, requests, cluster.together(requests))
    assert "drafts or pages" in differences and "logprobs" not in differences


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["v4 dspark", "v41 dspark"])
def test_dsparks_drafts_on_two_ranks_are_those_of_two_slices(deploy, references, variant):
    cluster = deploy(variant, prefill=[{"tp_slices": 2}], decode=[{"tp_size": 2}], **DSPARK)
    replies = references(variant, tp_slices=2, **DSPARK).check(cluster, [body(n, 12) for n in (2, 31)])
    assert all(reply["stats"]["accepted_tokens"] for reply in replies)


def test_two_ranks_give_the_bits_of_two_slices_and_each_copies_a_shared_page(deploy, references):
    reference = references("v4", tp_slices=2, **PAGES)
    cluster = deploy("v4", prefill=[{"tp_slices": 2}], decode=[{"tp_size": 2}], **PAGES)
    reference.check(cluster, [body(n, 5) for n in (2, 255)])
    request = body(140, 3, n=3)
    reply = cluster.complete(request)
    assert reply["choices"] == reference.complete(request)["choices"]
    assert reply["stats"]["transferred_tokens"] == 139
    check_second_turn(cluster, reference, length=250, answer_length=10)


def test_with_no_flags_a_page_is_2048_tokens_and_eight_choices_share_one_prompt(checkpoints, colocated, tmp_path):
    with Served(tmp_path, f"--model-path={checkpoints['v4']}", "--threads=1", forked=True) as server:
        assert server.http.get("/workers").json()["fingerprint"]["page_size"] == "2048"
        for length in 300, 2047:
            request, computed = body(length, 4, n=8, cache_salt=str(length)), server.metric("prefill_tokens_total")
            reply = server.complete(request)
            assert reply["choices"] == colocated.complete(request)["choices"]
            assert (
                reply["stats"]["transferred_tokens"] == server.metric("prefill_tokens_total") - computed == length - 1
            )
