"""The ends of prompts and answers, in one engine whose free pages hold NaN: their bytes, their hits and their cost."""

from dataclasses import replace

import pytest

from kvbaton.engine.cache.allocator import PageAllocator
from kvbaton.engine.cache.ends import EndIndex, end_key
from kvbaton.engine.cache.layout import PageField, PageLayout
from kvbaton.engine.scheduler.scheduler import Scheduler, SchedulerConfig
from kvbaton.engine.scheduler.sequence import SequenceParams
from tests.support import tiny, tiny_hybrid
from tests.support.turns import MOST_EXTRA_TOKENS

# By variant, the options. Any family keeps ends once its pages have more than 64 tokens.
FAMILIES = {
    "v4 short": {"page_size": 48, "speculative_num_steps": "6"},
    "v4 dspark": {"page_size": 48, "speculative_num_steps": "5"},
    "v41 dspark": {"page_size": 48, "speculative_num_steps": "5"},
    "glm": {"page_size": 72, "speculative_num_steps": "6"},
    **{variant: {"page_size": 48, "speculative_num_steps": "7"} for variant in tiny_hybrid.VARIANTS},
}
PLAIN = {"speculative_num_steps": "0", "chunked_prefill_size": 4096}


def options_of(variant, checkpoints):
    return FAMILIES[variant] | (tiny_hybrid.drafter(variant, checkpoints) if variant in tiny_hybrid.VARIANTS else {})


def request(prompt, max_tokens=24, **more):
    prompt = tiny.prompt(prompt) if isinstance(prompt, int) else prompt
    return prompt, SequenceParams(max_tokens, temperature=len(prompt) % 2 * 0.7, logprobs=2, **more)


def first_turns(page_size):
    """Their prompts and their answers end at every offset around a page's edge."""
    return [request(length) for length in range(page_size - 30, page_size + 22, 3)]


def outcome(answers):
    return [(answer.tokens, answer.logprobs, answer.drafts) for answer in answers]


def watch_ends(engine):
    """Returns a dict that gets the bytes of each end as it is trimmed, by its tokens."""
    keeper, contents, tokens_by_page = engine.scheduler.ends, {}, {}
    keep, on_trimmed = keeper._keep, keeper.on_trimmed

    def watched_keep(seq, page, end):
        tokens_by_page[page] = tuple(seq.tokens[:end])
        return keep(seq, page, end)

    def watched_on_trimmed(page):
        contents[tokens_by_page[page]] = engine.runner.pool.data[page].numpy().tobytes()
        on_trimmed(page)

    keeper._keep, keeper.on_trimmed = watched_keep, watched_on_trimmed
    return contents


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (tiny.engine, {"chunked_prefill_size": 20}),
        pytest.param(tiny.engine, {"kv_cache_dtype": "int8"}, marks=pytest.mark.slow),
        (tiny.deferring_engine, {"kv_cache_dtype": "fp8_e4m3"}),
    ],
    ids=["chunks", "int8", "overlap and fp8"],
)
@pytest.mark.parametrize("variant", FAMILIES)
def test_an_end_has_the_same_bytes_however_it_was_made(checkpoints, variant, make, options):
    """Answers that drafts have passed through, against prompts in one pass, in a pool that starts with other bytes."""
    options = options_of(variant, checkpoints) | options
    engine, plain = make(checkpoints[variant], **options), tiny.engine(checkpoints[variant], **options | PLAIN)
    found, expected = watch_ends(engine), watch_ends(plain)
    requests = first_turns(options["page_size"])
    answers = engine.generate(requests)
    # These stop at a token that was an accepted draft, perhaps with more after it.
    engine.generate(
        (prompt, replace(params, stop_token_ids=(answer.tokens[-5],)))
        for (prompt, params), answer in zip(requests, answers, strict=True)
    )
    for tokens in found:
        plain.scheduler.allocator.flush()
        for field in plain.runner.pool.fields.values():
            field.fill_(1)
        plain.generate([request([*tokens, *range(8)], 1)])
    both = found.keys() & expected.keys()
    assert len(both) > 1.2 * len(requests) and sum(answer.counts.accepted_tokens for answer in answers) > 20
    assert [len(tokens) for tokens in both if found[tokens] != expected[tokens]] == []


@pytest.mark.parametrize("drops_reasoning", [False, True])
@pytest.mark.parametrize("variant", FAMILIES)
def test_a_next_turn_goes_on_from_the_last_end_that_matches_and_changes_no_bit(checkpoints, variant, drops_reasoning):
    """A template that drops the reasoning also changes the last 8 tokens of the prompt, which cued it."""
    options = options_of(variant, checkpoints) | {"chunked_prefill_size": 29, "max_total_tokens": 8192}
    engine = tiny.engine(checkpoints[variant], **options)
    requests = first_turns(options["page_size"])
    answers = engine.generate(requests)
    earlier = [
        prompt if drops_reasoning else prompt + answer.tokens
        for (prompt, _), answer in zip(requests, answers, strict=True)
    ]
    turns = [request((tokens[:-8] if drops_reasoning else tokens) + tiny.prompt(10), 9) for tokens in earlier]
    warm = engine.generate(turns)
    cold = tiny.engine(checkpoints[variant], **options, disable_radix_cache=True).generate(turns)
    assert outcome(warm) == outcome(cold)
    missed = [len(tokens) - answer.counts.cached_tokens for tokens, answer in zip(earlier, warm, strict=True)]
    assert max(missed) <= MOST_EXTRA_TOKENS and min(missed) > 0
    assert engine.scheduler.allocator.num_held == 0


