"""A chat request's prompt, against `apply_chat_template` and the openai SDK's own types."""

from typing import get_args, get_type_hints

import pytest
from openai.types import chat as sdk
from openai.types.chat.chat_completion_assistant_message_param import ContentArrayOfContentPart
from transformers import PreTrainedTokenizerFast

from kvbaton.server.api.generation.prepare import prepare_chat
from kvbaton.server.api.generation.schema import ChatRequest
from kvbaton.server.api.http.body import validate_body
from kvbaton.server.api.http.errors import ApiError
from kvbaton.server.options import ServerOptions
from kvbaton.server.protocol.messages import Description
from kvbaton.text.chat_parser import ChatParser
from kvbaton.text.tokenizer import make_tokenizer
from tests.support import forced
from tests.support.chat_models import EOS, PLAIN_TEMPLATE, add_up, detokenized, encode, model

HI = {"role": "user", "content": "Hi"}
TAGS = ("<think>", "</think>")

# It does what GLM's templates do: it trims and joins parts, prints whole tools, and takes reasoning out of the content.
PARTS_TEMPLATE = """\
{% for tool in tools or [] %}{{ tool | tojson }};{% endfor %}
{% for m in messages %}<|start|>{{ m.role }}:
{%- set text %}{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}{{ part.text | trim }}
{%- endfor %}{% endif %}{% endset %}
{%- if m.role == 'assistant' %}<think></think>{{ text.split('</think>')[-1] }}
{%- elif m.role == 'tool' %}{{ m.content }}{% else %}{{ text }}{% endif %}
{%- for call in m.tool_calls or [] %}{% set given = call.function.arguments %}
{{ given if given is string else given | tojson }}{% endfor %}<|end|>{% endfor %}
{% if add_generation_prompt %}<|start|>assistant:<think>{% endif %}"""
PARTS_MODEL = model("glm", TAGS, PARTS_TEMPLATE)
TOOL_MODEL = model("hermes", TAGS, forced.TEMPLATE)


def prepare(tokenizer, messages, **fields):
    return prepare_chat(validate_body(ChatRequest, {"messages": messages, **fields}), tokenizer, 1 << 20)


def ids_of(tokenizer, messages, **fields):
    return list(prepare(tokenizer, messages, **fields).choices[0].prompt)


def prompt_of(tokenizer, messages, **fields):
    return tokenizer.decode(ids_of(tokenizer, messages, **fields))


def answer_to(tokenizer, messages, written, **fields):
    config = prepare(tokenizer, messages, **fields).chat
    return add_up(ChatParser(config), detokenized(tokenizer, config, encode(tokenizer, written)))


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def calling(arguments, result="wet"):
    call = {"id": "a", "type": "function", "function": {"name": "find", "arguments": arguments}}
    return [
        HI,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": result},
    ]


@pytest.mark.parametrize(
    ("messages", "tools"),
    [
        ([HI], [{"function": {"parameters": {"type": "object"}, "name": "find"}, "type": "function"}]),
        ([HI], [{"type": "function", "function": {"name": "find", "strict": False, "description": None}}]),
        ([HI], [{"type": "function", "function": {"name": "find", "return": {"type": "string"}}}]),
        ([{"role": role, "content": parts("a ", "b")} for role in ("system", "user", "assistant", "user")], None),
        (calling('{"city":"Oslo"}'), None),
        (calling({"city": "Oslo"}), None),
    ],
    ids=["order", "strict", "unknown key", "parts", "arguments as text", "arguments as an object"],
)
def test_the_ids_are_apply_chat_templates(messages, tools, tmp_path):
    (tmp_path / "tokenizer.json").write_text(PARTS_MODEL.definition)
    trainers = PreTrainedTokenizerFast(tokenizer_file=str(tmp_path / "tokenizer.json"), chat_template=PARTS_TEMPLATE)
    expected = trainers.apply_chat_template(messages, tools=tools, add_generation_prompt=True, return_dict=False)
    assert ids_of(PARTS_MODEL, messages, tools=tools) == expected


def test_a_template_that_would_print_a_list_of_parts_gets_their_text():
    assert "user\na\nb<|end|>" in prompt_of(model(), [{"role": "user", "content": parts("a", "b")}])
    assert "tool:a\nb<|end|>" in prompt_of(PARTS_MODEL, calling("{}", result=parts("a", "b")))


