"""Counts a request's tokens, for its reply's `usage`."""

from typing import NamedTuple

from kvbaton.server.api.generation.choice import Choice, count_not_computed


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int  # among the prompt tokens
    completion_tokens: int
    reasoning_tokens: int  # among the completion tokens


def count_cached(siblings: list[Choice]) -> int:
    """Counts the tokens of a prompt that no worker computed for any of these choices of it."""
    if not any(choice.has_run_prompt for choice in siblings):
        return 0
    spans = (span for choice in siblings for span in choice.counts.computed_spans)
    return count_not_computed(len(siblings[0].prompt), spans)


def count_usage(choices: list[Choice], choices_per_prompt: int) -> Usage:
    """Counts each prompt once, however many choices it has."""
    prompt_tokens = 0
    cached_tokens = 0
    for start in range(0, len(choices), choices_per_prompt):
        siblings = choices[start : start + choices_per_prompt]
        prompt_tokens += len(siblings[0].prompt)
        cached_tokens += count_cached(siblings)
    return Usage(
        prompt_tokens=prompt_tokens,
        cached_tokens=cached_tokens,
        completion_tokens=sum(choice.num_generated for choice in choices),
        reasoning_tokens=sum(choice.num_reasoning for choice in choices),
    )
