"""The limits on bodies: each can be read by the client that broke it, and none stands in an ordinary body's way."""

import asyncio
import json
import socket
import threading
import urllib.error
import urllib.request
from contextlib import ExitStack

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvbaton.server.api.http.body import MAX_CONTAINERS, Body, count_containers
from kvbaton.server.api.http.intake import MAX_BODY_BYTES, MAX_PENDING_BYTES, Intake
from tests.server.api.test_api import CHAT, HELLO
from tests.support.deploy import body, until

texts = st.text('[]{}"\\ a界', max_size=6)
values = st.recursive(st.integers() | texts, lambda inner: st.lists(inner) | st.dictionaries(texts, inner))


def containers_in(value):
    if not isinstance(value, list | dict):
        return 0
    return 1 + sum(map(containers_in, value.values() if isinstance(value, dict) else value))


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(values, st.booleans())
def test_brackets_count_only_outside_strings(value, ensure_ascii):
    assert count_containers(json.dumps(value, ensure_ascii=ensure_ascii).encode()) == containers_in(value)


def test_json_in_a_string_is_only_text_unless_it_will_be_parsed(pair):
    text = json.dumps([[]] * MAX_CONTAINERS)
    assert pair.complete(body(5, 1, user=text))["choices"]
    called = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": text}}]}
    response = pair.http.post(CHAT, json={"messages": [*HELLO, called]})
    assert (response.status_code, "100000 arrays and objects" in response.text) == (400, True)


@pytest.mark.parametrize(
    ("path", "chunked", "status"), [("/tokenize", False, 413), ("/tokenize", True, 413), ("/nowhere", False, 404)]
)
def test_a_client_that_sends_everything_first_can_read_its_refusal(pair, path, chunked, status):
    """urllib also asks for the connection to be closed after the reply."""
    content = b" " * (MAX_BODY_BYTES + 1)
    with pytest.raises(urllib.error.HTTPError) as refused:
        urllib.request.urlopen(pair.url + path, iter([content] * 3) if chunked else content, timeout=60)
    assert refused.value.status == status
    assert json.load(refused.value)["error"]["message"]


def test_a_body_at_the_limit_is_served(pair):
    assert pair.http.post("/tokenize", content=b'{"prompt": "x"}'.ljust(MAX_BODY_BYTES)).status_code == 200


def test_waiting_bodies_are_bounded_and_leave_room_for_ordinary_ones(pair):
    def post_large():
        return pair.http.post("/tokenize", content=b'{"prompt": "x"}'.ljust(100_000))

    def announce(size, headers=b""):
        connection = socket.create_connection(("127.0.0.1", pair.http.base_url.port))
        connection.sendall(b"POST /tokenize HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n%s\r\n" % (size, headers))
        return connection

    def has_no_room_for(size):
        """It sends no body, which would take room from the others."""
        with announce(size, b"Expect: 100-continue\r\n") as asking:
            return b" 429 " in asking.recv(100)

    with ExitStack() as stack:
        for _ in range(MAX_PENDING_BYTES // MAX_BODY_BYTES):
            stack.enter_context(announce(MAX_BODY_BYTES)).sendall(b" " * (MAX_BODY_BYTES - 1))
        until(lambda: has_no_room_for(100_000))
        assert f"at most {MAX_PENDING_BYTES} bytes" in post_large().text
        assert pair.complete(body(5, 2))["choices"]
    until(lambda: post_large().status_code == 200)


@pytest.mark.parametrize("size", [100, 100_000, 1_000_000])
def test_a_body_does_not_wait_behind_much_larger_ones(size):
    async def parse_beside_large_bodies():
        intake, may_finish = Intake(), threading.Event()

        def parse(size, prepare):
            return asyncio.create_task(intake.parse(bytearray(b"{}".ljust(size)), Body, prepare))

        large = [parse(8_000_000, lambda _: may_finish.wait()) for _ in range(8)]
        try:
            return await asyncio.wait_for(parse(size, lambda _: "parsed"), 30)
        finally:
            may_finish.set()
            await asyncio.gather(*large)

    assert asyncio.run(parse_beside_large_bodies()) == "parsed"


def test_a_prompt_far_past_the_context_has_the_same_code_as_one_just_past(pair):
    for length in (2048, 8_000_000):
        error = pair.http.post("/v1/completions", json={"prompt": "x" * length}).json()["error"]
        assert (error["param"], error["code"]) == ("prompt", "context_length_exceeded")


def test_tokenize_and_detokenize_go_past_the_context_up_to_a_limit_of_their_own(pair):
    tokens = pair.complete({"prompt": "x" * 5000}, "/tokenize")["tokens"]
    assert pair.complete({"tokens": tokens}, "/detokenize")["prompt"] == "x" * 5000
    for path, request in ("/tokenize", {"prompt": "x" * 2_000_000}), ("/detokenize", {"tokens": [1] * 524_289}):
        response = pair.http.post(path, json=request)
        assert (response.status_code, "524288" in response.text) == (400, True)
