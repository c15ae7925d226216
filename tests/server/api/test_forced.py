"""The wrapper that forces answers, on which other tests rely."""

import json

from tests.support.forced import call

CHAT = "/v1/chat/completions"


def ask(text, **more):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 200, "temperature": 2} | more


def test_the_newest_matching_line_is_written_and_other_prompts_are_left_alone(forced):
    unforced = forced.complete(ask("plums", seed=1), CHAT)["choices"]
    forced.script.add("pears", "old")
    forced.script.add("pears", "Grüße, ", *forced.complete({"prompt": "世界"}, "/tokenize")["tokens"])
    forced.script.add("time", call("now", zone="UTC"))
    (choice,) = forced.complete(ask("pears"), CHAT)["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("Grüße, 世界", "stop")
    assert forced.script.prompts() == ["<|start|>user\npears<|end|><|start|>assistant\n"]
    assert forced.complete(ask("plums", seed=1), CHAT)["choices"] == unforced
    (choice,) = forced.complete(ask("time", tools=[{"function": {"name": "now"}}]), CHAT)["choices"]
    assert json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"]) == {"zone": "UTC"}


def test_a_token_that_the_grammar_forbids_fails_the_request(forced):
    forced.script.add("", '{"a": 1]')
    response = forced.http.post(CHAT, json=ask("Hi", response_format={"type": "json_object"}))
    assert response.status_code == 400
    assert """forbids the last token of '{"a": 1]'""" in response.json()["error"]["message"]
