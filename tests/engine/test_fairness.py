"""The scheduler alone, counted in steps: who waits for whom, and that nobody waits for ever."""

import itertools

import pytest

from kvbaton.engine.scheduler.fairness import share_chunk
from kvbaton.engine.scheduler.scheduler import Scheduler, SchedulerConfig
from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.engine.scheduler.step import StepResult

CHUNK, PAGE = 256, 16


class Loop:
    def __init__(self, num_pages=4096, max_running=64, num_stages=1, depth=0, **config):
        config = SchedulerConfig(num_pages, PAGE, CHUNK, max_running, depth, num_stages=num_stages, **config)
        self.scheduler = Scheduler(config)
        self.pipeline = [[] for _ in range(config.num_steps_in_flight - 1)]
        self.ids, self.num_computed = itertools.count(), 0

    def add(self, length, max_tokens=1, prefix=(), group="", prefill_only=False, priority=0):
        id = next(self.ids)
        tokens, params = [*prefix, *[id] * length], None if prefill_only else SequenceParams(max_tokens)
        seq = self.scheduler.new_sequence(str(id), tokens, len(tokens), params)
        seq.group, seq.priority = group, priority
        self.scheduler.add(seq)
        return seq

    def step(self):
        for seq, _ in self.scheduler.admit():
            self.scheduler.start(seq)
        self.pipeline.append(self.scheduler.schedule().plan.sequences)
        results = [
            StepResult([0] * seq.num_drafts, [0] * (seq.num_drafts + seq.samples)) for seq in self.pipeline.pop(0)
        ]
        outcome = self.scheduler.update(results, 0.01)
        assert outcome.num_prefill_tokens <= CHUNK
        self.num_computed += outcome.num_prefill_tokens
        for seq in list(self.scheduler.running):
            if seq.finish_reason:
                self.scheduler.remove(seq)

    def steps_to_finish(self, *sequences, each_step=lambda: None):
        for count in range(5000):
            if all(seq.status.name == "REMOVED" for seq in sequences):
                return count
            each_step()
            self.step()
        raise AssertionError("starved")


def test_a_short_prompt_goes_in_the_next_chunk_behind_long_ones_in_both_roles():
    for prefill_only, steps in (True, 1), (False, 2):
        loop = Loop()
        long = [loop.add(length, prefill_only=prefill_only) for length in (30_000, 20_000)]
        loop.step()
        assert loop.steps_to_finish(loop.add(150, prefill_only=prefill_only)) == steps
        loop.steps_to_finish(*long)