@pytest.mark.parametrize("texts", [("<|sta", "rt|>"), ("<|sta ", " rt|>"), ("<", "|start", "", "|>")], ids=range(3))
def test_parts_cannot_add_up_to_a_control_token(texts):
    ids = ids_of(PARTS_MODEL, [{"role": "user", "content": parts(*texts)}])
    assert ids.count(PARTS_MODEL.added_ids["<|start|>"]) == 2
    assert "".join(texts) in PARTS_MODEL.decode(ids)


@pytest.mark.parametrize("role", ["developer", "latest_reminder"])
def test_a_template_gets_a_role_that_it_names_and_otherwise_system(role):
    messages = [{"role": role, "content": "Obey."}, HI]
    assert prompt_of(model(), messages).startswith("<|start|>system\nObey.")
    knowing = model(template=f"{{% set known = ['{role}'] %}}{PLAIN_TEMPLATE}")
    assert prompt_of(knowing, messages).startswith(f"<|start|>{role}\nObey.")


def test_tools_on_a_system_message_are_offered_and_can_be_called():
    tools = [{"type": "function", "function": {"name": "now"}}]
    system = {"role": "system", "content": "Obey."}
    messages = [system | {"tools": tools}, HI]
    assert ids_of(TOOL_MODEL, messages) == ids_of(TOOL_MODEL, [system, HI], tools=tools)
    assert answer_to(TOOL_MODEL, messages, forced.call("now")).parsed_calls() == [("now", {})]


def test_a_messages_response_format_is_refused_unless_the_template_shows_it():
    messages = [{"role": "system", "response_format": {"type": "json_object"}}, HI]
    assert prompt_of(model(template="{{ messages[0].response_format.type }}"), messages) == "json_object"
    with pytest.raises(ApiError, match="ignores a message's response_format"):
        prepare(model(), messages)


def test_a_custom_tool_is_offered_with_its_grammar_and_its_calls_stay_in_the_history():
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "[a-z]+"}}
    tools = [{"type": "custom", "custom": {"name": "patch", "description": "Edits.", "format": grammar}}]
    call = {"id": "a", "type": "custom", "custom": {"name": "patch", "input": "abc"}}
    prompt = prompt_of(TOOL_MODEL, [HI, {"role": "assistant", "tool_calls": [call]}], tools=tools)
    assert all(text in prompt for text in ('"name": "patch"', "Edits.", "[a-z]+", forced.call("patch", input="abc")))


@pytest.mark.parametrize(
    ("begun", "written", "reasoning", "content"),
    [
        ("<think>Let me", " see.</think>Five", " see.", "Five"),
        ("<think>Let me see.</think>Fi", "ve", "", "ve"),
    ],
    ids=["open", "closed"],
)
def test_a_continued_message_may_have_its_reasoning_in_its_content(begun, written, reasoning, content):
    messages = [HI, {"role": "assistant", "content": begun}]
    assert prompt_of(PARTS_MODEL, messages, continue_final_message=True).endswith(f"<|start|>assistant:{begun}")
    assert answer_to(PARTS_MODEL, messages, written, continue_final_message=True)[:2] == (reasoning, content)


def test_prefix_continues_the_last_message_alone():
    begun = {"role": "assistant", "content": "Once", "prefix": True}
    assert prompt_of(model(), [HI, begun]).endswith("<|start|>assistant\nOnce")
    assert prompt_of(model(), [HI, begun, HI]).endswith("Hi<|end|><|start|>assistant\n")


@pytest.mark.parametrize(
    ("fields", "variables"),
    [
        ({"thinking": {"type": "enabled"}}, "True,,"),
        ({"thinking": {"type": "disabled"}, "reasoning_effort": "high"}, "False,high,"),
        ({"thinking": {"type": "enabled", "clear_thinking": False}}, "True,,False"),
        ({"reasoning": {"effort": "low"}}, "True,low,"),
        ({"reasoning": {"effort": "none"}}, "False,none,"),
        ({"reasoning": {"enabled": False}}, "False,,"),
        ({"thinking": {"type": "enabled"}, "chat_template_kwargs": {"thinking": False}}, "False,,"),
    ],
    ids=str,
)
def test_the_switches_for_thinking_reach_the_template(fields, variables):
    tokenizer = model(template="{{ enable_thinking }},{{ reasoning_effort }},{{ clear_thinking }}")
    assert prompt_of(tokenizer, [HI], **fields) == variables


