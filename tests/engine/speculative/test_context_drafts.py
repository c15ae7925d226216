"""Drafts from the context: the matcher, the length of a run, and that no run changes a bit."""

import itertools
import json
import math
import random
import statistics

import pytest

from kvbaton.engine.config import EngineConfig
from kvbaton.engine.options import MAX_DRAFT_DEPTH, EngineOptions
from kvbaton.engine.runner.sequences import RunnerSequences
from kvbaton.engine.scheduler import context_drafts
from kvbaton.engine.scheduler.context_drafts import ContextLimits, StepCost
from kvbaton.engine.scheduler.context_matcher import ContextMatcher, MatchOdds
from kvbaton.engine.scheduler.scheduler import Scheduler, SchedulerConfig
from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.engine.scheduler.step import ContextRun
from tests.engine.test_device import pages_by_key
from tests.support import tiny

PAGE = 16
LETTERS = json.dumps({"grammars": [{"lark_grammar": "start: /([gh]{9}i){9}/"}]})  # the tokens 70 to 72


def words(count, seed, vocabulary=50_000):
    return random.Random(seed).choices(range(vocabulary), k=count)


def matched(tokens, prompt_length):
    matcher, odds = ContextMatcher(), MatchOdds()
    for stop in range(prompt_length, len(tokens) + 1):
        matcher.catch_up(tokens[:stop], odds)
    return matcher


@pytest.mark.parametrize("prompt_length", [1, 5, 12])
def test_the_worked_example_matches_wherever_the_prompt_ends(prompt_length):
    tokens = list(b"abcdefxybcde")
    matcher = matched(tokens, prompt_length)
    assert (matcher.length, matcher.distance) == (4, 7)
    assert bytes(ContextRun(7, 9).drafts(tokens)) == b"fxybcdefx"
    assert ContextRun(7, 9).drafts([*tokens, 0]) == []


@pytest.mark.parametrize("vocabulary", [2, 5, 30])
def test_a_match_is_always_real_and_is_found_whenever_the_table_has_no_collision(vocabulary):
    tokens = words(1500, vocabulary, vocabulary)  # the table is built three times
    matcher, odds = ContextMatcher(), MatchOdds()
    seen = set()
    num_repeats = num_found = 0
    for stop in range(4, len(tokens)):
        matcher.catch_up(tokens[:stop], odds)
        seen.add(tuple(tokens[stop - 4 : stop - 1]))
        num_repeats += tuple(tokens[stop - 3 : stop]) in seen
        if matcher.length:
            num_found += 1
            source = stop - matcher.distance
            assert 3 <= matcher.length <= source
            assert tokens[source - matcher.length : source] == tokens[stop - matcher.length : stop]
    assert num_repeats >= num_found > 0.85 * num_repeats > 0


def test_a_long_match_is_not_given_up_for_a_later_short_one():
    source = words(40, 0)
    matcher = matched([*source, 1, *source[20:23], 2, *source[:23]], prompt_length=45)
    assert (matcher.length, matcher.distance) == (23, 45)


def test_the_work_for_a_token_does_not_grow_with_the_context():
    class CountingList(list):
        num_reads = 0

        def __getitem__(self, index):
            found = super().__getitem__(index)
            self.num_reads += len(found) if isinstance(index, slice) else 1
            return found

        def __iter__(self):
            self.num_reads += len(self)
            return super().__iter__()

    def reads(length):
        tokens, matcher, odds = CountingList(words(length, 0)), ContextMatcher(), MatchOdds()
        matcher.catch_up(tokens, odds)
        answer = tokens[100:200]
        tokens.num_reads = 0
        for token in answer:
            tokens.append(token)
            matcher.catch_up(tokens, odds)
        assert matcher.length == 100
        return tokens.num_reads

    assert reads(100_000) < 1.1 * reads(1000)


