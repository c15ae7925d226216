"""A reply says how much of its prompt was computed, and why a turn missed the last answer's pages."""

import random
from array import array
from types import SimpleNamespace

import pytest

from kvbaton.engine.scheduler.sequence import Counts
from kvbaton.server.api.generation.cache_misses import MISS_CAUSES
from kvbaton.server.api.generation.usage import count_cached
from kvbaton.server.protocol.messages import Gone, Output, Outputs, WrittenAnswer
from kvbaton.server.router.answer_log import AnswerLog
from tests.server.router.test_dispatcher import PAGE, add_workers, dispatcher_with, submit, tell_cached
from tests.support.deploy import Api, body, free_port, until
from tests.support.turns import cached


def choice(length, spans):
    return SimpleNamespace(prompt=[0] * length, counts=Counts(computed_spans=tuple(spans)), has_run_prompt=True)


def test_a_token_is_cached_if_no_worker_computed_it_for_any_choice():
    rng = random.Random(0)
    for _ in range(300):
        length = rng.randint(1, 30)
        spans = [[sorted(rng.sample(range(40), 2)) for _ in range(rng.randint(0, 3))] for _ in range(2)]
        computed = {position for own in spans for span in own for position in range(*span)}
        assert count_cached([choice(length, own) for own in spans]) == len(set(range(length - 1)) - computed)


def test_what_was_computed_for_a_worker_that_died_before_it_could_say_so_is_no_cache_hit():
    dispatcher, prompt, total = dispatcher_with([4096] * 2), list(range(100)), Counts()
    add_workers(dispatcher, [4096], "prefill")
    tell_cached(dispatcher, "prefill0", prompt[: 2 * PAGE])
    seq = submit(dispatcher, prompt, deliver=lambda output: total.add(output.counts))
    tell_cached(dispatcher, "prefill0", prompt)
    dispatcher.receive(seq.worker.info.id, Gone())
    dispatcher.receive(seq.worker.info.id, Outputs([Output(seq.id, 0), Output(seq.id, 1, [7])]))
    assert count_cached([choice(100, total.computed_spans)]) == 2 * PAGE


def test_the_counts_of_replies_add_up_to_what_the_workers_computed(pair):
    for more in {}, {"n": 3}, {"prompt_logprobs": 1}, {"prompt_logprobs": 1, "n": 2}:
        request = body(50, 4, cache_salt=f"true counts {more}", **more)
        for is_first in True, False:
            before = pair.metric("prefill_tokens_total")
            num_cached = cached(pair.complete(request))
            computed = pair.metric("prefill_tokens_total") - before
            if "prompt_logprobs" in more:  # scoring computes it all, and the hand-off the last page again
                assert num_cached == 0 and computed >= 49
            else:
                assert (num_cached, computed) == ((0, 49) if is_first else (48, 1))


def test_a_prompt_that_was_never_looked_up_is_no_cache_hit(pair):
    assert cached(pair.complete(body(50, 0, cache_salt="nothing to compute", logprobs=None))) == 0


def test_the_answer_log_is_bounded_and_follows_the_choice_that_the_client_kept():
    log = AnswerLog(max_bytes=3000)

    def add(parent, tokens):
        log.add(WrittenAnswer(parent, array("I", tokens).tobytes(), answer_start=2))

    for tokens in [1, 2, 3, 4, 5, 6], [1, 2, 7, 8, 9, 9]:
        add(b"a", tokens)
    assert log.find_departure([1, 2, 3, 4, 0, 0, 0], [b"a"], page_size=2) is None  # it has both whole pages
    departure = log.find_departure([1, 2, 3, 0, 0, 0, 0], [b"a"], page_size=2)
    assert (departure.position, departure.num_missed) == (3, 2)
    for parent in range(8):
        add(bytes([parent]), [1, 2, 3, 4])
    assert log.find_departure([1, 2, 3, 0, 0, 0, 0], [b"a"], page_size=2) is None


@pytest.fixture(scope="module")
def other_router(forced_pair):
    port = free_port()
    router = forced_pair.start("router", {"port": port, "bootstrap": forced_pair.address})
    api = Api(f"http://127.0.0.1:{port}")
    until(lambda: api.healthy() and [worker["state"] for worker in api.workers()] == ["ready"] * 2)
    yield SimpleNamespace(api=api, log=router.log)
    router.process.terminate()
    router.process.join()


def misses(reply):
    return {cause: reply["stats"][cause] for cause in MISS_CAUSES if reply["stats"][cause]}


def num_lost(first, second):
    """Counts the tokens in the first turn's whole pages that the second did not find."""
    return (first["usage"]["total_tokens"] - 1) // PAGE * PAGE - cached(second)


def test_any_router_says_why_a_chat_missed_the_last_answer(forced, other_router):
    reasoning, content = "The user greets me, so I should greet them back.", "Hello to you too, and good morning."
    forced.script.add("Greetings", f"{reasoning}</think>{content}")

    def two_turns(**answer):
        request = {"chat_template_kwargs": {"enable_thinking": True}, "cache_salt": f"misses {answer}"}
        asked = [{"role": "user", "content": "Greetings"}]
        first = forced.complete(request | {"messages": asked}, "/v1/chat/completions")
        asked += [{"role": "assistant", **answer}, {"role": "user", "content": "Again"}]
        second = other_router.api.complete(request | {"messages": asked, "max_tokens": 1}, "/v1/chat/completions")
        return second, num_lost(first, second)

    reply, lost = two_turns(reasoning_content=reasoning, content=content)
    assert (misses(reply), lost) == ({}, 0)
    until(lambda: f"fetched_tokens {reply['stats']['fetched_tokens']}" in other_router.log())
    reply, lost = two_turns(reasoning_content=reasoning, content="Hello there.")
    assert misses(reply) == {"edited_tokens": lost}
    reply, lost = two_turns(content="This is another conversation.")
    assert misses(reply) == {}
    reply, lost = two_turns(content=content)
    assert misses(reply) == {"dropped_reasoning_tokens": lost}
    until(lambda: f"dropped_reasoning_tokens {lost}" in other_router.log())
    assert other_router.api.metric("dropped_reasoning_tokens_total") == lost


def test_a_turn_says_that_its_text_was_split_otherwise_than_the_model_wrote_it(forced):
    start, rest = "The tag is spelled ", "<think>, with angle brackets around it."
    forced.script.add("Spell the tag", start + rest[:3], rest[3:])  # so the tag is not its own token
    first = forced.complete({"prompt": "Spell the tag. ", "max_tokens": 99})
    reply = forced.complete({"prompt": f"Spell the tag. {first['choices'][0]['text']} Thanks.", "max_tokens": 1})
    assert misses(reply) == {"retokenized_tokens": num_lost(first, reply)}
    assert cached(reply) == 32  # the whole pages before the tag
