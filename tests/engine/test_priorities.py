"""Priorities in the scheduler alone, counted in steps and in the prompt tokens that those steps run."""

import math
import random

import pytest

from kvbaton.engine.scheduler.scheduler import Scheduler, SchedulerConfig
from kvbaton.engine.scheduler.sequence import SequenceParams, SequenceStatus, Standing
from kvbaton.engine.scheduler.step import StepResult
from tests.engine.test_fairness import CHUNK, PAGE, Loop


def run(loop, num_steps):
    for _ in range(num_steps):
        loop.step()


def test_waiters_go_by_priority_and_then_by_arrival():
    loop = Loop(max_running=1)
    sequences = [loop.add(5, priority=priority) for priority in (3, 0, -2, 0, 3, -2)]
    finished = []
    while len(finished) < len(sequences):
        loop.step()
        finished += [index for index, seq in enumerate(sequences) if seq.finish_reason and index not in finished]
    assert finished == [2, 5, 1, 3, 0, 4]


@pytest.mark.parametrize("prefill_only", [True, False])
@pytest.mark.parametrize("full", [{"max_running": 4}, {"num_pages": 4 * 64 + 4}])
def test_an_urgent_prompt_displaces_one_other_and_shares_no_step_with_their_prompts(prefill_only, full):
    loop = Loop(**full)
    others = [loop.add(64 * PAGE, prefill_only=prefill_only) for _ in range(8)]
    loop.step()
    urgent = loop.add(100, prefill_only=prefill_only, priority=-1)
    assert loop.steps_to_finish(urgent) == (1 if prefill_only else 2)
    assert loop.num_computed == CHUNK + 99
    assert [seq.counts.retractions for seq in others[:4]] == [0, 0, 0, 1]
    loop.steps_to_finish(*others)
    assert all(seq.finish_reason for seq in others if not prefill_only)
    assert loop.scheduler.allocator.num_held == 0


@pytest.mark.parametrize("in_flight", [{"num_stages": 3}, {"overlaps_steps": True}])
def test_with_steps_in_flight_it_waits_only_for_those(in_flight):
    loop = Loop(max_running=2, **in_flight)
    for _ in range(4):
        loop.add(20 * CHUNK, max_tokens=50)
    run(loop, 5)
    before = loop.num_computed
    loop.steps_to_finish(loop.add(100, priority=-1))
    assert loop.num_computed - before <= 99 + CHUNK * (loop.scheduler.config.num_steps_in_flight - 1)


def test_a_long_urgent_prompt_goes_before_short_ones():
    loop = Loop()
    urgent = loop.add(10 * CHUNK + 1, prefill_only=True, priority=-1)
    assert loop.steps_to_finish(urgent, each_step=lambda: loop.add(10, prefill_only=True)) == 10


def test_a_displaced_stream_goes_on_from_its_own_pages():
    loop = Loop(max_running=2)
    older, newer = loop.add(40, max_tokens=30, priority=5), loop.add(40, max_tokens=30, priority=1)
    run(loop, 10)
    assert loop.steps_to_finish(loop.add(10, priority=0)) == 2
    loop.steps_to_finish(older, newer)
    assert (older.counts.retractions, newer.counts.retractions) == (1, 0)
    assert (len(older.tokens), older.counts.recomputed_tokens) == (70, 0)


def test_a_full_pool_retracts_the_least_urgent_though_it_is_the_oldest():
    loop = Loop(num_pages=12)
    idle = loop.add(PAGE, max_tokens=8 * PAGE, priority=1)
    loop.step()
    urgent = loop.add(PAGE, max_tokens=8 * PAGE)
    loop.steps_to_finish(idle, urgent)
    assert idle.counts.retractions and not urgent.counts.retractions


def test_it_passes_a_stream_that_cannot_grow():
    loop = Loop(num_pages=8)
    loop.scheduler.allocator.allocate(4)  # as a copy in flight would hold them
    stalled = loop.add(3 * PAGE, max_tokens=4 * PAGE)
    run(loop, 2 * PAGE)
    assert len(stalled.tokens) == 4 * PAGE + 1
    assert loop.steps_to_finish(loop.add(10, priority=-1)) == 2


@pytest.mark.parametrize("num_stages", [1, 3])
def test_a_shared_prefix_is_as_urgent_as_its_most_urgent_waiter_and_is_computed_once(num_stages):
    loop, prefix = Loop(num_stages=num_stages), list(range(8 * CHUNK))
    idle = loop.add(1, prefix=prefix, prefill_only=True, priority=9)
    loop.step()
    usual = loop.add(50 * CHUNK + 1, prefill_only=True)
    urgent = loop.add(1, prefix=prefix, prefill_only=True, priority=-1)
    assert loop.steps_to_finish(urgent) <= 7 + 2 * (num_stages - 1)
    loop.steps_to_finish(idle, usual)
    assert loop.num_computed == 58 * CHUNK


def admitted(loop):
    """Leaves them filling, as a worker does while their pages are copied."""
    return [seq for seq, _ in loop.scheduler.admit()]


