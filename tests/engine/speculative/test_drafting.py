"""The n-gram drafter, a new drafter, the draft depth's tuner, and the pages' carries."""

import random
from functools import partial

import pytest
import torch

from kvbaton.engine.runner.device import SampledTokens
from kvbaton.engine.runner.sequences import RunnerSequence, SequenceStep
from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.engine.scheduler.step import ScheduledSequence, StepResult
from kvbaton.engine.scheduler.tuner import MAX_AUTO_DEPTH, DraftDepthTuner
from kvbaton.engine.speculative.carries import carry_pages
from kvbaton.engine.speculative.drafter import Drafter
from kvbaton.engine.speculative.ngram import NgramDrafter
from kvbaton.engine.speculative.registry import DRAFTERS
from tests.support import tiny


def scheduled(depth, serial=0):
    return ScheduledSequence(slot=serial, serial=serial, num_drafts=depth)


def test_ngram_drafts_continue_the_longest_latest_match():
    cases = [[1, 2, 3, 4, 9, 2, 5, 1, 2], [7, 8, 7], [1, 2, 3]]
    parts = [SequenceStep(RunnerSequence(0, 0, tokens=tokens), 0, 0, num_drafts=3) for tokens in cases]
    assert NgramDrafter(tools=None).draft(parts) == [[3, 4, 9], [8, 7, 8], []]


class BlockDrafter(Drafter):
    """Asks for more slots than its drafts need, as a drafter that always runs a whole block does."""

    @staticmethod
    def num_slots(num_drafts):
        return 20

    def draft(self, parts):
        for part in parts:
            longest = part.seq.prompt_length + part.seq.params.max_tokens - 1
            assert len(part.seq.pages) * self.tools.page_size >= min(part.start + 20, longest)
        return [[1] * part.num_drafts for part in parts]


@pytest.mark.parametrize("make_engine", [tiny.engine, tiny.deferring_engine])
def test_a_new_drafter_is_one_line_of_the_registry_and_gets_the_slots_that_it_asks_for(
    checkpoints, monkeypatch, make_engine
):
    requests = [(tiny.prompt(9), SequenceParams(40, logprobs=0))]
    (expected,) = tiny.engine(checkpoints["deepseek"]).generate(requests)
    monkeypatch.setitem(DRAFTERS, "block", f"{__name__}:BlockDrafter")
    (answer,) = make_engine(checkpoints["deepseek"], speculative_algorithm="block").generate(requests)
    assert (answer.tokens, answer.logprobs) == (expected.tokens, expected.logprobs)
    assert answer.drafts[0] == [1, 1, 1]


def simulated_rate(depth, steps, chance, cost, drift=0, block_cost=0):
    """Tokens a second. With drift the machine has slow spells, which are larger than what a draft costs."""
    rng, tokens, seconds = random.Random(0), 0, 0
    for step in range(steps):
        drafts, right = depth.choose(1), [rng.random() < chance for _ in range(MAX_AUTO_DEPTH + bool(block_cost))]
        accepted, took = [*right[:drafts], False].index(False), 1 + cost * drafts + block_cost * bool(drafts)
        result = StepResult([1] * drafts, [1] * accepted + [2])
        depth.observe([scheduled(depth=drafts)], [result], took * (1 + drift * (step // 45 % 2)))
        tokens, seconds = tokens + 1 + accepted, seconds + took
    return tokens / seconds


@pytest.mark.parametrize(("chance", "cost"), [(0.95, 0.1), (0, 0.1), (0.1, 0.2), (0.45, 0.2), (0.45, 0.8)])
@pytest.mark.parametrize("drift", [0, 0.6])
def test_auto_depth_comes_close_to_the_best_fixed_one(chance, cost, drift):
    best = max(simulated_rate(DraftDepthTuner(fixed), 2000, chance, cost) for fixed in range(MAX_AUTO_DEPTH + 1))
    assert simulated_rate(DraftDepthTuner(None), 2000, chance, cost, drift) > 0.97 * best


@pytest.mark.parametrize(("chance", "block_cost"), [(0.95, 0.1), (0.8, 1), (0.3, 1)])
def test_auto_depth_knows_that_a_block_drafters_first_draft_pays_for_all(chance, block_cost):
    """In the second case one draft is a loss, and five are a gain."""
    rate = partial(simulated_rate, steps=4000, chance=chance, cost=0.05, block_cost=block_cost)
    assert rate(DraftDepthTuner(None, block_size=5)) > 0.97 * max(rate(DraftDepthTuner(fixed)) for fixed in range(6))


def test_auto_depth_drafts_again_soon_after_a_text_that_it_could_not_guess():
    depth = DraftDepthTuner(None)
    simulated_rate(depth, 2000, 0, 0.2)
    assert simulated_rate(depth, 300, 0.6, 0.2) > 1.2


@pytest.mark.parametrize("early_cost", [0.3, 1.5], ids=["idle host", "busy host"])
def test_a_new_tuner_does_not_give_up_after_a_few_misses(early_cost):
    """The first four drafts of an answer miss, and every second one after them is right."""
    tuner = DraftDepthTuner(None)
    num_drafted = num_accepted = 0
    for _ in range(55):
        depth = tuner.choose(1)
        is_early = num_drafted < 4
        accepted = int(depth > 0 and not is_early and num_drafted % 2 == 0)
        seconds = 1 + depth * (early_cost if is_early else 0.3)
        tuner.observe([scheduled(depth=depth)], [StepResult([1] * depth, [1] * accepted + [2])], seconds)
        num_drafted += depth > 0
        num_accepted += accepted
    assert num_accepted >= 10


@pytest.mark.parametrize(("chances", "drafts"), [((0.8, 0.8, 0), False), ((0.6,) * 3, True), ((0.8,) * 7 + (0,), True)])
def test_auto_depth_does_not_slow_one_of_a_few_streams_for_the_others_sake(chances, drafts):
    depth, rng, chosen = DraftDepthTuner(None), random.Random(0), []
    for _ in range(300):
        chosen.append(deep := depth.choose(len(chances)))
        sequences = [scheduled(depth=deep, serial=i) for i in range(len(chances))]
        runs = [[*(rng.random() < chance for _ in range(deep)), False].index(False) for chance in chances]
        depth.observe(sequences, [StepResult([1] * deep, [1] * run + [2]) for run in runs], 1 + 0.3 * deep)
    assert (sum(map(bool, chosen)) > 200) if drafts else (sum(map(bool, chosen)) < 100)


@pytest.mark.parametrize("on_device", [False, True])
def test_the_carries_of_the_worked_example(on_device):
    sampled = SampledTokens(100, 7, torch.device("cpu"), on_device)
    drafts, samples = (sampled.add(torch.tensor(tokens, dtype=torch.int32)) for tokens in ([1, 2, 3], [1, 2, 8, 9]))
    part = SequenceStep(RunnerSequence(0, 0, pages=[30, 10, 20]), start=6, stop=7, samples=True, drafts=drafts)
    assert carry_pages([part], samples, sampled, page_size=4).tolist() == [-1, 10, 20, -1]
