"""DeepSeek-V4 in one engine: no path changes a token, a logprob, a draft or a full page. Free pages hold NaN.

Tests that name another server's issue check that its fault cannot happen here.
"""

from functools import cache
from itertools import product

import pytest

from kvbaton.engine.cache.ends import is_end
from kvbaton.engine.models.deepseek_v4 import config as family
from kvbaton.engine.models.registry import parse_config
from kvbaton.engine.scheduler.sequence import SequenceParams
from tests.support import tiny, tiny_v4

ALONE = {"max_running_requests": 1, "chunked_prefill_size": 4096}
# By variant: the page size, and the prompts' lengths. Up to 6 drafts and 8 tokens then cross each edge in every way.
SWEEPS = {
    "v4 short": (32, range(1, 68)),
    "v4 dspark": (32, range(1, 45)),
    "v41 dspark": (32, range(1, 45)),
    "v4": (256, [edge + offset for edge in (128, 136, 256, 384) for offset in range(-7, 3)]),
}
SHORT_VARIANTS = ["v4 short", "v4 dspark", pytest.param("v41 dspark", marks=pytest.mark.slow)]


def request(prompt, max_tokens=8, seed=0):
    prompt = tiny.prompt(prompt) if isinstance(prompt, int) else prompt
    return prompt, SequenceParams(max_tokens, temperature=len(prompt) % 2 * 0.7, seed=seed, logprobs=2)


def full_pages(engine):
    by_key = {key: page for key, page in engine.scheduler.allocator._page_by_key.items() if not is_end(key)}
    return {key: engine.runner.pool.data[page].numpy().tobytes() for key, page in by_key.items()}


def visible(answers):
    return [(answer.tokens, answer.logprobs) for answer in answers]


def drafts(answers):
    return [answer.drafts for answer in answers]


def total(answers, count):
    return sum(getattr(answer.counts, count) for answer in answers)


@pytest.fixture(scope="module")
def sweep(checkpoints):
    @cache
    def run(variant, **options):
        page_size, lengths = SWEEPS[variant]
        engine = tiny.engine(checkpoints[variant], **{"page_size": page_size, "max_total_tokens": 32768} | options)
        return engine.generate(map(request, lengths)), full_pages(engine)

    return run


@pytest.mark.parametrize(
    ("variant", "depth"),
    [
        *product(["v4 short", "v4"], range(1, 7)),
        *product(["v4 dspark"], [2, 5]),
        ("v41 dspark", 5),
        *(pytest.param("v4 dspark", depth, marks=pytest.mark.slow) for depth in (1, 3, 4)),
        *(pytest.param("v41 dspark", depth, marks=pytest.mark.slow) for depth in (1, 2, 3, 4)),
    ],
)
def test_every_draft_depth_around_every_edge(sweep, variant, depth):
    """Rejected drafts close groups, wrap the rings and cross pages. SGLang #34189, TensorRT-LLM #14403."""
    expected, pages = sweep(variant, speculative_algorithm="none", **ALONE)
    answers, own_pages = sweep(variant, speculative_num_steps=str(depth), chunked_prefill_size=13 * depth**2)
    assert visible(answers) == visible(expected)
    assert own_pages == pages and len(pages) > 10
    assert 0.1 < total(answers, "accepted_tokens") / total(answers, "drafted_tokens") < 0.9


@pytest.mark.parametrize(("constant", "value"), [("_RING_SLACK", 4), ("_NUM_SNAPSHOTS", 6)])
def test_that_sweep_would_notice_a_ring_that_is_too_short(sweep, monkeypatch, constant, value):
    expected, _ = sweep("v4 short", speculative_algorithm="none", **ALONE)
    monkeypatch.setattr(family, constant, value)
    assert visible(sweep.__wrapped__("v4 short", speculative_num_steps="6")[0]) != visible(expected)


@pytest.mark.parametrize(
    ("variant", "cache_dtype"),
    [
        *product(["v4 short"], ["float32", "bfloat16", "fp8_e4m3", "int8"]),
        ("v4 dspark", "float32"),
        *(pytest.param("v4 dspark", each, marks=pytest.mark.slow) for each in ("bfloat16", "fp8_e4m3", "int8")),
        *(pytest.param("v41 dspark", each, marks=pytest.mark.slow) for each in ("float32", "int8")),
    ],
)
@pytest.mark.parametrize(
    "options", [{"chunked_prefill_size": 1}, {"chunked_prefill_size": 50, "threads": 2}], ids=["by one", "threaded"]
)
def test_batches_chunks_and_threads(sweep, variant, cache_dtype, options):
    expected, pages = sweep(variant, kv_cache_dtype=cache_dtype, **ALONE)
    answers, own_pages = sweep(variant, kv_cache_dtype=cache_dtype, **options)
    assert (visible(answers), drafts(answers)) == (visible(expected), drafts(expected))
    assert own_pages == pages


@pytest.mark.parametrize("page_size", [16, 48, 2048])
@pytest.mark.parametrize("variant", SHORT_VARIANTS)
def test_the_page_size(sweep, variant, page_size):
    """With 16, the window's ring is the whole page."""
    expected, _ = sweep(variant, kv_cache_dtype="float32", **ALONE)
    answers, _ = sweep(variant, page_size=page_size)
    assert (visible(answers), drafts(answers)) == (visible(expected), drafts(expected))


def test_the_reference_backend(checkpoints):
    options = {"kernel_backend": "reference", "page_size": 16, "kv_cache_dtype": "bfloat16"}
    requests = [request(19, 6), request(14, 6)]
    plain = tiny.engine(checkpoints["v4 short"], speculative_algorithm="none", **ALONE, **options)
    chunked = tiny.engine(checkpoints["v4 short"], chunked_prefill_size=5, **options)
    assert visible(plain.generate(requests)) == visible(chunked.generate(requests))
    assert full_pages(plain) == full_pages(chunked) != {}


