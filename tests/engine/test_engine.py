"""One engine, many paths: the batch, the chunks, the threads, the cache and speculation change no bit."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, RepetitionPenaltyLogitsProcessor

from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.engine.speculative.registry import DRAFTERS
from tests.support import tiny

GREEDY = SequenceParams(max_tokens=30, logprobs=3)
STYLES = [
    GREEDY,
    replace(GREEDY, temperature=1, seed=1),
    replace(GREEDY, temperature=0.7, top_k=20, top_p=0.9, min_p=0.02, seed=-5),
    replace(GREEDY, repetition_penalty=1.5),
    replace(GREEDY, frequency_penalty=0.8, temperature=0.5),
    replace(GREEDY, presence_penalty=-1.5, logit_bias=((7, 4.0),)),
    replace(GREEDY, min_tokens=9, stop_token_ids=tuple(range(0, 256, 4))),
    replace(GREEDY, prompt_logprobs=GREEDY.logprobs),
]
PROMPTS = [tiny.prompt(n) for n in (1, 2, 9, 41)] + [[5, 6, 7] * 16, [*tiny.prompt(41)[:32], 1, 2, 3]]
REQUESTS = [(prompt, params) for prompt in PROMPTS for params in STYLES]


def visible(answers):
    return [(answer.tokens, answer.logprobs, answer.finish_reason) for answer in answers]


@pytest.fixture(scope="module", params=["deepseek", "glm", "v3, no query rank"])
def alone(request, checkpoints):
    engine = tiny.engine(checkpoints[request.param], max_running_requests=1, disable_radix_cache=True)
    answers = engine.generate(REQUESTS)
    assert 0.1 < sum(a.counts.accepted_tokens for a in answers) / sum(a.counts.drafted_tokens for a in answers) < 0.9
    assert any(drafts == a.tokens[: len(drafts)] for a in answers for drafts in a.drafts[:1] if len(drafts) == 3)
    return checkpoints[request.param], answers


@pytest.mark.parametrize(
    "options",
    [{}, {"threads": 2, "chunked_prefill_size": 100}, {"chunked_prefill_size": 3, "page_size": 1}, {"page_size": 5}],
    ids=str,
)
def test_batches_chunks_threads_and_a_warm_cache_change_nothing(alone, options):
    path, expected = alone
    engine = tiny.engine(path, **options)
    for _ in range(2):
        answers = engine.generate(REQUESTS)
        assert visible(answers) == visible(expected)
        assert [answer.drafts for answer in answers] == [answer.drafts for answer in expected]
    assert sum(answer.counts.cached_tokens for answer in answers) > 500
    assert engine.scheduler.allocator.num_held == 0


@pytest.mark.parametrize("chunk", [5, 64])
def test_a_full_pool_retracts_and_recomputes(alone, chunk):
    """With no host tier, a resumed request's chunks end inside its earlier output."""
    path, expected = alone
    answers = tiny.engine(path, max_total_tokens=104, chunked_prefill_size=chunk).generate(REQUESTS)
    assert visible(answers) == visible(expected)
    assert [answer.drafts for answer in answers] == [answer.drafts for answer in expected]
    assert sum(answer.counts.retractions for answer in answers) > 3
    assert sum(answer.counts.recomputed_tokens for answer in answers) > 0


@pytest.mark.parametrize("algorithm", ["none", *(name for name in DRAFTERS if name != "dspark")])
def test_speculation_is_invisible(alone, checkpoints, algorithm):
    path, expected = alone
    draft = checkpoints["small"] if algorithm == "standalone" else None
    options = {
        "speculative_algorithm": algorithm,
        "speculative_draft_model_path": draft,
        "speculative_num_steps": "auto",
    }
    answers = tiny.engine(path, max_running_requests=4, **options).generate(REQUESTS)
    assert visible(answers) == visible(expected)
    assert (sum(answer.counts.accepted_tokens for answer in answers) > 0) == (algorithm != "none")


