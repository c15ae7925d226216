"""The families without an indexer. A hand-off sees only bytes, so one variant stands for all in real processes."""

import pytest

from kvbaton.engine.scheduler.sequence import SequenceParams
from tests.support import tiny
from tests.support.deploy import body
from tests.support.oracle import oracle, token_logprobs


def assert_is_transformers(path, request, reply):
    (choice,) = reply["choices"]
    expected = token_logprobs(oracle(path), request["prompt"] + choice["token_ids"])[len(request["prompt"]) - 1 :]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-4)


def test_a_hand_off_gives_transformers_logprobs_and_a_lone_engines_bits(deploy, checkpoints):
    variant = "v3"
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
    assert any(reply["stats"]["accepted_tokens"] for reply in replies)


@pytest.mark.parametrize("variant", tiny.PLAIN_MLA)
def test_chunks_batches_and_drafts_give_transformers_logprobs_and_a_lone_requests_bits(checkpoints, variant):
    path = checkpoints[variant]
    requests = [
        (tiny.prompt(length), SequenceParams(20, temperature=0.7, seed=length, logprobs=2))
        for length in (1, 8, 9, 10, 300)
    ]
    engine = tiny.engine(path, chunked_prefill_size=37)
    answers = engine.generate(requests)
    prompt, _ = requests[-1]
    expected = token_logprobs(oracle(path), prompt + answers[-1].tokens)[len(prompt) - 1 :]
    assert [logprob.value for logprob in answers[-1].logprobs] == pytest.approx(expected, abs=1e-4)

    alone = tiny.engine(path, speculative_algorithm="none", max_running_requests=1).generate(requests)
    assert [answer.logprobs for answer in answers] == [answer.logprobs for answer in alone]
    assert any(answer.counts.accepted_tokens for answer in answers) == engine.runner.config.model.has_mtp
    assert not [name for name in engine.runner.pool.fields if "index" in name]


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
