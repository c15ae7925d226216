"""What is particular to the Responses API. `test_dialects.py` has what it shares with the others."""

import json

import openai
import pytest
from openai.types import responses as sdk

from tests.support.dialects import openai_sdk
from tests.support.forced import call

PATH = "/v1/responses"
PATCH = '*** Begin Patch\n+say "hi" \\ 世界\n*** End Patch'
SEARCH = {"type": "function", "name": "search", "description": "Finds pages.", "parameters": {"type": "object"}}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"}
TOOLS = [
    SEARCH,
    {"type": "namespace", "name": "wiki", "description": "The team's wiki.", "tools": [SEARCH]},
    {"type": "custom", "name": "apply_patch", "description": "Edits files.", "format": GRAMMAR},
    {"type": "web_search"},
]


def create(server, stream, **options):
    responses = openai_sdk(server.url).responses
    if not stream:
        return responses.create(model="", **options)
    with responses.stream(model="", **options) as events:
        return list(events)[-1].response


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_namespaced_and_custom_tools_come_back_as_they_were_given(forced, stream):
    written = call("wiki.search", q="a") + call("search", q="b") + call("apply_patch", input=PATCH)
    forced.script.add("Fix it", written)
    forced.script.add("Patched", "Done.")
    history = [{"role": "user", "content": [{"type": "input_text", "text": "Fix it"}]}]
    first = create(forced, stream, input=history, tools=TOOLS, store=False)
    in_wiki, plain, patch = first.output
    assert (in_wiki.namespace, in_wiki.name, json.loads(in_wiki.arguments)) == ("wiki", "search", {"q": "a"})
    assert (plain.namespace, plain.name) == (None, "search")
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "apply_patch", PATCH)
    assert ([tool.type for tool in first.tools], first.stats["ignored_fields"]) == (
        ["function", "namespace", "custom"],
        ["tools[3]"],
    )
    picture = [{"type": "input_text", "text": "A page."}, {"type": "input_image", "image_url": "data:,"}]
    history += [
        *first.output,
        {"type": "function_call_output", "call_id": in_wiki.call_id, "output": picture},
        {"type": "function_call_output", "call_id": plain.call_id, "output": ""},
        {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "Patched"},
    ]
    second = create(forced, stream, input=history, tools=TOOLS)
    assert second.output_text == "Done." and "input[4].output[1]" in second.stats["ignored_fields"]
    prompt = forced.script.prompts()[-1]
    assert all(
        text in prompt for text in (written, "The team's wiki.", "start: PATCH", "A page.\n[input_image left out")
    )