def test_it_waits_for_the_transfer_of_a_shared_page_only_if_that_is_as_urgent():
    loop, prefix = Loop(), list(range(4 * PAGE))
    first = loop.add(1, prefix=prefix)
    assert admitted(loop) == [first]
    loop.add(1, prefix=prefix)
    urgent = loop.add(1, prefix=prefix, priority=-1)
    assert admitted(loop) == [urgent]


def test_a_filling_sequence_keeps_its_room_until_its_copies_have_ended():
    loop = Loop(max_running=2)
    scheduler = loop.scheduler
    older, newer = loop.add(100), loop.add(100)
    assert admitted(loop) == [older, newer]
    loop.add(10)
    assert (admitted(loop), scheduler.take_interrupted()) == ([], [])
    urgent = loop.add(10, priority=-1)
    assert (admitted(loop), scheduler.take_interrupted()) == ([], [newer])
    assert (admitted(loop), scheduler.take_interrupted()) == ([], [])
    scheduler.start(newer)
    assert (newer.status, admitted(loop)) == (SequenceStatus.WAITING, [urgent])


def test_an_urgent_stream_grows_into_the_pages_of_a_filling_sequence():
    loop = Loop(num_pages=12)
    urgent = loop.add(PAGE, max_tokens=6 * PAGE, priority=-1)
    loop.step()
    filling = loop.add(9 * PAGE)
    assert admitted(loop) == [filling]
    run(loop, 3 * PAGE)
    assert loop.scheduler.take_interrupted() == [filling]
    loop.scheduler.start(filling)
    loop.steps_to_finish(urgent, filling)
    assert (urgent.counts.retractions, filling.counts.retractions) == (0, 1)


@pytest.mark.parametrize(
    ("threshold", "priority", "displaces"), [(10, -10, False), (10, -11, True), (math.inf, -99, False)]
)
def test_within_the_threshold_it_only_goes_first_in_the_queue(threshold, priority, displaces):
    loop = Loop(max_running=1, preemption_threshold=threshold)
    running, waiting = loop.add(5, max_tokens=20), loop.add(5)
    loop.step()
    loop.steps_to_finish(loop.add(5, priority=priority))
    assert (running.counts.retractions, waiting.finish_reason) == (displaces, None)


def test_short_requests_that_it_could_not_displace_do_not_pass_it():
    loop = Loop(num_pages=64, preemption_threshold=math.inf)
    loop.add(20 * PAGE, max_tokens=30)
    loop.step()
    large = loop.add(50 * PAGE, priority=-1)
    assert loop.steps_to_finish(large, each_step=lambda: loop.add(PAGE, max_tokens=200)) < 40


def test_a_suspects_trial_goes_before_any_priority():
    loop = Loop(max_running=1, preemption_threshold=math.inf)
    urgent = loop.add(5, max_tokens=50, priority=-9)
    loop.step()
    suspect = loop.add(5, priority=9)
    loop.scheduler.set_standing(suspect, Standing.SUSPECT)
    assert (loop.steps_to_finish(suspect), urgent.counts.retractions) == (2, 1)


def test_any_mix_of_priorities_finishes_whole_and_leaves_the_pool_clean():
    num_retractions = 0
    for seed in range(60):
        rng = random.Random(seed)
        in_flight = rng.choice([{}, {"num_stages": 2}, {"overlaps_steps": True}])
        threshold = rng.choice([0, 0, 1, math.inf])
        loop = Loop(rng.choice([32, 64]), rng.choice([1, 3, 8]), preemption_threshold=threshold, **in_flight)
        sequences = []
        for _ in range(12):
            settings = {"prefix": range(rng.choice([0, 40])), "prefill_only": rng.random() < 0.3}
            sequences.append(loop.add(rng.randint(2, 400), rng.randint(1, 20), priority=rng.randint(-2, 2), **settings))
            run(loop, rng.randint(0, 3))
        loop.steps_to_finish(*sequences)
        run(loop, 2)
        assert all(seq.num_left == 0 for seq in sequences) and loop.scheduler.allocator.num_held == 0, seed
        num_retractions += loop.scheduler.num_retractions
    assert num_retractions > 100


def test_a_step_has_few_tokens_that_ask_for_a_whole_vocabulary_of_logprobs():
    scheduler = Scheduler(SchedulerConfig(4096, PAGE, CHUNK, max_running=64))

    def add(length, **settings):
        seq = scheduler.new_sequence(str(len(scheduler.waiting)), [length] * length, length, SequenceParams(**settings))
        scheduler.add(seq)

    def next_step():
        for seq, _ in scheduler.admit():
            scheduler.start(seq)
        return scheduler.schedule().plan.sequences

    add(200, prompt_logprobs=150_000, first_scored=31)
    for logprobs in [150_000] * 8 + [20] * 8:
        add(1, logprobs=logprobs)
    scored, *decoding = next_step()
    assert (scored.num_tokens, len(decoding)) == (30 + 2, 8)
    scheduler.update([StepResult(), *(StepResult(tokens=[0]) for _ in decoding)], 0.01)
    scheduler.remove(scheduler.running[0])
    assert len(next_step()) == 2 + 8
