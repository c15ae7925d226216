"""Real prefill and decode processes against a colocated one: tokens, logprobs, drafts and page bytes."""

import pytest

from tests.support import tiny
from tests.support.deploy import body, join, until
from tests.support.turns import check_second_turn

MTP_INDEX = "target.3.index"


def every_length():
    """Across three page edges, greedy and sampled. A salt of its own keeps each one cold."""
    return [body(n, 7, temperature=n % 2 * 0.7, cache_salt=str(n)) for n in range(1, 36)]


@pytest.mark.parametrize("depth", [1, 4])
def test_every_prompt_length_over_ucx(deploy, references, depth):
    options = {"speculative_num_steps": depth}
    cluster, requests = deploy(**options), every_length()
    replies = references(**options).check(cluster, requests)
    assert [reply["stats"]["transferred_tokens"] for reply in replies] == list(range(35))
    assert 0 < sum(r["stats"]["accepted_tokens"] for r in replies) < sum(r["stats"]["drafted_tokens"] for r in replies)
    assert cluster.metric("prefill_tokens_total", "decode") == 0
    assert "transport ucx" in cluster.decode.log()


def test_ucx_warns_when_it_sends_pages_over_tcp(deploy, pair):
    cluster = deploy(prefill=[{"rules": {"environment": {"UCX_TLS": "tcp"}}}])
    for each in (cluster, pair):
        assert each.complete(body(30, cache_salt="route"))["stats"]["transferred_tokens"] == 29
        until(lambda each=each: "UCX sends pages over" in each.prefill.log())
    assert "over TCP (tcp/lo)" in cluster.prefill.log()
    assert "over TCP" not in pair.prefill.log()


def test_glm_over_tcp_with_other_chunks_threads_and_free_lists(deploy, references):
    prefill = {"chunked_prefill_size": 5, "max_total_tokens": 120, "threads": 2, "speculative_algorithm": "none"}
    cluster = deploy("glm", prefill=[prefill], disaggregation_transfer_backend="tcp")
    references("glm").check(cluster, [*every_length(), body([5, 6, 7] * 16), body(110)])
    check_second_turn(cluster, references("glm"))
    assert "transport tcp" in cluster.decode.log()


def test_speculation_off_gives_the_same_answers(pair, references):
    references(speculative_algorithm="none").check(pair, every_length(), drafts=False)


def test_a_repetitive_prompt_alone_and_in_a_batch(pair, reference):
    reference.check(pair, [body([9] * 48, cache_salt="alone")])
    reference.check(pair, [body([9] * 48, cache_salt=str(n)) for n in range(4)] + [body(n) for n in (50, 60)])


def test_a_prefix_warm_on_either_worker_or_both(deploy, reference):
    """Only what decode lacks travels, and `cached_tokens` is the deeper of the two caches."""
    cluster, prompt = deploy(decode=[{"local_prefill_threshold": 8}]), tiny.prompt(60)

    def warm_decode(salt, on_decode):
        for length in range(9, on_decode + 2, 8):  # a page at a time, so decode computes it itself
            cluster.complete(body(prompt[:length], 1, cache_salt=salt))

    depths = {
        "prefill": (32, 0),
        "decode": (0, 32),
        "both": (32, 32),
        "prefill more": (40, 16),
        "decode more": (16, 40),
    }
    for salt, (on_prefill, _) in depths.items():
        cluster.complete(body(prompt[: on_prefill + 1], 1, cache_salt=salt))
    cluster.decode.kill()
    cluster.decode.start()
    cluster.wait_for(cluster.decode)
    for salt, (on_prefill, on_decode) in depths.items():
        warm_decode(salt, on_decode)
        (reply,) = reference.check(cluster, [body(prompt, cache_salt=salt)])
        assert reply["stats"]["transferred_tokens"] == 59 - on_decode
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == max(on_prefill, on_decode)


def test_a_second_turn_transfers_only_its_new_pages(pair, reference):
    first = body(45, 20, cache_salt="turns")
    conversation = first["prompt"] + pair.complete(first)["choices"][0]["token_ids"] + tiny.prompt(20)
    before = pair.metric("kv_transfer_bytes_total")
    (reply,) = reference.check(pair, [body(conversation, cache_salt="turns")])
    assert reply["stats"]["transferred_tokens"] == 84 - 64
    moved = pair.metric("kv_transfer_bytes_total") - before
    pair.complete(body(9, cache_salt="one page"))
    assert moved == 3 * (pair.metric("kv_transfer_bytes_total") - before - moved)