BUILTIN_TOOLS = [{"type": "shell"}, {"type": "local_shell"}, {"type": "apply_patch"}]
BUILTIN_TOOLS += [{"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_the_apis_own_tools_are_offered_and_their_calls_have_the_sdks_types(forced, stream):
    written = [
        call("shell", commands=["ls", 'echo "é"']),
        call("local_shell", command=["ls", "-l"]),
        call("apply_patch", type="update_file", path="a.txt", diff="@@\n-a\n+b\n"),
        call("tool_search", query="tides"),
    ]
    forced.script.add("Fix it", *written)
    forced.script.add("exit_code: 2", "Done.")
    history = [{"role": "user", "content": "Fix it"}]
    first = create(forced, stream, input=history, tools=BUILTIN_TOOLS)
    shell, local, patch, search = first.output
    assert [type(item) for item in first.output] == [
        sdk.ResponseFunctionShellToolCall,
        sdk.response_output_item.LocalShellCall,
        sdk.ResponseApplyPatchToolCall,
        sdk.ResponseToolSearchCall,
    ]
    assert (shell.action.commands, local.action.command) == (["ls", 'echo "é"'], ["ls", "-l"])
    assert (patch.operation.type, patch.operation.path, patch.operation.diff) == (
        "update_file",
        "a.txt",
        "@@\n-a\n+b\n",
    )
    assert (search.execution, search.arguments) == ("client", {"query": "tides"})
    assert first.stats["ignored_fields"] == [] and len(first.tools) == 4
    printed = {"stdout": "a.txt\nb.txt", "stderr": "oops", "outcome": {"type": "exit", "exit_code": 2}}
    history += [
        *first.output,
        {"type": "shell_call_output", "call_id": shell.call_id, "output": [printed]},
        {"type": "local_shell_call_output", "id": local.call_id, "output": "total 0"},
        {"type": "apply_patch_call_output", "call_id": patch.call_id, "status": "failed", "output": "No such line"},
        {"type": "tool_search_output", "call_id": search.call_id, "execution": "client", "tools": []},
    ]
    assert create(forced, stream, input=history, tools=BUILTIN_TOOLS).output_text == "Done."
    prompt = forced.script.prompts()[-1]
    said = ("a.txt\nb.txt", "oops", "total 0", "status: failed\noutput: No such line", "No tool was found")
    assert all(text in prompt for text in ("".join(written), *said)), prompt


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    ("written", "limit"),
    [
        (call("shell", commands="ls"), 200),
        (call("shell", commands=["rm *"], directory="scratch"), 200),
        (call("apply_patch", type="update_file", path="a.txt"), 200),
        (call("shell", commands=["rm -r /scratch/old"]), len(call("shell", commands=["rm -r /scratch/old"])) - 22),
    ],
    ids=["wrong type", "unknown argument", "no diff", "cut"],
)
def test_a_bad_call_of_such_a_tool_is_never_given_as_one_to_run(forced, written, limit, stream):
    forced.script.add("Hi", written)
    (item,) = create(forced, stream, input="Hi", tools=BUILTIN_TOOLS, max_output_tokens=limit).output
    assert (item.type, item.status) == ("function_call", "incomplete") and item.arguments in written


def test_a_stream_announces_such_a_call_and_tool_choice_forces_one(forced):
    forced.script.add("Hi", call("shell", commands=["ls"]))
    options = {"model": "", "input": "Hi", "tools": BUILTIN_TOOLS, "stream": True}
    events = list(openai_sdk(forced.url).responses.create(**options, tool_choice={"type": "shell"}))
    assert [(event.type, event.item.type, event.item.status) for event in events[2:-1]] == [
        ("response.output_item.added", "shell_call", "in_progress"),
        ("response.output_item.done", "shell_call", "completed"),
    ]
    with pytest.raises(openai.APIError, match="the grammar forbids"):
        list(openai_sdk(forced.url).responses.create(**options, tool_choice={"type": "apply_patch"}))


def test_prewarm_fills_the_cache_and_generates_nothing(forced):
    options = {"input": "Warm, for Responses. " * 20}
    warming = create(forced, False, **options, prompt_cache_options={"prewarm": True})
    assert (warming.status, warming.output, warming.usage.output_tokens) == ("completed", [], 0)
    usage = create(forced, False, **options, max_output_tokens=1).usage
    assert usage.input_tokens - usage.input_tokens_details.cached_tokens <= forced.options["page_size"]


def test_the_events_of_a_stream_come_in_the_apis_order(forced):
    forced.script.add("Hi", "<think>a</think>b", call("apply_patch", input="c"), "d")
    events = openai_sdk(forced.url).responses.create(model="", input="Hi", tools=TOOLS, stream=True)

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    def text(name):
        return item("content_part.added", f"{name}.delta", f"{name}.done", "content_part.done")

    assert [event.type.removeprefix("response.") for event in events] == [
        *("created", "in_progress"),
        *text("reasoning_text"),
        *text("output_text"),
        *item("custom_tool_call_input.delta", "custom_tool_call_input.done"),
        *text("output_text"),
        "completed",
    ]


def test_developer_messages_stay_where_they_are_and_two_answers_stay_two_turns(forced):
    forced.script.add("", "Yes.")
    said = [("user", "a"), ("assistant", "b"), ("assistant", "c"), ("developer", "d"), ("user", "e")]
    messages = [{"role": role, "content": text} for role, text in said]
    create(forced, False, instructions="i", input=messages)
    forced.complete({"messages": [{"role": "system", "content": "i"}, *messages]}, "/v1/chat/completions")
    ours, chats = forced.script.prompts()
    assert ours == chats and ours.index("\nc<") < ours.index("\nd<")


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "custom", "name": "apply_patch"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "custom", "name": "apply_patch"}]},
    ],
    ids=["named", "allowed"],
)
def test_tool_choice_forces_a_call(forced, choice):
    reply = create(forced, False, input="Hi", tools=TOOLS, tool_choice=choice, max_output_tokens=70)
    assert (reply.output[0].type, reply.output[0].name) == ("custom_tool_call", "apply_patch")


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"input": None}, "input"),
        ({"input": []}, "input"),
        ({"input": 7}, "input"),
        ({"input": "x" * 20_000}, "input"),
        ({"input": [{"content": "Hi"}]}, "input[0].role"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].type"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].type"),
        ({"input": [{"id": "msg_1"}]}, "input[0].type"),
        ({"input": [{"type": "function_cal"}]}, "input[0].type"),
        ({"input": [{"role": "user", "content": "Hi"}, {"type": "compaction_trigger"}]}, "input[1].type"),
        ({"truncation": "auto"}, "truncation"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"input": [{"type": "function_call_output", "output": "x"}]}, "input[0].call_id"),
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": {"id": "conv_1"}}, "conversation"),
        ({"background": True}, "background"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"reasoning": {"effort": "some"}}, "reasoning.effort"),
        ({"tools": [{"type": "function", "function": {"name": "as_in_chat"}}]}, "tools[0].name"),
        ({"tools": [{"name": "untyped"}]}, "tools[0].type"),
        ({"tools": [SEARCH, SEARCH]}, "tools"),
        ({"tools": [TOOLS[1] | {"name": "n" * 128}]}, "tools"),
        ({"tools": [SEARCH], "tool_choice": {"type": "function", "name": "other"}}, "tool_choice"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "banana"}}}}, "text.format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_request_gets_a_400_that_names_its_field(forced, change, param):
    response = forced.http.post(PATH, json={"input": "Hi"} | change)
    error = response.json()["error"]
    assert (response.status_code, error["param"], error["type"]) == (400, param, "invalid_request_error")
    assert ("stateless" in error["message"]) == (
        param in ("previous_response_id", "conversation", "background") or "msg_1" in str(change)
    )
