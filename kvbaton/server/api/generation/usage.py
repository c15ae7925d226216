"""Counts a request's tokens, for its reply's `usage`."""

from typing import NamedTuple

from kvbaton.server.api.generation.choice import Choice


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int  # among the prompt tokens
    completion_tokens: int
    reasoning_tokens: int  # among the completion tokens


def count_cached(siblings: list[Choice]) -> int:
    """Counts the tokens of a prompt that no worker computed for any of these choices of it.

    A token that was computed twice, as after a retraction, counts once. The last token is always
    computed, since its logits give the first new one.
    """
    if not any(map(_has_run_prompt, siblings)):
        return 0
    num_cacheable = len(siblings[0].prompt) - 1
    num_cached = 0
    position = 0  # all before it is accounted for
    for start, stop in sorted(span for choice in siblings for span in choice.counts.computed_spans):
        num_cached += max(0, min(start, num_cacheable) - position)
        position = max(position, stop)
    return num_cached + max(0, num_cacheable - position)


def _has_run_prompt(choice: Choice) -> bool:
    """A prompt was not cached just because its request ended before anything was computed."""
    was_scored = choice.params.prompt_logprobs is not None and choice.finish_reason == "length"
    return choice.num_generated > 0 or was_scored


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
