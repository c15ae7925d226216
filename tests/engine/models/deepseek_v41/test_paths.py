"""DeepSeek-V4.1 in one engine: no path changes a token, a logprob or a full page. Free pages hold NaN."""

from functools import cache

import pytest

from tests.engine.models.deepseek_v4.test_paths import ALONE, drafts, full_pages, request, total, visible
from tests.support import tiny

SLOW = pytest.mark.slow
# A window has 11 tokens and a page 32. Selections start at 4 and 8 tokens, and candidates at 20, in blocks of 4.
LENGTHS = range(1, 68)
NO_DRAFTS = {"speculative_algorithm": "none"}


@pytest.fixture(scope="module")
def engine(checkpoints):
    def make(make_engine=tiny.engine, drafted=False, **options):
        """Its drafter is the model without its last layers, which is right about as often as it is wrong."""
        drafting = {"speculative_draft_model_path": checkpoints["v41 without engram"]} if drafted else NO_DRAFTS
        return make_engine(checkpoints["v41"], **{"page_size": 32, "max_total_tokens": 16384} | drafting | options)

    return make


@pytest.fixture(scope="module")
def sweep(engine):
    @cache
    def run(**options):
        made = engine(**options)
        return made.generate(map(request, LENGTHS)), full_pages(made)

    return run


@pytest.mark.parametrize("depth", [*(pytest.param(depth, marks=SLOW) for depth in range(1, 6)), 6])
def test_every_draft_depth_around_every_edge(sweep, depth):
    """Rejected drafts write entries and index keys, close blocks, and come before the n-grams of later rows."""
    expected, pages = sweep(drafted=True, speculative_num_steps="0", **ALONE)
    answers, own_pages = sweep(drafted=True, speculative_num_steps=str(depth), chunked_prefill_size=13 * depth)
    assert visible(answers) == visible(expected)
    assert own_pages == pages and len(pages) > 10
    assert 0.05 < total(answers, "accepted_tokens") / total(answers, "drafted_tokens") < 0.9


def test_drafts_that_are_placeholders_in_padded_batches(sweep):
    """As on a GPU, where the host must fetch the drafts before it can look up their n-grams."""
    expected, pages = sweep(drafted=True, speculative_num_steps="6", chunked_prefill_size=78)
    deferring = {"make_engine": tiny.deferring_engine, "rows_multiple": 4}
    answers, own_pages = sweep(drafted=True, speculative_num_steps="6", **deferring)
    assert (visible(answers), drafts(answers)) == (visible(expected), drafts(expected))
    assert own_pages == pages


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ({"kv_cache_dtype": "float32"}, {"chunked_prefill_size": 1}),
        ({"cpu_products": "int8"}, {"chunked_prefill_size": 50, "threads": 2}),
        pytest.param({"cpu_products": "int8"}, {"chunked_prefill_size": 1}, marks=SLOW),
        pytest.param({"kv_cache_dtype": "bfloat16"}, {"chunked_prefill_size": 7, "threads": 2}, marks=SLOW),
        pytest.param({"kv_cache_dtype": "fp8_e4m3"}, {"chunked_prefill_size": 7}, marks=SLOW),
    ],
    ids=str,
)
def test_batches_chunks_and_threads(sweep, kind, options):
    """A short row runs without candidates when it is alone, and with them beside a long one."""
    expected, pages = sweep(**kind, **ALONE)
    answers, own_pages = sweep(**kind, **options)
    assert visible(answers) == visible(expected)
    assert own_pages == pages


@pytest.mark.parametrize("page_size", [4, pytest.param(2048, marks=SLOW)])
def test_the_page_size(sweep, page_size):
    """With 4, a page is one candidate block, and shorter than the rings."""
    expected, _ = sweep(kv_cache_dtype="float32", **ALONE)
    assert visible(sweep(page_size=page_size, max_total_tokens=32768)[0]) == visible(expected)


def test_a_prefix_hit_replays_nothing(engine):
    """vLLM #56227 and #56752 rebuild the windows from the last tokens, which changes the answer."""
    warm, stem = engine(max_running_requests=1), tiny.prompt(64)
    warm.generate([request([*stem, 1]), request(50)])
    requests = [request(stem + tiny.prompt(n)) for n in (1, 2, 3, 4, 20)]
    hits = warm.generate(requests)
    assert visible(hits) == visible(engine(disable_radix_cache=True).generate(requests))
    assert [answer.counts.cached_tokens for answer in hits] == [64] * 5


def test_retraction_without_a_host_tier(engine):
    requests = [request(20 + 7 * n, 70) for n in range(4)]
    answers = engine(max_total_tokens=6 * 32, chunked_prefill_size=9).generate(requests)
    assert visible(answers) == visible(engine().generate(requests))
    assert total(answers, "retractions") > 0 and total(answers, "recomputed_tokens") > 0
