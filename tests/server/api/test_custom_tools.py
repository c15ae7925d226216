"""Chat's `custom` tools, which take one free text, through the openai SDK."""

import pytest
from openai.types.chat import ChatCompletion

from tests.support.forced import call

PATCH = 'Grüße\n"quoted" \\ line'
TOOLS = [
    {"type": "custom", "custom": {"name": "patch", "description": "Edits files"}},
    {"type": "function", "function": {"name": "now"}},
]
NAMED = {"type": "custom", "custom": {"name": "patch"}}


def ask(api, **more):
    return api.sdk.chat.completions.create(model="", messages=[{"role": "user", "content": "Go"}], tools=TOOLS, **more)


def test_calls_of_both_kinds_come_in_order_whole_and_streamed(forced):
    forced.script.add("Go", call("patch", input=PATCH), call("now", zone="UTC"), call("patch", input="last"))
    (choice,) = ChatCompletion.model_validate(ask(forced).to_dict()).choices
    first, second, third = choice.message.tool_calls
    assert (first.type, first.custom.name, first.custom.input) == ("custom", "patch", PATCH)
    assert (second.function.name, third.custom.input, choice.finish_reason) == ("now", "last", "tool_calls")

    deltas = [chunk.choices[0].delta.to_dict() for chunk in ask(forced, stream=True)]
    start, *function, end = (piece for delta in deltas for piece in delta.get("tool_calls", ()))
    assert [(piece["index"], piece["custom"]) for piece in (start, end)] == [
        (0, first.custom.to_dict()),
        (2, third.custom.to_dict()),
    ]
    assert {piece["index"] for piece in function} == {1}
    assert "".join(piece["function"]["arguments"] for piece in function) == second.function.arguments


@pytest.mark.parametrize(
    "choice", [NAMED, {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [NAMED]}}]
)
def test_a_custom_tool_can_be_forced(forced, choice):
    closing = dict.fromkeys(forced.complete({"prompt": '"'}, "/tokenize")["tokens"], 30)
    reply = ask(forced, tool_choice=choice, parallel_tool_calls=False, logit_bias=closing, seed=1, max_tokens=200)
    (made,) = reply.choices[0].message.tool_calls
    assert (made.type, made.custom.name, made.custom.input) == ("custom", "patch", "")