@pytest.mark.parametrize("length", [201, 204, 6])
def test_the_choices_of_a_request_compute_and_transfer_its_prompt_once(pair, reference, length):
    """Whether it ends on a page's edge, inside a page, or inside its first."""
    request, computed = body(length, n=8, cache_salt="choices"), pair.metric("prefill_tokens_total")
    reply = pair.complete(request)
    assert reply["choices"] == reference.complete(request)["choices"]
    assert reply["stats"]["transferred_tokens"] == pair.metric("prefill_tokens_total") - computed == length - 1


def test_a_short_request_does_not_wait_for_a_long_prompt(pair, reference):
    pair.prefill.set(step_delay=0.2)  # so that the long one would take 25 s
    computed = pair.metric("prefill_tokens_total")
    with pair.stream(body(2000, cache_salt="long")):
        until(lambda: pair.metric("prefill_tokens_total") > computed)
        request = body(3, cache_salt="short")
        reply = pair.complete(request)
        assert pair.metric("prefill_tokens_total") - computed < 1000
    pair.prefill.set()
    reference.check(pair, [request], [reply])


def test_pages_travel_while_later_chunks_are_computed(pair):
    pair.prefill.set(step_delay=0.2)
    before = pair.metric("kv_transfer_bytes_total")
    with pair.stream(body(100, cache_salt="pipeline")) as events:
        seen = {pair.metric("kv_transfer_bytes_total") - before}
        while len(seen) < 3 and not pair.metric("num_requests_running", "decode"):
            seen.add(pair.metric("kv_transfer_bytes_total") - before)
        assert join(list(events))["stats"]["transferred_tokens"] == 99
    pair.prefill.set()
    assert len(seen) == 3


@pytest.mark.parametrize("algorithm", ["ngram", "standalone"])
def test_each_drafter_disaggregated_retracted_and_from_the_store(deploy, references, checkpoints, tmp_path, algorithm):
    options = {"speculative_algorithm": algorithm}
    options |= {"speculative_draft_model_path": checkpoints["small"]} if algorithm == "standalone" else {}
    reference, cluster = references(**options), deploy(max_total_tokens=160, hicache_storage=tmp_path, **options)
    cluster.decode.set(step_delay=0.01)
    replies = reference.check(cluster, [body(tiny.prompt(30, n), 80, temperature=0) for n in range(4)])
    assert sum(reply["stats"]["retractions"] for reply in replies) > 0
    assert sum(reply["stats"]["accepted_tokens"] for reply in replies) > 0
    fresh = deploy(prefill=(), hicache_storage=tmp_path, **options)
    reference.check(fresh, [body(tiny.prompt(30, 0), 20)])
    assert fresh.metric("store_hits_total") == 3
    if algorithm == "standalone":  # this test can fail: the draft model's cache is not prepared
        cluster.prefill.set(damage="draft.0.latent")
        requests = [body(40)]
        assert "drafts or pages" in reference.differences(cluster, requests, cluster.together(requests))


@pytest.mark.parametrize("rules", [{"omit": MTP_INDEX}, {"shift": True}, {"flip_write": 2}], ids=str)
def test_a_damaged_transfer_is_noticed_and_recomputed(pair, reference, rules):
    """So the tests above, which allow no recomputation, would fail."""
    before = pair.metric("kv_checksum_failures_total")
    pair.prefill.set(**rules)
    reference.check(pair, [body(49, cache_salt=str(rules))], recomputed=True)
    pair.prefill.set()
    assert pair.metric("kv_checksum_failures_total") == before + 1


def test_wrong_draft_state_hides_from_the_text_but_not_from_these_tests(pair, reference):
    pair.prefill.set(damage=MTP_INDEX)
    requests = [body(49, cache_salt="damaged")]
    differences = reference.differences(pair, requests, pair.together(requests))
    pair.prefill.set()
    assert "drafts or pages" in differences
    assert not differences & {"token_ids", "logprobs"}
