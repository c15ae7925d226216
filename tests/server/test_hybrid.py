"""Recurrent layers on real processes, whose free pages hold NaN: tokens, logprobs, drafts and page bytes."""

import pytest

from tests.support import tiny_hybrid
from tests.support.deploy import Cluster, body
from tests.support.recoveries import check_death, check_retraction
from tests.support.turns import check_second_turn

PAGE = 32
FIRST, *OTHERS = tiny_hybrid.VARIANTS
# Hand-offs, tiers and stores see only bytes, so one family shows that they move a state. The others follow in the soak.
first_family = pytest.mark.parametrize(
    "variant", [FIRST, *(pytest.param(other, marks=pytest.mark.slow) for other in OTHERS)], scope="module"
)
every_family = pytest.mark.parametrize("variant", tiny_hybrid.VARIANTS, scope="module")


@pytest.fixture(scope="module")
def flags(checkpoints, variant):
    """Every deployment has two slices, so that one reference serves all the degrees."""
    own = {"page_size": PAGE, "speculative_num_steps": 7, "tp_slices": 2}
    return own | tiny_hybrid.drafter(variant, checkpoints)


@pytest.fixture(scope="module")
def colocated(references, variant, flags):
    return references(variant, **flags)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, checkpoints, variant, flags):
    prefill = {"speculative_num_steps": 0, "chunked_prefill_size": 21}
    with Cluster(tmp_path_factory.mktemp("hybrid"), checkpoints[variant], prefill=[prefill], **flags) as pair:
        yield pair


@every_family
def test_a_hand_off_around_a_pages_edge(cluster, colocated, checkpoints, variant):
    """vLLM #37310 folded a prompt's last token twice. Each request joins a batch that is drafting, as in #55178."""
    lengths = [1, 2, 3, 4, 5, *range(PAGE - 1, PAGE + 10), 3 * PAGE]
    requests = [body(n, 12, temperature=n % 2 * 0.7, cache_salt=str(n)) for n in lengths]
    replies = colocated.check(cluster, requests)
    assert [reply["stats"]["transferred_tokens"] for reply in replies] == [n - 1 for n in lengths]
    assert 0 < sum(r["stats"]["accepted_tokens"] for r in replies) < sum(r["stats"]["drafted_tokens"] for r in replies)
    assert cluster.metric("prefill_tokens_total", "decode") == 0 and "transport ucx" in cluster.decode.log()
    for request, reply in list(zip(requests, replies, strict=True))[::8]:
        (choice,), length = reply["choices"], len(request["prompt"])
        tokens = request["prompt"] + choice["token_ids"]
        expected = tiny_hybrid.VARIANTS[variant].token_logprobs(checkpoints[variant], tokens)[length - 1 :]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-4)


@every_family
@pytest.mark.parametrize("field", ["0.state.1", "0.qkvb.0", "0.forget.0"])
def test_state_that_stayed_behind_would_be_noticed(cluster, colocated, variant, field):
    """ATOM #2154 left the state out of the hand-off. The text was fluent, and a benchmark missed it."""
    cluster.prefill.set(damage=f"target.{field}")
    requests = [body(PAGE + 12, 4, cache_salt=field)]
    differences = colocated.differences(cluster, requests, cluster.together(requests))
    cluster.prefill.set()
    assert "logprobs" in differences


@every_family
def test_choices_and_a_second_turn(cluster, colocated, variant):
    """Each choice gets a copy of the prompt's last page. The second turn goes on from pages that decode wrote."""
    request = body(PAGE + 5, 10, n=3)
    reply = cluster.complete(request)
    assert reply["choices"] == colocated.complete(request)["choices"]
    assert reply["stats"]["transferred_tokens"] == PAGE + 4
    check_second_turn(cluster, colocated, length=PAGE - 5, answer_length=12)


@first_family
def test_retraction_the_host_tier_the_store_and_a_death(deploy, colocated, variant, flags, tmp_path):
    cluster = deploy(variant, **flags, max_total_tokens=4 * PAGE, hicache_storage=tmp_path)
    check_retraction(cluster, colocated, [body(10, 70, temperature=1), body(20, 70, temperature=1)])
    check_death(cluster, colocated, body(PAGE + 9, 60))


@pytest.mark.parametrize(
    ("prefill", "decode"),
    [
        pytest.param({"pp_size": 2}, {"tp_size": 2}, id="stages to ranks"),
        pytest.param({"tp_size": 2}, {"dp_size": 2}, id="ranks to groups", marks=pytest.mark.slow),
        pytest.param({"tp_size": 2}, {"pp_size": 3}, id="ranks to stages", marks=pytest.mark.slow),
    ],
)
@first_family
def test_a_hand_off_at_unequal_degrees(deploy, colocated, variant, flags, prefill, decode):
    """SGLang #37175 paired the wrong layers of stages, and in #33043 drafting on one side broke the transfer."""
    cluster = deploy(variant, prefill=(), decode=(), **flags)
    workers = [cluster.add_ranks("prefill", speculative_num_steps=0, **prefill), cluster.add_ranks("decode", **decode)]
    cluster.wait_for(*(ranks[0] for ranks in workers))
    replies = colocated.check(cluster, [body(n, 12) for n in (2, PAGE - 1, 2 * PAGE + 2)], pages=False)
    assert all(reply["stats"]["transferred_tokens"] for reply in replies)
    request = body(PAGE + 5, 5, n=2)
    assert cluster.complete(request)["choices"] == colocated.complete(request)["choices"]
    check_second_turn(cluster, colocated, length=PAGE - 5, answer_length=12, pages=False)
