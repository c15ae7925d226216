"""A conversation's next turn on real processes, where pages are large: it goes on from where the last one ended."""

import pytest

from kvbaton.engine.config import EngineConfig
from kvbaton.engine.options import EngineOptions
from tests.support import tiny, tiny_hybrid
from tests.support.deploy import Cluster, body, until
from tests.support.turns import MOST_EXTRA_TOKENS, cached, next_turn

PAGE = 64
# Each has the variant, and the sizes of the prefill and the decode worker.
DEPLOYMENTS = [
    ("v4 short", {}, {}),
    ("kimi linear", {"pp_size": 2}, {"tp_size": 2}),
    pytest.param(("v4 short", {"pp_size": 2}, {"tp_size": 2}), marks=pytest.mark.slow),
    pytest.param(("v4 dspark", {"tp_size": 2}, {"pp_size": 2}), marks=pytest.mark.slow),
    pytest.param(("v41", {}, {"tp_size": 2}), marks=pytest.mark.slow),
    *(
        pytest.param((variant, {"tp_size": 2, "pp_size": 2}, {"dp_size": 2}), marks=pytest.mark.slow)
        for variant in tiny_hybrid.VARIANTS
    ),
]


def flags_of(variant, checkpoints):
    drafter = tiny_hybrid.drafter(variant, checkpoints) if variant in tiny_hybrid.VARIANTS else {}
    return {"page_size": PAGE, "speculative_num_steps": 5, "tp_slices": 2} | drafter


@pytest.fixture(scope="module", params=DEPLOYMENTS, ids=str)
def deployment(request):
    return request.param


@pytest.fixture(scope="module")
def colocated(references, checkpoints, deployment):
    return references(deployment[0], **flags_of(deployment[0], checkpoints))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, checkpoints, deployment):
    variant, prefill, decode = deployment
    flags = flags_of(variant, checkpoints)
    with Cluster(tmp_path_factory.mktemp("ends"), checkpoints[variant], prefill=(), decode=(), **flags) as pair:
        workers = [pair.add_ranks("prefill", chunked_prefill_size=25, **prefill), pair.add_ranks("decode", **decode)]
        pair.wait_for(*(leader for worker in workers for leader in worker.leaders))
        yield pair


def take_turn(cluster, colocated, turn, num_shared):
    """Checks the turn's bits, and that no worker computes much of what it shares with the turn before."""
    before = cluster.metric("prefill_tokens_total")
    (reply,) = colocated.check(cluster, [turn], pages=False)
    num_computed = cluster.metric("prefill_tokens_total") - before
    assert num_computed == len(turn["prompt"]) - 1 - cached(reply)
    assert num_shared - MOST_EXTRA_TOKENS <= cached(reply) < num_shared
    return reply


@pytest.mark.parametrize("length", [10, 50])
def test_each_turn_goes_on_from_the_answers_end_which_prefill_fetches(cluster, colocated, length):
    turn = body(length, 24, cache_salt=f"answer {length}")
    reply = cluster.complete(turn)
    num_fetched = 0
    for num_new in 12, 3:
        turn = next_turn(turn, reply, num_new, max_tokens=20)
        reply = take_turn(cluster, colocated, turn, reply["usage"]["total_tokens"])
        num_fetched += reply["stats"]["fetched_tokens"]
    assert num_fetched % PAGE


@pytest.mark.parametrize("length", [68, 100])
def test_a_turn_without_the_reasoning_goes_on_from_before_the_prompts_cue(cluster, colocated, length):
    first = body(length, 4, cache_salt=f"prompt {length}")
    cluster.complete(first)
    turn = body(first["prompt"][:-8] + tiny.prompt(25), cache_salt=first["cache_salt"])
    assert take_turn(cluster, colocated, turn, num_shared=length)["stats"]["fetched_tokens"] == 0
    assert cached(cluster.complete(turn | {"cache_salt": "another"})) == 0


def test_a_rank_holds_only_its_own_heads_state_and_the_ranks_cover_a_page_of_one_layout(checkpoints):
    whole = EngineConfig(EngineOptions(checkpoints["kimi linear"], tp_slices=2)).layout
    config = EngineConfig(EngineOptions(checkpoints["kimi linear"], tp_size=2, pp_size=3))
    assert config.layout.offsets == whole.offsets
    held = {(stage, rank): config.layout.bytes_of(stage, rank) for stage in config.stages for rank in range(2)}
    for field, offset in whole.offsets.items():
        ranks = [int(field.name[-1])] if field.sharded else [0, 1]
        expected = [(stage, rank) for stage in config.stages for rank in ranks if stage.has(field.layer)]
        assert [place for place in held if offset in held[place]] == expected
    parts = {part for each in held.values() for part in each.ranges}
    assert sum(map(len, parts)) == whole.page_bytes


def test_ranks_gather_their_heads_state_for_the_host_tier_and_the_store(deploy, references, checkpoints, tmp_path):
    """An end comes back from the host tier, for its own worker and for another. Stored pages are one rank's."""
    flags = flags_of("kimi linear", checkpoints)
    colocated = references("kimi linear", **flags)
    cluster = deploy(
        "kimi linear", prefill=(), decode=(), router={"open_admin_routes": True}, **flags, max_total_tokens=3 * PAGE
    )
    cluster.wait_for(*cluster.add_ranks("decode", tp_size=2, hicache_storage=tmp_path).leaders)
    first = body(20, 20, cache_salt="")
    first_reply = cluster.complete(first)

    def evict_and_go_on(num_new):
        cluster.complete(body(2 * PAGE + num_new, 1))
        return take_turn(cluster, colocated, next_turn(first, first_reply, num_new, 3), num_shared=40)["stats"]

    assert evict_and_go_on(2)["host_tier_tokens"] >= 32
    until(lambda: cluster.metric("store_writes_total") == 2)
    cluster.wait_for(cluster.add("prefill", hicache_storage=tmp_path))
    assert evict_and_go_on(9)["fetched_tokens"] >= 32

    until(lambda: cluster.metric("store_writes_total") == 4)  # the ranks stored two pages, and the prefill worker two
    assert cluster.http.post("/flush_cache").status_code == 200
    replies = colocated.check(cluster, [body(2 * PAGE + num_new, 3) for num_new in (2, 9)], pages=False)
    assert [cached(reply) for reply in replies] == [2 * PAGE] * 2
    assert cluster.metric("store_hits_total", "decode") == cluster.metric("store_hits_total", "prefill") == 4
