"""Bad words and thinking budgets, which depend on the answer so far."""

import pytest

from kvbaton.engine.sampling.token_rules import forced_by_budget, has_spent_budget
from kvbaton.engine.scheduler.sequence import SequenceParams, ThinkingBudget
from tests.support import tiny

OPEN, CLOSE, CALL = 100, 101, 102


@pytest.mark.parametrize(
    ("answer", "is_spent"),
    [
        ([OPEN, 1, 1], False),
        ([OPEN, 1, 1, 1], True),
        ([1, OPEN, 1, 1], False),
        ([1, OPEN, 1, 1, 1], True),
        ([OPEN, 1, 1, 1, 1, 1, 1], True),  # a grammar has made it finish a character
        ([OPEN, 1, CLOSE, 1], False),
        ([OPEN, 1, CALL, 1], False),
        ([1, 1, 1, 1], False),
        ([1, 1, OPEN, 1, 1, 1], False),  # content that quotes the tag
    ],
)
def test_only_reasoning_that_is_still_open_spends_it(answer, is_spent):
    assert has_spent_budget(ThinkingBudget(3, OPEN, (CLOSE, CALL)), answer) == is_spent


def test_a_closing_tag_of_several_tokens_is_forced_whole():
    budget = ThinkingBudget(2, None, (CLOSE, CALL), rest_of_tag=(7, 8))
    answer = [1, 1, CLOSE, 7, 8, 1]
    assert [forced_by_budget(budget, answer[:length]) for length in range(7)] == [None, None, CLOSE, 7, 8, None, None]
    assert forced_by_budget(budget, [1, CLOSE]) is None  # the model's own tag


def test_drafts_that_stay_on_the_device_and_overlapping_steps_change_no_token(checkpoints):
    bias = tuple((token, 50.0) for token in range(4))
    rules = {"logit_bias": bias, "bad_words": ((0, 0), (1, 2, 1)), "temperature": 5, "max_tokens": 40}
    requests = [
        (tiny.prompt(9), SequenceParams(seed=budget, thinking_budget=ThinkingBudget(budget, None, (CLOSE,)), **rules))
        for budget in range(8)
    ]
    expected = tiny.engine(checkpoints["deepseek"], speculative_algorithm="none").generate(requests)
    answers = tiny.deferring_engine(checkpoints["deepseek"]).generate(requests)
    assert [answer.tokens for answer in answers] == [answer.tokens for answer in expected]
    assert [answer.tokens.index(CLOSE) for answer in answers] == list(range(8))
    assert not any(bytes(word) in bytes(answer.tokens) for answer in answers for word in rules["bad_words"])
    assert sum(answer.counts.accepted_tokens for answer in answers)
