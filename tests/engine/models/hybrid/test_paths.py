"""Recurrent layers in one engine: no path changes a token, a logprob, a draft or a full page. Free pages hold NaN.

Tests that name another server's issue check that its fault cannot happen here.
"""

from functools import cache

import numpy as np
import pytest
import torch

from kvbaton.engine.models.hybrid import HybridConfig
from kvbaton.engine.models.layers import kda
from tests.engine.models.deepseek_v4.test_paths import ALONE, drafts, full_pages, request, total, visible
from tests.support import tiny, tiny_hybrid

PAGE = 16
# Up to 7 drafts and 10 tokens then cross two edges in every way. vLLM #37310 folded a prompt's last token twice.
LENGTHS = range(1, 2 * PAGE + 10)
FIRST = next(iter(tiny_hybrid.VARIANTS))  # for what no family can change
SLOW = pytest.mark.slow
# Kimi K3 has no state beyond Kimi Linear's, so the quick suite gives it only the first test.
every_family = pytest.mark.parametrize(
    "variant", [pytest.param(name, marks=[SLOW] * (name == "kimi k3")) for name in tiny_hybrid.VARIANTS]
)


@pytest.fixture(scope="module")
def start(checkpoints):
    def make(variant, make_engine=tiny.engine, **options):
        defaults = {"page_size": PAGE, "speculative_num_steps": "7"} | tiny_hybrid.drafter(variant, checkpoints)
        return make_engine(checkpoints[variant], **defaults | options)

    return make


@pytest.fixture(scope="module")
def sweep(start):
    @cache
    def run(variant, **options):
        engine = start(variant, **options)
        return engine.generate([request(length, 10) for length in LENGTHS]), full_pages(engine)

    return run


def plain(sweep, variant, **options):
    return sweep(variant, speculative_num_steps="0", **ALONE, **options)


@pytest.mark.parametrize("depth", [2, 7, *(pytest.param(depth, marks=SLOW) for depth in (1, 3, 4, 5, 6))])
@pytest.mark.parametrize("variant", tiny_hybrid.VARIANTS)
def test_every_draft_depth_around_every_edge(sweep, variant, depth):
    expected, pages = plain(sweep, variant)
    answers, own_pages = sweep(variant, speculative_num_steps=str(depth), chunked_prefill_size=5 * depth**2)
    assert visible(answers) == visible(expected)
    assert own_pages == pages and len(pages) > 40
    assert 0.1 < total(answers, "accepted_tokens") / total(answers, "drafted_tokens") < 0.9


def short_ring(monkeypatch):
    monkeypatch.setattr(kda, "RING_SLOTS", 10)
    return {}


def nine_drafts(monkeypatch):
    monkeypatch.setattr(HybridConfig, "MAX_DRAFT_DEPTH", 9)
    return {"speculative_num_steps": "9"}


def bfloat16_state(monkeypatch):
    recur = kda.KdaAttention._recur

    def recur_and_round(layer, heads, *arguments):
        recalled = recur(layer, heads, *arguments)
        layer.ops.call(lambda state: state.copy_(state.bfloat16()), heads.pages.state)
        return recalled

    monkeypatch.setattr(kda.KdaAttention, "_recur", recur_and_round)
    return {}


def no_cap_at_a_pages_end(monkeypatch):
    def values(_, rows):
        page_starts = rows.positions - rows.positions % PAGE
        return np.clip(np.maximum(rows.starts, rows.stops - kda.LAG), page_starts, page_starts + PAGE - 1)

    monkeypatch.setattr(kda.SavePositions, "values", values)
    return {}


@pytest.mark.parametrize("mutate", [short_ring, nine_drafts, bfloat16_state, no_cap_at_a_pages_end])
def test_that_sweep_would_notice_a_flaw_in_the_design(sweep, monkeypatch, mutate):
    """Both runs have the flaw. Without the cap, the answers are right, and only the pages depend on the path."""
    options = mutate(monkeypatch)
    expected, pages = plain(sweep.__wrapped__, FIRST)
    answers, own_pages = sweep.__wrapped__(FIRST, **options)
    assert own_pages != pages
    assert (visible(answers) == visible(expected)) == (mutate is no_cap_at_a_pages_end)


@pytest.mark.parametrize("cache_dtype", ["float32", "bfloat16", "fp8_e4m3", "int8"])
@every_family
def test_batches_chunks_threads_and_padding(sweep, start, variant, cache_dtype):
    """vLLM #55178 folded padding rows into a state. Here requests join a padded batch that is drafting."""
    options = {"kv_cache_dtype": cache_dtype, "speculative_num_steps": "3"}
    expected, pages = sweep(variant, **options, **ALONE)
    engine = start(variant, tiny.deferring_engine, rows_multiple=8, chunked_prefill_size=13, threads=2, **options)
    answers = engine.generate([request(length, 10) for length in LENGTHS])
    assert (visible(answers), drafts(answers)) == (visible(expected), drafts(expected))
    assert full_pages(engine) == pages


