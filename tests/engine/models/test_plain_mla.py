"""The families without an indexer, in real prefill and decode processes."""

from itertools import islice

import pytest

from kvbaton.engine.scheduler.sequence import SequenceParams
from tests.support import tiny
from tests.support.deploy import body, join, run_kvbaton
from tests.support.oracle import oracle, token_logprobs


def assert_is_transformers(path, request, reply):
    (choice,) = reply["choices"]
    expected = token_logprobs(oracle(path), request["prompt"] + choice["token_ids"])[len(request["prompt"]) - 1 :]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("variant", tiny.PLAIN_MLA)
def test_a_hand_off_gives_transformers_logprobs_and_a_lone_engines_bits(deploy, checkpoints, variant):
    cluster = deploy(variant, prefill=[{"chunked_prefill_size": 37}])
    requests = [body(length, 20) for length in (1, 8, 9, 10, 300)]
    replies = cluster.together(requests)
    assert "transport ucx" in cluster.decode.log()
    assert [reply["stats"]["transferred_tokens"] for reply in replies] == [0, 7, 8, 9, 299]
    assert_is_transformers(checkpoints[variant], requests[-1], replies[-1])

    engine = tiny.engine(checkpoints[variant], speculative_algorithm="none", max_running_requests=1)
    alone = engine.generate(
        (r["prompt"], SequenceParams(20, temperature=0.7, seed=r["seed"], logprobs=2)) for r in requests
    )
    for reply, answer in zip(replies, alone, strict=True):
        assert reply["choices"][0]["logprobs"]["token_logprobs"] == [logprob.value for logprob in answer.logprobs]
    assert any(reply["stats"]["accepted_tokens"] for reply in replies) == engine.runner.config.model.has_mtp
    assert not [name for name in engine.runner.pool.fields if "index" in name]


def test_pages_and_drafts_keep_their_bits_through_retraction_the_tiers_and_a_death(deploy, references, tmp_path):
    reference = references("v3")
    cluster = deploy("v3", decode=[{}, {}], max_total_tokens=160, hicache_storage=tmp_path)
    for worker in cluster.decodes:
        worker.set(step_delay=0.01)
    replies = reference.check(cluster, [body(tiny.prompt(30, n), 80, temperature=0) for n in range(6)])
    assert sum(reply["stats"]["retractions"] for reply in replies) > 0
    assert cluster.metric("host_hits_total", "decode") > 0

    for worker in cluster.decodes:
        worker.set(step_delay=0.05)
    request = body(50, 100)
    with cluster.stream(request) as events:
        start = list(islice(events, 5))
        cluster.busy("decode").kill()
        reply = join(start + list(events))
    reference.check(cluster, [request], [reply], drafts=False, recomputed=None)
    assert reply["stats"]["migrations"] == 1
    assert cluster.metric("store_hits_total") > 0


def test_two_ranks_give_transformers_logprobs_and_pass_verify(deploy, checkpoints):
    variant = "v3, no query rank"
    cluster, request = deploy(variant, prefill=[{"tp_slices": 2}], decode=[{"tp_size": 2}]), body(45)
    assert_is_transformers(checkpoints[variant], request, cluster.complete(request))
    done = run_kvbaton("verify", cluster.url)
    assert (done.returncode, "OK: every path gave the same bits" in done.stdout) == (0, True), done.stdout


@pytest.mark.parametrize("variant", tiny.PLAIN_MLA)
def test_slices_agree_with_transformers(checkpoints, variant):
    tokens = tiny.prompt(40)
    (answer,) = tiny.engine(checkpoints[variant], tp_slices=2).generate(
        [(tokens, SequenceParams(0, prompt_logprobs=0))]
    )
    expected = token_logprobs(oracle(checkpoints[variant]), tokens)
    assert [logprob.value for logprob in answer.logprobs] == pytest.approx(expected, abs=1e-4)


def test_a_plain_model_drafts_for_a_sparse_one(checkpoints):
    requests = [(tiny.prompt(30, n), SequenceParams(30, temperature=1, seed=n, logprobs=1)) for n in range(3)]
    drafted = tiny.engine(checkpoints["deepseek"], speculative_draft_model_path=checkpoints["v3"]).generate(requests)
    plain = tiny.engine(checkpoints["deepseek"], speculative_algorithm="none").generate(requests)
    assert [answer.logprobs for answer in drafted] == [answer.logprobs for answer in plain]
    assert sum(answer.counts.accepted_tokens for answer in drafted) > 0
