"""What is particular to the Messages API. `test_dialects.py` has what it shares with the others."""

import pytest
from anthropic.types import ErrorResponse

from tests.support.dialects import anthropic_sdk
from tests.support.forced import call

PATH = "/v1/messages"
HI = [{"role": "user", "content": "Hi"}]
READ = {"name": "Read", "description": "Reads a file.", "input_schema": {"type": "object"}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


def text(content):
    return {"type": "text", "text": content}


def create(server, stream=False, **options):
    messages, options = anthropic_sdk(server.url).messages, {"model": "", "messages": HI, "max_tokens": 200} | options
    if not stream:
        return messages.create(**options)
    with messages.stream(**options) as events:
        return events.get_final_message()


def test_the_events_of_a_stream_come_in_the_apis_order(forced):
    forced.script.add("Hi", "<think>a</think>b", call("Read"), "c")
    events = anthropic_sdk(forced.url).messages.create(model="", messages=HI, max_tokens=99, tools=[READ], stream=True)
    names = [(event.delta.type if event.type == "content_block_delta" else event.type) for event in events]
    assert [name for index, name in enumerate(names) if names[index - 1] != name] == [
        "message_start",
        *("content_block_start", "thinking_delta", "signature_delta", "content_block_stop"),
        *("content_block_start", "text_delta", "content_block_stop"),
        *("content_block_start", "input_json_delta", "content_block_stop"),
        *("content_block_start", "text_delta", "content_block_stop"),
        *("message_delta", "message_stop"),
    ]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_each_way_to_stop(forced, stream):
    def ending(**options):
        reply = create(forced, stream, **options)
        return "".join(block.text for block in reply.content), reply.stop_reason, reply.stop_sequence

    forced.script.add("Hi", "one, two; three")
    assert ending() == ("one, two; three", "end_turn", None)
    assert ending(max_tokens=3) == ("one", "max_tokens", None)
    assert ending(stop_sequences=["never", "; "]) == ("one, two", "stop_sequence", "; ")
    assert ending(stop_sequences=["one"]) == ("", "stop_sequence", "one")


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_an_answer_that_reaches_the_end_of_the_context_says_so(pair, stream):
    context_length = pair.http.get("/v1/models").json()["data"][0]["max_model_len"]
    markup = pair.complete({"messages": HI}, f"{PATH}/count_tokens")["input_tokens"] - len("Hi")
    options = {"messages": [{"role": "user", "content": "x" * (context_length - markup - 3)}]}
    replies = [create(pair, stream, **options, max_tokens=limit, extra_body={"ignore_eos": True}) for limit in (3, 4)]
    assert [reply.usage.output_tokens for reply in replies] == [3, 3]
    assert [reply.stop_reason for reply in replies] == ["max_tokens", "model_context_window_exceeded"]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_max_tokens_of_zero_fills_the_cache(forced, stream):
    options = {"system": f"Warm, {stream}. " * 30, "tools": [READ]}
    warming = create(forced, stream, **options, max_tokens=0)
    assert (warming.content, warming.stop_reason, warming.usage.output_tokens) == ([], "max_tokens", 0)
    assert warming.usage.input_tokens > 300
    assert create(forced, **options, max_tokens=1).usage.input_tokens <= forced.options["page_size"]


def test_thinking_ends_at_its_budget(forced):
    thinking = {"type": "enabled", "budget_tokens": 5}
    reply = create(forced, thinking=thinking, max_tokens=40, extra_body={"seed": 1, "min_tokens": 40})
    assert [block.type for block in reply.content] == ["thinking", "text"]
    assert reply.usage.output_tokens_details.thinking_tokens <= 5 + len("</think>")


def test_a_last_assistant_turn_is_continued(forced):
    forced.script.add("The answer is (", "B)")
    reply = create(forced, messages=[*HI, {"role": "assistant", "content": "The answer is ("}])
    assert reply.content[0].text == "B)"
    assert forced.script.prompts()[0].endswith("assistant\nThe answer is (")


def test_a_request_as_claude_code_sends_it_hits_the_cache_and_is_counted_right(forced):
    def request(number):
        system = [text(f"x-anthropic-billing-header: cch={number};"), text("Be brief. " * 20)]
        system[1]["cache_control"] = {"type": "ephemeral"}
        messages = [{"role": "user", "content": [text("Hi")]}, {"role": "system", "content": "It is Monday."}]
        return {
            "model": "any",
            "system": system,
            "messages": messages,
            "tools": [READ],
            "thinking": {"type": "adaptive"},
        }

    forced.script.add("Hi", "Hm.</think>Hello.")
    salt = {"cache_salt": "unused so far"}
    beta = anthropic_sdk(forced.url).beta.messages  # which adds ?beta=true
    first, second = (beta.create(**request(number), max_tokens=20_000, extra_body=salt).usage for number in (1, 2))
    assert (first.cache_read_input_tokens, beta.count_tokens(**request(3)).input_tokens) == (0, first.input_tokens)
    assert second.input_tokens + second.cache_read_input_tokens == first.input_tokens
    assert second.input_tokens <= forced.options["page_size"]
    prompt = forced.script.prompts()[0]
    assert "billing" not in prompt and prompt.index("Be brief") < prompt.index("Hi") < prompt.index("It is Monday")


def test_results_go_before_the_users_text_and_an_image_in_one_becomes_a_note(forced):
    forced.script.add("", "Yes.")
    use = {"type": "tool_use", "id": "toolu_1", "name": "Read", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": [text("cat.png"), IMAGE]}
    hidden = {"type": "redacted_thinking", "data": "secret"}
    turns = [{"role": "assistant", "content": [hidden, use]}, {"role": "user", "content": [text("And?"), result]}]
    reply = create(forced, messages=HI + turns, tools=[READ], thinking={"type": "enabled", "budget_tokens": 1024})
    assert reply.stats["ignored_fields"][-1] == "messages[2].content[1].content[1]"
    assert (
        "cat.png\n[image left out: this model reads only text]<|end|><|start|>user\nAnd?" in forced.script.prompts()[0]
    )


def test_tool_choice(forced):
    tools = [READ, READ | {"name": "Write"}]
    (block,) = create(forced, tools=tools, tool_choice={"type": "tool", "name": "Write"}, max_tokens=70).content
    assert block.name == "Write"
    forced.script.add("Hi", call("Read") + call("Write"))
    only_one = create(forced, tools=tools, tool_choice={"type": "auto", "disable_parallel_tool_use": True})
    assert [block.name for block in only_one.content if block.type == "tool_use"] == ["Read"]
    assert [block.type for block in create(forced, tools=tools, tool_choice={"type": "none"}).content] == ["text"]


def refusal(server, path, request):
    response = server.http.post(path, json=request)
    error = ErrorResponse.model_validate(response.json()).error
    return response.status_code, error.type, error.message


def test_a_prompt_past_the_context_is_counted_and_refused_in_the_words_that_clients_know(forced):
    request = {"messages": [{"role": "user", "content": "x" * 20_000}], "max_tokens": 1}
    assert forced.complete(request, f"{PATH}/count_tokens")["input_tokens"] > 20_000
    status, kind, message = refusal(forced, PATH, request)
    assert (status, kind) == (400, "invalid_request_error") and message.startswith("prompt is too long: messages: ")
    assert refusal(forced, f"{PATH}/batches", request)[:2] == (404, "not_found_error")


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"mcp_servers": [{"type": "url", "name": "wiki", "url": "https://wiki.example"}]}, "mcp_servers"),
        ({"messages": []}, "messages"),
        ({"messages": [{"content": "Hi"}]}, "messages[0].role"),
        ({"messages": [{"role": "tool", "content": "Hi"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": []}]}, "messages"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0].type"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages[0].content[0].text"),
        ({"messages": [{"role": "user", "content": [text(5)]}]}, "messages[0].content[0].text"),
        ({"messages": [{"role": "user", "content": [{"type": "tool_result"}]}]}, "messages[0].content[0].tool_use_id"),
        ({"system": [IMAGE]}, "system[0].type"),
        ({"stop_sequences": ["x"] * 65}, "stop_sequences"),
        ({"top_p": 2}, "top_p"),
        ({"thinking": {"type": "on"}}, "thinking.type"),
        ({"tools": [{"name": "Read"}]}, "tools[0].input_schema"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
        ({"tools": [READ], "tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ({"tool_choice": {"type": "any"}}, "tool_choice"),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"type": "banana"}}}}, "output_config.format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_request_gets_a_400_that_names_its_field(forced, change, field):
    status, kind, message = refusal(forced, PATH, {"messages": HI, "max_tokens": 5} | change)
    assert (status, kind, message.partition(": ")[0]) == (400, "invalid_request_error", field)
