"""Random conversations with the default drafts in a small pool, against an engine that caches and drafts nothing."""

import random

import pytest

from kvbaton.engine.scheduler.sequence import SequenceParams
from tests.engine.test_ends import FAMILIES
from tests.support import tiny

_MAX_LENGTH = 330


def random_turn(rng, histories):
    """Goes on from the end of an earlier turn, from near it, from anywhere in it, or from nothing."""
    history = rng.choice(histories)
    kept = history[: len(history) - rng.choice([0, 0, 1, rng.randrange(12), rng.randrange(60)])]
    prompt = kept[:_MAX_LENGTH] + rng.choices(range(70, 80), k=rng.choice([1, 2, 9, 40]))
    # With few tokens to choose from, answers repeat themselves, and so get runs from the context.
    settings = rng.choice([{}, {"allowed_token_ids": (70, 71, 72)}, {"allowed_token_ids": (70,)}])
    if rng.random() < 0.3:
        settings = settings | {"stop_token_ids": (72,), "min_tokens": rng.randrange(20)}
    return prompt, SequenceParams(rng.randrange(20, 45), temperature=rng.choice([0, 0.6]), logprobs=1, **settings)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
@pytest.mark.parametrize("variant", FAMILIES)
def test_no_mixture_of_ends_runs_and_retractions_changes_a_bit(checkpoints, variant, seed):
    rng = random.Random(f"{variant} {seed}")
    page_size = FAMILIES[variant]["page_size"]
    plain = tiny.engine(
        checkpoints[variant], page_size=page_size, speculative_algorithm="none", disable_radix_cache=True
    )
    engine = rng.choice([tiny.engine, tiny.deferring_engine])(
        checkpoints[variant],
        page_size=page_size,
        speculative_num_steps="auto",
        chunked_prefill_size=rng.randrange(5, 90),
        max_total_tokens=rng.choice([600, 1200]),
    )
    histories = [[]]
    num_ends_hit = 0
    for _ in range(6 if seed == 0 else 25):
        turns = [random_turn(rng, histories[-6:]) for _ in range(rng.randrange(1, 6))]
        for (prompt, _), answer, expected in zip(turns, engine.generate(turns), plain.generate(turns), strict=True):
            assert (answer.tokens, answer.logprobs) == (expected.tokens, expected.logprobs)
            histories.append(prompt + answer.tokens)
            num_ends_hit += answer.counts.cached_tokens % page_size > 0
        assert engine.scheduler.allocator.num_held == 0
    assert num_ends_hit > 0
