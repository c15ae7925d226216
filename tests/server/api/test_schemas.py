"""No schema ends or holds up a process that serves others."""

import signal
from concurrent.futures import ThreadPoolExecutor, as_completed

import psutil
import pytest

from tests.server.api.routers import another_router
from tests.server.api.test_api import CHAT, CITY, HELLO, schema
from tests.support import schemas
from tests.support.deploy import body, ended, until


def ask(cluster, definition):
    return cluster.http.post("/v1/completions", json=body(5, 8, response_format=schema(definition)))


def refusal(response):
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


def probe_of(cluster):
    (probe,) = psutil.Process(cluster.router.pid).children()
    return probe


@pytest.mark.parametrize(
    ("definition", "limit"),
    [
        (schemas.reference_chain(40), "bytes of stack"),
        (schemas.slow(), "2 s to compile"),
        (schemas.huge(), "may take at most"),  # its memory or its time, whichever this host runs out of first
        (schemas.optional_properties(4000), "1024 optional properties"),
    ],
    ids=["deep", "slow", "huge", "wide"],
)
def test_a_costly_schema_gets_a_400_that_names_its_limit(pair, definition, limit):
    message = refusal(ask(pair, definition))
    assert message.startswith("response_format: ") and limit in message
    assert ask(pair, {"const": limit}).status_code == 200


def test_a_forced_tool_is_checked_too(pair, tmp_path):
    template = tmp_path / "names_only.jinja"  # or the schema's text would not fit in the context
    template.write_text("{{ messages[0].content }}{{ tools[0].function.name }}")
    tools = [{"function": {"name": "deep", "parameters": schemas.reference_chain(40)}}]
    request = {"messages": HELLO, "tools": tools, "tool_choice": "required"}
    with another_router(pair, chat_template=template) as api:
        message = refusal(api.http.post(CHAT, json=request))
        assert message.startswith("tools: ") and "bytes of stack" in message
        assert api.healthy()


def test_the_deepest_chain_of_references_that_passes_is_safe_in_a_worker(pair):
    passes, fails = 1, 40
    while fails - passes > 1:
        length = (passes + fails) // 2
        response = ask(pair, schemas.reference_chain(length))
        if response.status_code == 200:
            passes = length
        else:
            assert "stack" in refusal(response)
            fails = length
    assert passes > 1
    assert pair.decode.process.is_alive()


@pytest.mark.parametrize("definition", [schemas.optional_properties(510), {"description": "界" * 45_000}], ids=range(2))
def test_large_schemas_within_the_limits_are_served(pair, definition):
    assert ask(pair, definition).json()["usage"]["completion_tokens"] > 1


def test_plain_requests_and_known_grammars_wait_for_no_compile(pair):
    assert ask(pair, CITY).status_code == ask(pair, {"const": "starts the probe"}).status_code == 200
    probe = probe_of(pair)
    probe.suspend()
    with ThreadPoolExecutor(8) as threads:
        try:
            new = [threads.submit(ask, pair, {"const": f"new {index}"}) for index in range(8)]
            for _ in range(3):
                pair.complete(body(5, 2))
                assert ask(pair, CITY).status_code == 200
            assert not any(response.done() for response in new)
        finally:
            probe.resume()
        assert {response.result().status_code for response in new} == {200}


def test_behind_a_stuck_probe_a_new_schema_gets_a_429_and_the_one_inside_a_503(pair):
    assert ask(pair, {"const": "starts the probe, if need be"}).status_code == 200
    probe = probe_of(pair)
    probe.suspend()
    with ThreadPoolExecutor(2) as threads:
        responses = as_completed([threads.submit(ask, pair, {"const": f"stuck {index}"}) for index in range(2)])
        try:
            waited = next(responses).result()
        finally:
            probe.kill()
        inside = next(responses).result()
    assert (waited.status_code, waited.headers["retry-after"], "at most 10 s" in waited.text) == (429, "1", True)
    assert (inside.status_code, "could not be checked" in inside.text) == (503, True)
    assert [ask(pair, {"const": f"stuck {index}"}).status_code for index in range(2)] == [200, 200]


def test_the_probe_starts_on_first_use_is_replaced_and_ends_with_the_router(pair):
    with another_router(pair) as api:
        assert not psutil.Process(api.router.pid).children()
        assert ask(api, {"const": 1}).status_code == 200
        first = probe_of(api)
        first.kill()
        until(lambda: not first.is_running())
        assert api.healthy()
        assert ask(api, {"const": 2}).status_code == 200
        second = probe_of(api)
        api.router.signal(signal.SIGKILL)
        until(lambda: ended([second]))
