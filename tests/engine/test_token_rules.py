"""When a thinking budget is spent."""

import pytest

from kvbaton.engine.sequence import ThinkingBudget
from kvbaton.engine.token_rules import has_spent_budget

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
