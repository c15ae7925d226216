"""Replies with many logprobs or long echoes: limited, kept compactly, and written a piece at a time."""

import asyncio
import json
import tracemalloc
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvbaton.engine.scheduler.sequence import LogprobEntry
from kvbaton.server.api.generation import logprobs
from kvbaton.server.api.generation.choice import Delta
from kvbaton.server.api.generation.logprobs import LogprobTable, TokenLogprob
from kvbaton.server.api.generation.reply import Reply
from kvbaton.server.api.http.lazy_json import encode_lazily
from kvbaton.text.chat_parser import Part
from tests.server.api.test_api import CHAT, HELLO
from tests.support import tiny
from tests.support.deploy import body, join, until

seeded = settings(max_examples=40, deadline=None, derandomize=True, database=None)
ids = st.integers(0, 1 << 20)
floats = st.floats(allow_nan=False)
rows = st.builds(
    TokenLogprob, ids, st.none() | st.builds(LogprobEntry, floats, st.lists(st.tuples(ids, floats)), ids), ids
)


def table_of(rows):
    table = LogprobTable()
    for row in rows:
        table.append(*row)
    return table


@seeded
@given(st.lists(rows), st.lists(rows))
def test_a_table_gives_back_what_it_was_given(first, second):
    table = table_of(first)
    table.extend(table_of(second))
    assert list(table) == first + second


@seeded
@given(st.text("\0[a"), st.integers(0, 100))
def test_lazy_arrays_are_written_as_lists_are(text, length):
    def content(array):
        return {text: array([text] * length), "inner": [{"numbers": array(range(length))}, text]}

    assert b"".join(encode_lazily(content(iter))).decode() == json.dumps(content(list), separators=(",", ":"))


def test_a_kept_logprob_takes_under_16_bytes():
    delta = Delta(
        [Part("content", "word")], table_of([(1, LogprobEntry(-1.0, [(2, -2.0)] * 20), 0)]), draft_marks=[False]
    )
    total = Delta()
    tracemalloc.start()
    for _ in range(5000):
        total.extend(delta)
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size < 16 * total.logprobs.num_logprobs
    assert "".join(part.text for part in total.parts) == "word" * 5000


@pytest.mark.parametrize(
    "request_",
    [
        body([[1]] * 8, 781, n=128, logprobs=20),  # 780 tokens would fit
        body([[1] * 781] * 8, 0, n=128, logprobs=20, echo=True, stream=True),
    ],
    ids=["whole", "echoed"],
)
def test_too_many_logprobs_are_refused_before_any_is_computed(pair, request_):
    before = pair.metric("prompt_tokens_total")
    response = pair.http.post("/v1/completions", json=request_)
    assert (response.status_code, "at most 16777216 logprobs" in response.text) == (400, True)
    assert pair.metric("prompt_tokens_total") == before


def test_a_chat_without_max_tokens_is_counted_as_it_grows(monkeypatch):
    """The real limit takes minutes to reach, so this one is lower and the tokens are made up."""

    class Endless:
        request, finished = SimpleNamespace(stream=False, choices=[None]), False
        begin = wake = Mock()
        submit = wait = AsyncMock()

        def take_deltas(self):
            yield 0, Delta(logprobs=table_of([(1, LogprobEntry(-1.0, [(2, -2.0)] * 20), 0)]))

        def end(self, outcome):
            outcomes.append(outcome)

    async def send(message):
        sent.append(message)

    monkeypatch.setattr(logprobs, "MAX_KEPT_LOGPROBS", 1000)
    sent, outcomes = [], []
    asyncio.run(Reply(Endless(), None)({"type": "http", "path": CHAT}, asyncio.Event().wait, send))
    assert (sent[0]["status"], outcomes) == (400, ["error"])
    assert b"at most 1000 logprobs" in sent[1]["body"]


def test_a_chat_with_every_logprob_and_no_max_tokens_is_served(pair):
    request = {"messages": HELLO, "n": 128, "logprobs": True, "top_logprobs": 20, "logit_bias": {str(tiny.EOS): 100}}
    choices = pair.complete(request, CHAT)["choices"]
    assert [len(choice["logprobs"]["content"][0]["top_logprobs"]) for choice in choices] == [20] * 128


def test_a_reply_of_many_chunks_is_its_choices_asked_for_alone(pair):
    request = body(300, 3, n=3, logprobs=20, echo=True)
    response = pair.http.post("/v1/completions", json=request)
    assert response.headers["transfer-encoding"] == "chunked"
    for choice in response.json()["choices"]:
        with pair.stream(request | {"n": 1, "seed": choice["seed"]}) as events:
            assert join(list(events))["choices"] == [choice | {"index": 0}]
    small = pair.http.post("/v1/completions", json=body(5, 2))
    assert int(small.headers["content-length"]) == len(small.content)


def test_a_slow_reader_stops_its_own_request_and_no_other(forced):
    """Nothing is forced here. That deployment has the large pool that 32 choices need."""
    request = body(20, 400, n=32, logprobs=20)  # far more than the sockets hold
    other = body(20)
    others_choices = forced.complete(other)["choices"]
    suspended, generated = map(forced.metric, ("num_held_for_reader_total", "generation_tokens_total"))
    with forced.stream(request) as events:
        until(lambda: forced.metric("num_held_for_reader_total") == suspended + 32)
        until(lambda: not forced.metric("kv_pages_held"))
        assert forced.metric("generation_tokens_total") < generated + 32 * 400
        assert forced.complete(other)["choices"] == others_choices
        events = list(events)
    for index in 0, 31:
        own = join([event for event in events if event["choices"][0]["index"] == index])["choices"][0]
        alone = request | {"n": 1, "seed": own["seed"], "cache_salt": f"alone {index}"}
        assert own | {"index": 0} == forced.complete(alone)["choices"][0]
    forced.wait_clean()
