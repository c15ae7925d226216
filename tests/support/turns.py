"""Conversations of token ids, for real deployments."""

from tests.support import tiny
from tests.support.deploy import body

MOST_EXTRA_TOKENS = 16  # where ends are kept, a turn computes at most so many of those that it shares with the last


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def next_turn(request, reply, num_new=5, max_tokens=12, **more):
    """The earlier prompt, its answer, and a few new tokens."""
    prompt = request["prompt"] + reply["choices"][0]["token_ids"] + tiny.prompt(num_new)
    return body(prompt, max_tokens, cache_salt=request["cache_salt"], **more)


def in_whole_pages(reply, page_size):
    """Counts the tokens that a turn leaves in whole pages. No page has its last token."""
    return (reply["usage"]["total_tokens"] - 1) // page_size * page_size


def check_second_turn(cluster, reference, length=20, answer_length=22, salt="two turns", **check):
    """The prefill worker fetches the first turn's answer from the decode worker, and so does not compute it."""
    page_size = cluster.options["page_size"]
    first = body(length, answer_length, cache_salt=salt)
    first_reply = cluster.complete(first)
    before = cluster.metric("prefill_tokens_total")
    second = next_turn(first, first_reply, max_tokens=6)
    (reply,) = reference.check(cluster, [second], **check)
    history = in_whole_pages(first_reply, page_size)
    assert cluster.metric("prefill_tokens_total") - before == len(second["prompt"]) - 1 - history
    assert cached(reply) == history
    assert reply["stats"]["fetched_tokens"] >= history - (length - 1) // page_size * page_size > 0
    return reply