@pytest.mark.parametrize(
    ("target", "draft"), [("v4 short", None), ("v4 short", "small"), ("v4 short", "v4 small"), ("glm", "v4 small")]
)
def test_each_other_drafter(checkpoints, target, draft):
    """A standalone model of this family runs each draft's position twice: as it drafts, and with the target."""
    requests = [request([n, 6, 7] * n, 24) for n in range(1, 12)]
    options = {
        "page_size": 32,
        "speculative_algorithm": "standalone" if draft else "ngram",
        "speculative_num_steps": "6",
    }
    options["speculative_draft_model_path"] = checkpoints.get(draft)
    plain = tiny.engine(checkpoints[target], **options | ALONE | {"speculative_num_steps": "0"})
    alone = tiny.engine(checkpoints[target], **options | ALONE)
    batched = tiny.engine(checkpoints[target], **options, chunked_prefill_size=7)
    expected, first, second = (engine.generate(requests) for engine in (plain, alone, batched))
    assert visible(first) == visible(second) == visible(expected) and drafts(first) == drafts(second)
    assert full_pages(plain) == full_pages(alone) == full_pages(batched)
    assert total(first, "drafted_tokens") > 0 and (
        total(first, "accepted_tokens") > 0 or draft == "small" or target == "glm"
    )


@pytest.fixture(params=SHORT_VARIANTS)
def short(checkpoints, request):
    return lambda **options: tiny.engine(checkpoints[request.param], **{"page_size": 32} | options)


def test_a_prefix_hit_after_other_requests_have_used_the_worker(short):
    """SGLang #30339, ATOM #1417: the ring belonged to the request's slot, so a hit read another's."""
    engine, stem = short(max_running_requests=1), tiny.prompt(64)
    engine.generate([request([*stem, 1]), request(50), request(90)])
    requests = [request(stem + tiny.prompt(n)) for n in (1, 2, 5, 20)]
    warm, cold = engine.generate(requests), short(disable_radix_cache=True).generate(requests)
    assert (visible(warm), drafts(warm)) == (visible(cold), drafts(cold))
    assert [answer.counts.cached_tokens for answer in warm] == [64] * 4


def test_requests_that_share_a_prefix_share_no_live_state(short):
    """SGLang #35494."""
    engine, stem = short(), tiny.prompt(64)
    engine.generate([request([*stem, 1], 1)])
    shared, requests = full_pages(engine), [request([*stem, n], 40, seed=n) for n in range(6)]
    together, apart = engine.generate(requests), short(disable_radix_cache=True, **ALONE).generate(requests)
    assert (visible(together), drafts(together)) == (visible(apart), drafts(apart))
    assert len(shared) == 2 and shared.items() <= full_pages(engine).items()


def test_nothing_goes_on_from_the_middle_of_a_fuller_page(short):
    """Its rings no longer hold what such a sequence needs. The first prompt's end, after 62 tokens, is too long too."""
    engine, prompt = short(), tiny.prompt(70)
    engine.generate([request(prompt)])
    requests = [request(prompt[:length]) for length in (20, 32, 33, 45, 62)]
    warm = engine.generate(requests)
    assert [answer.counts.cached_tokens for answer in warm] == [0, 0, 32, 32, 32]
    assert visible(warm) == visible(short(disable_radix_cache=True).generate(requests))


@pytest.mark.parametrize("cache_dtype", ["float32", "fp8_e4m3", "int8"])
def test_retraction_without_a_host_tier(short, cache_dtype):
    """SGLang #33385, #24042, #36185, #37239."""
    requests = [request(20 + 7 * n, 85) for n in range(6)]
    expected = short(kv_cache_dtype=cache_dtype).generate(requests)
    answers = short(kv_cache_dtype=cache_dtype, max_total_tokens=6 * 32, chunked_prefill_size=9).generate(requests)
    assert (visible(answers), drafts(answers)) == (visible(expected), drafts(expected))
    assert total(answers, "retractions") > 2 and total(answers, "recomputed_tokens") > 0


def test_a_pool_that_just_holds_a_request_holds_its_drafts_too(short):
    """TensorRT-LLM #16466."""
    requests, depth = [request(40, 24)], {"speculative_num_steps": str(short().runner.config.draft_block_size or 6)}
    tight, roomy = short(max_total_tokens=64, **depth).generate(requests), short(**depth).generate(requests)
    assert (visible(tight), drafts(tight)) == (visible(roomy), drafts(roomy))
    assert len(tight[0].tokens) == 24 and total(tight, "retractions") == 0


def test_a_long_answer_does_not_flush_the_prefix_cache(short):
    """vLLM #43447, #42948: blocks that the window had passed went through the cache."""
    engine, prompt = short(max_total_tokens=12 * 32), tiny.prompt(65)
    engine.generate([request(prompt, 1)])
    engine.generate([request(2, 9 * 32)])
    assert engine.generate([request(prompt, 1)])[0].counts.cached_tokens == 64


def test_an_unfinished_group_takes_the_same_room_whatever_its_size():
    """vLLM #58074 kept each of a group's 128 raw rows."""
    sizes = {
        (field.slots, field.width)
        for rate in (16, 128)
        for page_size in (128, 4096)
        for field in parse_config(tiny_v4.HUB | {"compress_rate_hca": rate}).page_fields("float32", page_size)
        if field.name == "layers.2.snapshots"
    }
    assert sizes == {(8, 3 * 32)}