def test_a_long_prompt_keeps_a_quarter_of_each_chunk_under_a_flood_of_short_ones():
    loop = Loop()
    assert loop.steps_to_finish(loop.add(100 * CHUNK // 4), each_step=lambda: loop.add(CHUNK)) <= 101


def test_prompts_of_one_length_still_finish_one_after_another():
    loop = Loop()
    first, *_ = [loop.add(4 * CHUNK) for _ in range(8)]
    assert loop.steps_to_finish(first) == 5


def test_a_shared_prefix_is_computed_once():
    loop, prefix = Loop(), list(range(8192))
    loop.steps_to_finish(*[loop.add(length, prefix=prefix) for length in (4001, 33, 17, 33, 501)])
    assert loop.num_computed == 8192 + 4000 + 32 + 16 + 32 + 500


@pytest.mark.parametrize(("num_choices", "num_pages", "computed"), [(8, 4096, 1), (128, 4096, 1), (3, 1, 3)])
def test_the_choices_of_a_request_compute_a_partial_page_once_if_there_is_room_to_copy_it(
    num_choices, num_pages, computed
):
    loop = Loop(num_pages)
    choices = [loop.add(0, max_tokens=3, prefix=range(PAGE - 5), group="n") for _ in range(num_choices)]
    loop.steps_to_finish(*choices)
    assert loop.num_computed == computed * (PAGE - 6)
    assert loop.scheduler.allocator.num_held == 0


def test_a_small_request_passes_one_that_does_not_fit_and_does_not_delay_it():
    def steps_for_the_large_one(flood):
        loop = Loop(num_pages=64)
        loop.add(20 * PAGE, max_tokens=90)
        large = loop.add(50 * PAGE)
        loop.step()
        assert loop.steps_to_finish(loop.add(10)) == 2
        return loop.steps_to_finish(large, each_step=lambda: flood and loop.add(30, max_tokens=200))

    assert steps_for_the_large_one(flood=True) <= steps_for_the_large_one(flood=False) + 10  # only chunks are shared


def test_a_large_n_has_the_whole_worker_alone_and_yields_at_once():
    loop = Loop()
    choices = [loop.add(2, max_tokens=200, group="n") for _ in range(128)]
    loop.step()
    assert len(loop.scheduler.running) == 64
    assert loop.steps_to_finish(loop.add(10)) == 2
    assert loop.scheduler.num_retractions == 1
    assert loop.steps_to_finish(*choices, each_step=lambda: loop.add(2, max_tokens=100)) <= 128 // 16 * 202


def test_a_sequence_that_outgrows_the_capacity_holds_up_nobody():
    loop = Loop(num_pages=64)
    stuck = loop.add(100, max_tokens=500)
    loop.scheduler.capacity = 120
    for _ in range(30):
        loop.step()
    assert (stuck.status.name, stuck.room_needed) == ("WAITING", 121)
    assert loop.steps_to_finish(loop.add(10)) == 2


def test_twins_that_are_both_retracted_each_get_their_partial_page_back():
    loop = Loop()
    twins = [loop.add(0, max_tokens=5, prefix=[7] * 5) for _ in range(2)]
    while not all(seq.num_computed > 5 for seq in twins):
        loop.step()
    assert twins[0].tokens == twins[1].tokens
    for seq in twins:
        loop.scheduler.requeue(seq)
    loop.steps_to_finish(*twins)
    assert [seq.counts.recomputed_tokens for seq in twins] == [0, 0]


def test_a_prompts_chunks_keep_every_stage_busy_and_its_twin_computes_nothing():
    loop = Loop(num_stages=3)
    twins = [loop.add(1, prefix=[7] * 10 * CHUNK, prefill_only=True) for _ in range(2)]
    assert loop.steps_to_finish(twins[0]) == 10 + 2
    loop.steps_to_finish(*twins)
    assert loop.num_computed == 10 * CHUNK


def test_streams_are_spread_over_the_stages_and_their_depth_is_tuned():
    loop = Loop(num_stages=3, depth=None)
    for _ in range(9):
        loop.add(2, max_tokens=2000)
    for _ in range(200):
        loop.step()
    assert [len(step) for step in loop.pipeline] == [3, 3]
    assert all(seq.num_drafts >= 3 for step in loop.pipeline for seq in step)  # here they cost nothing


def test_sequences_in_different_stages_all_yield_to_an_earlier_one():
    loop = Loop(num_pages=100, num_stages=3)
    first, large = loop.add(60 * PAGE, max_tokens=20), loop.add(95 * PAGE)
    later = [loop.add(5 * PAGE, max_tokens=300) for _ in range(3)]
    loop.steps_to_finish(first)
    assert all(seq.status.name == "RUNNING" for seq in later)
    assert loop.steps_to_finish(large) < 20
    assert all(seq.counts.retractions for seq in later)


def test_a_token_that_is_scored_takes_three_of_a_chunk():
    scheduler = Loop().scheduler

    def prompt(length, **settings):
        return scheduler.new_sequence(str(length), [length] * length, length, SequenceParams(**settings))

    scored, short = prompt(2000, prompt_logprobs=0), prompt(41)
    scored_late = prompt(1000, prompt_logprobs=0, first_scored=101)
    assert share_chunk([scored], CHUNK) == {scored: CHUNK // 3}
    assert share_chunk([scored, short], CHUNK) == {short: 40, scored: CHUNK // 4 // 3}
    assert share_chunk([scored_late], CHUNK) == {scored_late: 100 + (CHUNK - 100) // 3}
    assert share_chunk([scored, short], 1) == {scored: 1}
