"""Applies a request's rules for single tokens: biases, allowed tokens, bad words, a thinking budget."""

from bisect import bisect_left
from collections import defaultdict
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from kvbaton.engine.runner.device import upload
from kvbaton.engine.scheduler.sequence import SequenceParams, ThinkingBudget

_MAX_OPENING_TOKENS = 2  # the tag that opens the reasoning may follow a line break
_MAX_CLOSING_DELAY = 4  # a grammar first completes a character, which has at most four bytes


class TokenRules:
    """Holds `logit_bias`, `allowed_token_ids` and `bad_words`, in a form that a step applies quickly.

    The logits of a draft head may stop short of the vocabulary.
    """

    def __init__(self, params: SequenceParams, vocab_size: int, device: torch.device) -> None:
        bias = sorted(params.logit_bias)
        self._biased_tokens = [token for token, _ in bias]
        self._bias_indices = upload(self._biased_tokens, device, np.int64)
        self._bias_values = upload([value for _, value in bias], device, np.float32)
        self._is_forbidden: Tensor | None = None
        if params.allowed_token_ids:
            is_forbidden = np.ones(vocab_size, np.bool_)
            is_forbidden[list(params.allowed_token_ids)] = False
            self._is_forbidden = upload(is_forbidden, device, np.bool_)
        # The last token of each bad word, by the tokens before it.
        self._last_tokens: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for word in params.bad_words:
            self._last_tokens[word[:-1]].append(word[-1])
        self._prefix_lengths = {len(prefix) for prefix in self._last_tokens}

    def add_bias(self, logits: Tensor) -> None:
        count = bisect_left(self._biased_tokens, len(logits))
        if count:
            logits[self._bias_indices[:count]] += self._bias_values[:count]

    def keep_allowed(self, logits: Tensor) -> None:
        if self._is_forbidden is not None:
            logits.masked_fill_(self._is_forbidden[: len(logits)], -torch.inf)

    def bad_next_tokens(self, answer: list[int]) -> list[int]:
        """Returns the tokens that would complete a bad word."""
        tokens: list[int] = []
        for length in self._prefix_lengths:
            if length <= len(answer):
                ending = tuple(answer[len(answer) - length :])
                tokens += self._last_tokens.get(ending, ())
        return tokens


class TokenRulesCache:
    """Shares one `TokenRules` among sequences with equal rules, such as the choices of a request."""

    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self._vocab_size = vocab_size
        self._device = device
        self._in_use: WeakValueDictionary[tuple[object, ...], TokenRules] = WeakValueDictionary()

    def get(self, params: SequenceParams) -> TokenRules:
        key = (params.logit_bias, params.allowed_token_ids, params.bad_words)
        rules = self._in_use.get(key)
        if rules is None:
            rules = TokenRules(params, self._vocab_size, self._device)
            self._in_use[key] = rules
        return rules


def lengths_near_budget(budget: ThinkingBudget) -> range:
    """Returns the lengths of an answer at which the budget can force a token."""
    slack = _MAX_OPENING_TOKENS + _MAX_CLOSING_DELAY + len(budget.rest_of_tag)
    return range(budget.num_tokens, budget.num_tokens + slack)


def forced_by_budget(budget: ThinkingBudget, answer: list[int]) -> int | None:
    """Returns the next token of the tag that closes the reasoning, if the budget is spent and the tag is not whole."""
    if len(answer) not in lengths_near_budget(budget):
        return None
    tag = [budget.end_tokens[0], *budget.rest_of_tag]
    for num_written, token in enumerate(tag):
        tag_start = len(answer) - num_written
        if tag_start >= 0 and answer[tag_start:] == tag[:num_written] and has_spent_budget(budget, answer[:tag_start]):
            return token
    return None


def has_spent_budget(budget: ThinkingBudget, answer: list[int]) -> bool:
    """Returns whether the answer is still reasoning, and its next token must close that."""
    if len(answer) not in lengths_near_budget(budget):
        return False
    if budget.start_token is None:
        reasoning = answer
    elif budget.start_token in answer[:_MAX_OPENING_TOKENS]:
        reasoning = answer[answer.index(budget.start_token) + 1 :]
    else:
        return False
    return len(reasoning) >= budget.num_tokens and set(budget.end_tokens).isdisjoint(reasoning)