@pytest.fixture
def short(checkpoints):
    return lambda **options: tiny.engine(checkpoints["v4 short"], **FAMILIES["v4 short"] | options)


def cached_tokens(engine, prompt, salt=""):
    seq = engine.add(*request(prompt, 1), salt=salt)
    while not seq.finish_reason:
        engine.step()
    engine.scheduler.remove(seq)
    return seq.counts.cached_tokens


def test_an_end_serves_any_number_of_requests_but_only_under_its_salt_and_as_a_whole(short):
    engine, prompt = short(), tiny.prompt(40)
    assert [cached_tokens(engine, prompt, salt) for salt in ("a", "a", "a", "b", "")] == [0, 32, 32, 0, 0]
    assert cached_tokens(engine, [*prompt[:31], 0, *prompt[32:]], "a") == 0
    assert cached_tokens(engine, prompt[:32], "a") == 0  # no page holds a prompt's last token
    assert cached_tokens(engine, prompt[:33], "a") == 32


@pytest.mark.parametrize(
    ("variant", "options"), [("glm", {"page_size": 64}), ("v4 short", {"disable_radix_cache": True})]
)
def test_no_end_is_kept_of_small_pages_or_without_the_prefix_cache(checkpoints, variant, options):
    engine = tiny.engine(checkpoints[variant], **FAMILIES[variant] | options)
    engine.generate([request(40)])
    assert engine.scheduler.ends.num_kept == 0


def test_a_pool_with_no_page_to_spare_keeps_only_the_answers_end_and_counts_the_other(short):
    engine = short(max_total_tokens=2 * 48)
    (answer,) = engine.generate([request(20, 20)])
    assert (engine.scheduler.ends.num_kept, engine.scheduler.ends.num_skipped) == (1, 1)
    turn = [request(tiny.prompt(20) + answer.tokens, 8)]
    (warm,), cold = engine.generate(turn), short(disable_radix_cache=True).generate(turn)
    assert outcome([warm]) == outcome(cold) and warm.counts.cached_tokens >= 32


def test_short_requests_ends_do_not_crowd_out_whole_pages(short):
    engine, document = short(max_total_tokens=8 * 48), tiny.prompt(3 * 48 + 1)
    engine.generate([request(document, 1)])
    for seed in range(12):
        engine.generate([request(tiny.prompt(20, seed), 20)])
    assert engine.scheduler.ends.num_kept == 1 + 24 and cached_tokens(engine, document) == 3 * 48


def test_a_conversations_earlier_ends_give_way_to_older_pages_and_ends(short):
    engine, other, tokens = short(page_size=256, max_total_tokens=6 * 256), tiny.prompt(40), []
    cached_tokens(engine, other)
    for turn in range(6):
        history, tokens = len(tokens), tokens + tiny.prompt(20, turn)
        (answer,) = engine.generate([request(tokens, 16)])
        tokens += answer.tokens
        assert answer.counts.cached_tokens >= history - MOST_EXTRA_TOKENS
    assert cached_tokens(engine, other) == 32


def test_an_index_finds_each_end_that_the_tokens_begin_with_and_forgets_a_parent_with_its_last():
    parent, tokens = bytes(20), list(range(30))
    keys = [end_key(parent, tokens[:length]) for length in (5, 9, 21)]
    others = [end_key(parent, [7] * 9), end_key(bytes(19) + b"x", tokens[:12])]
    index = EndIndex([*others, *reversed(keys)])
    assert index.matches(parent, [0, 0, *tokens], start=2, stop=22) == keys[:2]
    for key in keys + others:
        index.discard(key)
    assert vars(index) == vars(EndIndex())


def test_flushing_frees_superseded_ends_too():
    allocator, key = PageAllocator(1), end_key(bytes(20), [1])
    (page,) = allocator.allocate(1).pages
    allocator.publish(page, key)
    allocator.release(page)
    allocator.supersede(key)
    assert key in allocator and allocator.num_available == 1
    allocator.flush()
    assert key not in allocator and not allocator.ends and allocator.num_available == 1


def test_a_field_must_say_what_its_slots_are():
    with pytest.raises(ValueError, match=r"target\.state has 1 slots, so it needs `ratio` or `is_ring`"):
        PageLayout({"target": [PageField("state", "float32", slots=1, width=4)]}, page_size=16)


@pytest.mark.parametrize(("length", "num_admitted"), [(100, 8), (4090, 4)])
def test_a_spare_page_is_kept_only_for_a_sequence_near_its_pages_end(length, num_admitted):
    scheduler = Scheduler(SchedulerConfig(num_pages=8, page_size=4096, chunk_size=512, max_running=16))
    for number in range(10):
        scheduler.add(scheduler.new_sequence(str(number), [number] * length, length, SequenceParams(999)))
    assert len(list(scheduler.admit())) == num_admitted
