"""A conversation's next turn on real processes, where pages are large: it goes on from where the last one ended."""

import pytest

from tests.support import tiny
from tests.support.deploy import Cluster, body
from tests.support.turns import MOST_EXTRA_TOKENS, cached, next_turn

OPTIONS = {"page_size": 64, "speculative_num_steps": 6, "tp_slices": 2}


@pytest.fixture(scope="module", params=["v4 short"])
def variant(request):
    return request.param


@pytest.fixture(scope="module")
def colocated(references, variant):
    return references(variant, **OPTIONS)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, checkpoints, variant):
    """The prefill worker has two stages, and the decode worker two tensor-parallel ranks."""
    with Cluster(tmp_path_factory.mktemp("ends"), checkpoints[variant], prefill=(), decode=(), **OPTIONS) as pair:
        workers = [pair.add_ranks("prefill", pp_size=2, chunked_prefill_size=25), pair.add_ranks("decode", tp_size=2)]
        pair.wait_for(*(worker[0] for worker in workers))
        yield pair


def take_turn(cluster, colocated, turn, num_shared):
    """Checks the turn's bits, and that no worker computes much of what it shares with the turn before."""
    before = cluster.metric("prefill_tokens_total")
    (reply,) = colocated.check(cluster, [turn], pages=False)
    num_computed = cluster.metric("prefill_tokens_total") - before
    assert num_computed == len(turn["prompt"]) - 1 - cached(reply)
    assert num_shared - MOST_EXTRA_TOKENS <= cached(reply) < num_shared
    return reply


@pytest.mark.parametrize("length", [10, 45, 70, 130])
def test_each_turn_goes_on_from_the_answers_end_which_prefill_fetches(cluster, colocated, length):
    turn = body(length, 40, cache_salt=f"answer {length}")
    reply = cluster.complete(turn)
    for num_new in 12, 3:
        turn = next_turn(turn, reply, num_new, max_tokens=30)
        reply = take_turn(cluster, colocated, turn, reply["usage"]["total_tokens"])
        assert reply["stats"]["fetched_tokens"] > 0


@pytest.mark.parametrize("length", [40, 68, 100])
def test_a_turn_without_the_reasoning_goes_on_from_before_the_prompts_cue(cluster, colocated, length):
    first = body(length, 30, cache_salt=f"prompt {length}")
    cluster.complete(first)
    turn = body(first["prompt"][:-8] + tiny.prompt(25), cache_salt=first["cache_salt"])
    assert take_turn(cluster, colocated, turn, num_shared=length)["stats"]["fetched_tokens"] == 0
    assert cached(cluster.complete(turn | {"cache_salt": "another"})) == 0


def test_an_end_is_found_in_the_host_tier_and_by_another_worker(deploy, colocated, variant):
    cluster = deploy(variant, prefill=(), **OPTIONS, max_total_tokens=3 * 64)
    first = body(20, 20, cache_salt="")
    first_reply = cluster.complete(first)
    cluster.together([body(tiny.prompt(30, seed), 20) for seed in range(4)], width=1)
    turn = next_turn(first, first_reply, 2, max_tokens=3)
    assert take_turn(cluster, colocated, turn, num_shared=40)["stats"]["host_tier_tokens"] >= 32

    cluster.wait_for(cluster.add("prefill"))
    reply = take_turn(cluster, colocated, next_turn(first, first_reply, 9), num_shared=40)
    assert reply["stats"]["fetched_tokens"] >= 32 and cluster.metric("kv_ends_kept_total") > 5