@pytest.mark.parametrize("fixed_rows", [3, 200])
def test_the_cost_of_a_row_is_measured_while_the_machine_drifts(fixed_rows):
    cost, rng = StepCost(), random.Random(0)
    for step in range(100):
        rows = rng.choice([1, 1, 4, 30])
        cost.observe(rows, (fixed_rows + rows) * (1 + step // 15 % 2))
    assert cost.fixed_rows == pytest.approx(fixed_rows)


def serve(texts, fixed_rows, longest_run=MAX_DRAFT_DEPTH, num_pages=4096, overlaps=False, max_running=64):
    """Runs a real scheduler, with a model that says each (prompt, answer). Returns each one's time, and the runs."""
    limits = ContextLimits(longest_run, max_running + longest_run) if longest_run else None
    scheduler = Scheduler(
        SchedulerConfig(num_pages, PAGE, 4096, max_running, overlaps_steps=overlaps, context_limits=limits)
    )
    for index, (prompt, answer) in enumerate(texts):
        params = SequenceParams(len(answer), seed=index)
        scheduler.add(scheduler.new_sequence(str(index), prompt, len(prompt), params))
    runner = RunnerSequences()
    in_flight = [[]] * overlaps
    clock, finished, runs = 0, {}, []
    while len(finished) < len(texts):
        for seq, _ in scheduler.admit():
            scheduler.start(seq)
        parts = runner.begin_step(scheduler.schedule().plan)
        for part in parts:
            assert len(part.seq.pages) * PAGE >= part.stop + len(part.drafts)
            if part.samples:
                rest = texts[part.seq.params.seed][1][part.stop - part.seq.prompt_length :]
                right = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(part.drafts, rest, strict=False))
                part.result.drafts = part.drafts
                part.result.tokens = rest[: 1 + len(list(right))]
                part.append_result()
                runs.append(len(part.drafts))
        assert sum(1 + len(part.drafts) for part in parts if part.samples) <= max_running + longest_run
        in_flight.append(parts)
        parts = in_flight.pop(0)
        seconds = fixed_rows + sum(1 + len(part.drafts) for part in parts if part.samples)
        clock += seconds
        for seq, _ in scheduler.update([part.result for part in parts], seconds).advanced:
            if seq.finish_reason:
                assert seq.tokens[seq.prompt_length :] == texts[int(seq.id)][1]
                finished[int(seq.id)] = clock
                scheduler.remove(seq)
    return [finished[index] for index in range(len(texts))], runs


def copying(seed, length=600, edit_every=math.inf):
    prompt, rng = words(length, seed), random.Random(-seed - 1)
    return prompt, [token + (rng.random() < 1 / edit_every) for token in prompt]


def prose(seed):
    """One token in eight ends a match of three, of which one in twenty goes on."""
    return words(900, seed, vocabulary=20), words(600, -seed - 1, vocabulary=20)


def speedups(texts, fixed_rows, **options):
    drafted, _ = serve(texts, fixed_rows, **options)
    plain, _ = serve(texts, fixed_rows, **options | {"longest_run": 0})
    return [before / after for before, after in zip(plain, drafted, strict=True)]


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_run_is_as_long_as_it_pays(overlaps):
    assert speedups([copying(0)], fixed_rows=4, overlaps=overlaps)[0] > 3.6  # rows that were free would give 5
    assert speedups([copying(0, edit_every=60)], fixed_rows=4, overlaps=overlaps)[0] > 2.5
    _, dear = serve([copying(0, edit_every=20)], fixed_rows=2, overlaps=overlaps)
    _, cheap = serve([copying(0, edit_every=20)], fixed_rows=200, overlaps=overlaps)
    assert 0 < 3 * statistics.mean(filter(None, dear)) < statistics.mean(filter(None, cheap))


@pytest.mark.parametrize("streams", [1, 3, 24])
def test_short_matches_that_mislead_cost_next_to_nothing(streams):
    assert min(speedups([prose(seed) for seed in range(streams)], fixed_rows=4)) > 0.99


def test_a_copying_stream_does_not_take_the_steps_from_the_others():
    copied, *others = speedups([copying(0, 3000), *(prose(seed) for seed in range(7))], fixed_rows=4)
    assert copied > 1.5 and min(others) > 0.9


@pytest.mark.parametrize("overlaps", [False, True])
def test_runs_keep_to_the_pools_pages_the_steps_rows_and_the_familys_limit(overlaps):
    texts = [copying(seed, 200) for seed in range(6)]
    _, runs = serve(texts, fixed_rows=200, longest_run=6, num_pages=60, overlaps=overlaps, max_running=4)
    assert max(runs) == 6


@pytest.mark.parametrize(
    ("variant", "options", "speculation"),
    [
        ("deepseek", {}, "context+mtp auto"),
        ("plain", {}, "context auto"),
        ("deepseek", {"speculative_num_steps": "3"}, "mtp 3"),
        ("plain", {"speculative_num_steps": "3"}, "none 0"),
        ("deepseek", {"speculative_algorithm": "mtp"}, "mtp auto"),
        ("deepseek", {"speculative_algorithm": "none"}, "none 0"),
    ],
)
def test_only_the_defaults_draft_from_the_context(checkpoints, variant, options, speculation):
    assert EngineConfig(EngineOptions(checkpoints[variant], **options)).speculation == speculation


@pytest.fixture
def free_rows(monkeypatch):
    """Runs are then as long as they can be, however busy this machine is."""
    monkeypatch.setattr(context_drafts, "_FIRST_ESTIMATES", (1e6,))
    monkeypatch.setattr(StepCost, "observe", lambda *_: None)


def repetitive_requests(**settings):
    """With few tokens to choose from, an answer often repeats itself for a while."""
    settings = {"allowed_token_ids": (70, 71, 72), "logprobs": 1} | settings
    return [
        (tiny.prompt(9 + 5 * n) * 2, SequenceParams(70, temperature=0.5 * (n % 2), seed=n, **settings))
        for n in range(4)
    ]


@pytest.mark.parametrize("make_engine", [tiny.engine, tiny.deferring_engine])
@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("glm", {}),
        ("glm", {"grammar": LETTERS, "presence_penalty": 0.3}),
        ("plain", {"stop_token_ids": (72,), "min_tokens": 40}),
        ("v4 short", {}),
    ],
)
def test_runs_change_no_token_logprob_or_page(checkpoints, free_rows, make_engine, variant, settings):
    options = {"page_size": 16, "chunked_prefill_size": 19}
    plain = tiny.engine(checkpoints[variant], speculative_algorithm="none", **options)
    expected = plain.generate(repetitive_requests(**settings))
    engine = make_engine(checkpoints[variant], speculative_num_steps="auto", **options)
    answers = engine.generate(repetitive_requests(**settings))
    assert [(each.tokens, each.logprobs) for each in answers] == [(each.tokens, each.logprobs) for each in expected]
    assert pages_by_key(engine) == pages_by_key(plain) != {}
    longest = max(len(run) for answer in answers for run in answer.drafts)
    assert 4 < longest <= engine.runner.config.longest_context_run
    assert (
        sum(each.counts.drafted_tokens for each in answers) > sum(each.counts.accepted_tokens for each in answers) > 0
    )
