"""DeepSeek-V4.1 on real processes: tokens, logprobs and page bytes."""

import pytest

from kvbaton.tools.clients.client import Client
from kvbaton.tools.clients.verify import verify
from tests.support.deploy import Cluster, body
from tests.support.plain_v41 import PlainV41
from tests.support.recoveries import check_death, check_retraction
from tests.support.turns import check_second_turn

PAGES = {"page_size": 32, "max_total_tokens": 8192}
EDGES = [edge + offset for edge in (4, 11, 20, 32, 64) for offset in range(-2, 3)]


@pytest.fixture(scope="module")
def colocated(references):
    return references("v41", **PAGES)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, checkpoints):
    """Its prefill worker's second stage starts at a source, and has Engram."""
    prefill = {"pp_size": 2, "chunked_prefill_size": 13}
    with Cluster(tmp_path_factory.mktemp("v41"), checkpoints["v41"], prefill=[prefill], **PAGES) as pair:
        yield pair


def test_a_hand_off_from_stages_around_every_edge(cluster, colocated, checkpoints):
    requests = [body(n, 5, temperature=n % 2 * 0.7, cache_salt=str(n)) for n in EDGES]
    replies = colocated.check(cluster, requests)
    assert [reply["stats"]["transferred_tokens"] for reply in replies] == [n - 1 for n in EDGES]
    (choice,), prompt = replies[-1]["choices"], requests[-1]["prompt"]
    expected = PlainV41(checkpoints["v41"]).token_logprobs(prompt + choice["token_ids"])[len(prompt) - 1 :]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-4)


def test_a_second_turn_hits_the_pages_that_decode_wrote(cluster, colocated):
    assert check_second_turn(cluster, colocated, length=50, answer_length=20)["stats"]["fetched_tokens"] > 0


@pytest.mark.slow
def test_verify(cluster):
    assert verify(Client(cluster.url))


@pytest.mark.slow
def test_retraction_the_host_tier_the_store_and_a_death(deploy, colocated, tmp_path):
    cluster = deploy("v41", **PAGES | {"max_total_tokens": 6 * 32, "hicache_storage": tmp_path})
    check_retraction(cluster, colocated, [body(40, 100, temperature=1), body(45, 100, temperature=1)])
    check_death(cluster, colocated, body(70, 60))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prefill", "decode"), [({"tp_size": 2}, {"pp_size": 3}), ({"pp_size": 3}, {"dp_size": 2})], ids=str
)
def test_ranks_stages_and_groups_give_the_bits_of_one_rank(deploy, references, prefill, decode):
    options = PAGES | {"tp_slices": 2}
    cluster = deploy("v41", prefill=[prefill], decode=[decode], **options)
    requests = [body(n, 5, cache_salt=str(n)) for n in EDGES]
    references("v41", **options).check(cluster, requests, pages="pp_size" not in decode)