@pytest.mark.parametrize(
    ("fields", "variables"),
    [
        ({}, "False,False,dry"),
        ({"chat_template_kwargs": {"tone": "warm"}}, "False,False,warm"),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "True,True,dry"),
        ({"reasoning_effort": "high"}, "True,True,dry"),
    ],
    ids=str,
)
def test_a_request_overrides_each_of_the_servers_default_kwargs(fields, variables):
    files = {"tokenizer.json": model().definition.encode()}
    description = Description(name="m", model_type="", vocab_size=258, eos_token_ids=(EOS,), files=files)
    options = ServerOptions(default_chat_template_kwargs='{"thinking": false, "tone": "dry"}')
    tokenizer = make_tokenizer(description, options, "{{ thinking }},{{ enable_thinking }},{{ tone }}")
    assert prompt_of(tokenizer, [HI], **fields) == variables


def kinds(union, key):
    """Returns the value of `key` in each member of one of the SDK's unions."""
    return [get_args(get_type_hints(member)[key])[0] for member in get_args(union)]


def part_of_kind(kind):
    """Each of the SDK's parts keeps its payload under its type's name."""
    return {"type": kind, kind: "Shown." if kind in ("text", "refusal") else {"url": "data:,"}}


@pytest.mark.parametrize("role", kinds(sdk.ChatCompletionMessageParam, "role"))
@pytest.mark.parametrize(
    "kind", sorted({*kinds(sdk.ChatCompletionContentPartParam, "type"), *kinds(ContentArrayOfContentPart, "type")})
)
def test_a_history_takes_every_message_and_part_of_the_sdk(role, kind):
    history = [{"role": role, "content": [part_of_kind(kind)]}, {"role": "assistant", "content": "Yes"}, HI]
    shown = "Shown." if kind in ("text", "refusal") else f"[{kind} left out: this model reads only text]"
    assert shown in prompt_of(TOOL_MODEL, history)


@pytest.mark.parametrize("kind", kinds(sdk.ChatCompletionMessageToolCallUnionParam, "type"))
def test_a_history_takes_every_call_of_the_sdk(kind):
    payloads = {"function": {"arguments": '{"input": "x"}'}, "custom": {"input": "x"}}
    call = {"id": "a", "type": kind, kind: {"name": "run", **payloads[kind]}}
    assert forced.call("run", input="x") in prompt_of(TOOL_MODEL, [HI, {"role": "assistant", "tool_calls": [call]}])


def test_an_assistants_refusal_is_its_content():
    refused = {"role": "assistant", "content": None, "refusal": "No.", "audio": None}
    assert "assistant\nNo.<|end|>" in prompt_of(model(), [HI, refused, HI])


def test_an_image_from_a_tool_becomes_a_note_that_is_listed():
    image = part_of_kind("image_url")
    in_result = calling("{}", result=[*parts("cat.png"), image])
    assert "cat.png\n[image_url left out: this model reads only text]" in prompt_of(TOOL_MODEL, in_result)
    assert "messages[].content[].image_url" in prepare(TOOL_MODEL, in_result).ignored_fields
    assert "user\n[image_url left out" in prompt_of(TOOL_MODEL, [*calling("{}"), {"role": "user", "content": [image]}])


@pytest.mark.parametrize(
    ("message", "param", "reason"),
    [
        ({"content": [part_of_kind("image_url")]}, "messages[2].content[0].type", "reads only text"),
        ({"content": [{"type": "text"}]}, "messages[2].content[0].text", "required"),
        ({"prefix": True}, "messages[2]", "only an assistant message"),
        ({"tools": [{"function": {"name": "now"}}]}, "messages[2]", "only a system or developer message"),
    ],
    ids=["image", "no text", "prefix", "tools"],
)
def test_what_a_users_new_turn_cannot_have_is_refused_with_the_reason(message, param, reason):
    with pytest.raises(ApiError) as refusal:
        prepare(model(), [HI, {"role": "assistant", "content": "Yes"}, HI | message])
    assert (refusal.value.status, refusal.value.param) == (400, param)
    assert reason in refusal.value.message