@every_family
def test_one_token_prompts_and_chunks_on_reused_pages(start, variant):
    """vLLM #51483, #32118, #42430 took a chunk of one token for a decode, or the reverse. Such passes are captured."""
    requests = [request(length, 4, seed=seed) for seed, length in enumerate([30, 1, 2, 1, PAGE + 1, 1])]
    expected = start(variant, **ALONE).generate(requests)
    engine = start(variant, chunked_prefill_size=1, max_running_requests=1, max_total_tokens=3 * PAGE)
    answers = engine.generate(requests)
    assert (visible(answers), drafts(answers)) == (visible(expected), drafts(expected))
    assert engine.runner.newest.batch_runner._captured.cache_info().hits > 30


@pytest.mark.parametrize("page_size", [kda.RING_SLOTS, 4096])
def test_the_page_size(sweep, page_size):
    expected, _ = plain(sweep, FIRST)
    answers, _ = sweep(FIRST, page_size=page_size, max_total_tokens=50 * max(page_size, 64))
    assert visible(answers) == visible(expected)


@every_family
def test_the_reference_backend(start, variant):
    options = {"kernel_backend": "reference", "kv_cache_dtype": "bfloat16"}
    requests = [request(14, 5)]
    alone = start(variant, speculative_num_steps="0", **ALONE, **options)
    chunked = start(variant, speculative_num_steps="3", chunked_prefill_size=5, **options)
    assert visible(alone.generate(requests)) == visible(chunked.generate(requests))
    assert full_pages(alone) == full_pages(chunked) != {}


@pytest.mark.parametrize(("algorithm", "depth"), [("ngram", "7"), ("auto", "auto")])
@every_family
def test_drafts_from_the_context(start, variant, algorithm, depth):
    """With the default flags, a run that is copied from the context is cut to what the pages allow."""
    options = {"speculative_draft_model_path": None, "speculative_algorithm": algorithm}
    first = start(variant, **options, speculative_num_steps="0").generate([request([n, 6] * 2, 30) for n in range(4)])
    requests = [request([n, 6] * 2 + answer.tokens + [n, 6] * 2, 30) for n, answer in enumerate(first)]
    engines = [start(variant, **options, speculative_num_steps=steps) for steps in ("0", depth)]
    expected, answers = (engine.generate(requests) for engine in engines)
    assert visible(answers) == visible(expected) and full_pages(engines[0]) == full_pages(engines[1])
    assert 0 < total(answers, "accepted_tokens") < total(answers, "drafted_tokens")


@every_family
def test_a_hit_on_pages_whose_ends_rejected_drafts_have_crossed(start, variant):
    """vLLM #53912, #53505. Each second turn goes on from a page that the first filled while it was drafting."""
    engine = start(variant)
    firsts = [request(length, 22 - length) for length in range(PAGE - 9, PAGE + 1)]
    answers = engine.generate(firsts)
    assert total(answers, "accepted_tokens") < total(answers, "drafted_tokens")
    shared = full_pages(engine)
    histories = [prompt + answer.tokens for (prompt, _), answer in zip(firsts, answers, strict=True)]
    requests = [request(history[:PAGE] + [7] * extra) for history in histories for extra in (1, 4)]
    warm, cold = engine.generate(requests), start(variant, disable_radix_cache=True).generate(requests)
    assert (visible(warm), drafts(warm)) == (visible(cold), drafts(cold))
    assert {answer.counts.cached_tokens for answer in warm} == {PAGE}
    assert shared.items() <= full_pages(engine).items()


@every_family
def test_a_prompt_that_is_wholly_cached(start, variant):
    """Its last token must be computed again, and a fuller page's state has that token in it already."""
    engine = start(variant)
    prompt = tiny.prompt(3 * PAGE)
    engine.generate([request(prompt)])
    requests = [request(prompt[:length]) for length in (PAGE - 1, PAGE, PAGE + 1, 2 * PAGE, 3 * PAGE)]
    warm = engine.generate(requests)
    assert [answer.counts.cached_tokens for answer in warm] == [0, 0, PAGE, PAGE, 2 * PAGE]
    assert visible(warm) == visible(start(variant, disable_radix_cache=True).generate(requests))


@every_family
def test_retraction_without_a_host_tier(start, variant):
    requests = [request(10 + 2 * n, 40) for n in range(12)]
    expected = start(variant).generate(requests)
    answers = start(variant, max_total_tokens=7 * PAGE, chunked_prefill_size=9).generate(requests)
    assert (visible(answers), drafts(answers)) == (visible(expected), drafts(expected))
    assert total(answers, "retractions") > 2 and total(answers, "recomputed_tokens") > 0


@every_family
def test_no_byte_outside_a_sequences_pages_changes(start, variant):
    options = {"chunked_prefill_size": 7, "max_total_tokens": 10 * PAGE, "disable_radix_cache": True}
    engine = start(variant, tiny.deferring_engine, rows_multiple=8, **options)
    before = engine.runner.pool.data.clone()
    engine.generate([request(PAGE + 3, 3)])
    assert torch.count_nonzero((engine.runner.pool.data != before).any(1)) == 2