def test_dspark_is_invisible(checkpoints):
    """With the default flags, so runs from the context take turns with its blocks."""
    engine = partial(tiny.engine, checkpoints["v4 dspark"], speculative_num_steps="auto")
    answers = engine(max_running_requests=4).generate(REQUESTS[::3])
    expected = engine(no_draft_layers=True, speculative_algorithm="none").generate(REQUESTS[::3])
    assert visible(answers) == visible(expected)
    assert sum(answer.counts.accepted_tokens for answer in answers) > 0


def test_a_shared_prefix_that_ends_at_a_page_edge_is_reused_whole(checkpoints):
    engine, stem = tiny.engine(checkpoints["deepseek"]), tiny.prompt(32)
    first, _, third = (engine.generate([([*stem, last], GREEDY)])[0] for last in (1, 2, 1))
    assert (third.counts.cached_tokens, third.drafts, third.logprobs) == (32, first.drafts, first.logprobs)


def test_no_bit_depends_on_mkls_vector_maths(checkpoints):
    """About one process in a hundred gets a less exact first result from it (pytorch/pytorch#188792)."""
    called = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            called.add(op.overloadpacket.__name__.rstrip("_"))
            return op(*args, **kwargs or {})

    with Watch():
        for variant, backend in ("deepseek", "cpu"), ("plain", "cpu"), ("small", "reference"):
            engine = tiny.engine(checkpoints[variant], kernel_backend=backend)
            engine.generate((PROMPTS[2], replace(params, max_tokens=3)) for params in STYLES)
    assert "pow" in called
    assert not called & {"sin", "cos", "tan", "asin", "acos", "atan", "tanh", "erf", "exp", "log", "log2", "sqrt"}


@pytest.mark.parametrize("variant", ["glm", "v4 short"])
def test_bfloat16_products_have_bits_of_their_own_on_every_path(checkpoints, variant):
    engine = partial(tiny.engine, checkpoints[variant], dtype="bfloat16", page_size=16, cpu_products="bfloat16")
    exact = engine(cpu_products="float32")
    one_by_one = engine(max_running_requests=1, disable_radix_cache=True, speculative_algorithm="none")
    requests = REQUESTS[::5]
    expected = visible(one_by_one.generate(requests))
    for options in {"threads": 2, "chunked_prefill_size": 100}, {"chunked_prefill_size": 3, "max_total_tokens": 160}:
        assert visible(engine(**options).generate(requests)) == expected

    ours, theirs = (each.runner.first_fingerprint for each in (one_by_one, exact))
    assert [key for key in ours if ours[key] != theirs[key]] == ["kernel_backend"]
    scoring = [(tiny.prompt(60), SequenceParams(0, prompt_logprobs=0))]
    ours, theirs = ([p.value for p in each.generate(scoring)[0].logprobs] for each in (one_by_one, exact))
    assert 0 < (torch.tensor(ours) - torch.tensor(theirs)).abs().median() < 0.05


def test_penalties_follow_their_definitions(checkpoints):
    prompt = tiny.prompt(20)
    params = SequenceParams(40, repetition_penalty=1.3, frequency_penalty=-0.9, presence_penalty=0.6)
    engine = tiny.engine(checkpoints["plain"])
    answer, plain = engine.generate([(prompt, params), (prompt, SequenceParams(40))])
    tokens = torch.tensor([prompt + answer.tokens])
    model = AutoModelForCausalLM.from_pretrained(checkpoints["plain"], experts_implementation="eager")
    for n, logits in enumerate(model(tokens).logits[0, 19:-1].detach()):
        counts = tokens[0, 20 : 20 + n].bincount(minlength=tiny.VOCABULARY)
        logits = RepetitionPenaltyLogitsProcessor(1.3)(tokens[:, : 20 + n], logits[None])[0]
        assert (logits + 0.9 * counts - 0.6 * (counts > 0)).argmax() == answer.tokens[n]
    assert answer.tokens != plain.tokens or len(set(plain.tokens)) == 1
