"""Chat requests as DeepSeek's encoders lay them out. The prose is made up: the real one is in the checkpoint."""

import pytest

from tests.support.chat_models import deepseek, model
from tests.text.test_chat_requests import HI, answer_to, ids_of, parts, prompt_of
from tests.text.test_prompts import DEEPSEEK_TOKENS

REMINDER = "<\uff5clatest_reminder\uff5c>"
ENCODER = b"""
TOOLS_SYSTEM_TEMPLATE = "Tools: {tool_schemas}"
TOOLS_TEMPLATE = "Tools: {tool_schemas}"
response_format_template: str = "Format: {schema}"
"""
FILES = (("encoding/encoding_dsv32.py", ENCODER), ("encoding/encoding_dsv4.py", ENCODER))
V32, V4 = (
    model(tokens=(*DEEPSEEK_TOKENS, "<think>", REMINDER), template=None, model_type=model_type, files=FILES)
    for model_type in ("deepseek_v32", "deepseek_v4")
)
both_models = pytest.mark.parametrize("tokenizer", [V32, V4], ids=["v32", "v4"])

SYSTEM = {"role": "system", "content": "S"}
DEVELOPER = {"role": "developer", "content": "D"}
DATE = {"role": "latest_reminder", "content": "Monday"}
ANSWER = {"role": "assistant", "content": "A", "reasoning_content": "R"}
TOOLS = [{"type": "function", "function": {"strict": False, "name": "now"}}]
TOOLS_TEXT = '\n\nTools: {"strict": false, "name": "now"}'
FORMAT = {"json_schema": {"schema": {"type": "array"}, "name": "n"}, "type": "json_schema"}
FORMAT_TEXT = '\n\nFormat: {"json_schema": {"schema": {"type": "array"}, "name": "n"}, "type": "json_schema"}'
NO_THINKING = {"chat_template_kwargs": {"thinking": False}}


def laid_out(text):
    return deepseek(f"<[begin_of_sentence]>{text}")


def test_a_developer_message_is_a_turn_of_its_own():
    messages = [SYSTEM, DEVELOPER | {"tools": TOOLS, "response_format": FORMAT}, HI]
    assert prompt_of(V32, messages, **NO_THINKING) == laid_out(
        f"S<[User]>{TOOLS_TEXT}{FORMAT_TEXT}\n\n# The user's message is: D<[Assistant]></think>"
        "<[User]>Hi<[Assistant]></think>"
    )
    assert prompt_of(V4, messages, **NO_THINKING) == laid_out(
        f"S<[User]>D{TOOLS_TEXT}{FORMAT_TEXT}<[User]>Hi<[Assistant]></think>"
    )


@both_models
def test_thinking_does_not_drop_an_earlier_developer_message(tokenizer):
    assert "D<" in prompt_of(tokenizer, [DEVELOPER, HI, ANSWER, HI], enable_thinking=True)


def test_later_system_messages_stand_bare():
    messages = [SYSTEM, SYSTEM, HI, SYSTEM, HI]
    assert prompt_of(V32, messages) == laid_out("SS<[User]>Hi<[Assistant]></think>S<[User]>Hi<[Assistant]></think>")
    assert prompt_of(V4, messages, **NO_THINKING) == laid_out("SS<[User]>HiS<[User]>Hi<[Assistant]></think>")


@both_models
def test_tools_and_the_response_format_follow_the_first_system_message(tokenizer):
    expected = laid_out(f"S{TOOLS_TEXT}{FORMAT_TEXT}<[User]>Hi<[Assistant]></think>")
    on_message = SYSTEM | {"tools": TOOLS, "response_format": FORMAT}
    assert prompt_of(tokenizer, [on_message, HI], **NO_THINKING) == expected
    assert prompt_of(tokenizer, [SYSTEM, HI], tools=TOOLS, response_format=FORMAT, **NO_THINKING) == expected
    assert ids_of(tokenizer, [HI], response_format={"type": "text"}) == ids_of(tokenizer, [HI])


def test_a_checkpoint_without_its_encoder_still_shows_the_response_format():
    tokenizer = model(tokens=DEEPSEEK_TOKENS, template=None)
    assert '{"type": "json_object"}' in prompt_of(tokenizer, [HI], response_format={"type": "json_object"})


@both_models
def test_control_tokens_in_a_format_or_a_messages_tools_stay_text(tokenizer):
    user = deepseek("<[User]>")
    wanted = {"type": "json_schema", "json_schema": {"schema": {"title": user}}}
    system = {"role": "system", "tools": [{"function": {"name": "now", "description": user}}], "content": ""}
    ids = ids_of(tokenizer, [SYSTEM, system | {"response_format": wanted}, HI], response_format=wanted)
    assert (tokenizer.decode(ids).count(user), ids.count(tokenizer.added_ids[user])) == (4, 1)


def test_a_reminder_has_its_token_on_v4_and_is_a_system_message_on_v32():
    assert prompt_of(V4, [SYSTEM, DATE, HI]) == laid_out(f"S{REMINDER}Monday<[User]>Hi<[Assistant]><think>")
    assert prompt_of(V32, [DATE, HI]) == laid_out("Monday<[User]>Hi<[Assistant]></think>")


def test_a_last_reminder_follows_the_cue_and_leaves_the_reasoning_open():
    assert prompt_of(V4, [HI, DATE]) == laid_out(f"<[User]>Hi<[Assistant]><think>{REMINDER}Monday")
    assert answer_to(V4, [HI, DATE], "So.</think>Yes")[:2] == ("So.", "Yes")


@pytest.mark.parametrize(
    ("tokenizer", "fields", "thinks"),
    [
        (V4, {}, True),
        (V4, {"thinking": {"type": "disabled"}}, False),
        (V4, {"reasoning_effort": "none"}, False),
        (V4, {"chat_template_kwargs": {"reasoning_effort": "none"}}, False),
        (V32, {}, False),
        (V32, {"thinking": {"type": "enabled"}}, True),
    ],
    ids=range(6),
)
def test_v4_thinks_by_default_and_v32_when_asked(tokenizer, fields, thinks):
    assert prompt_of(tokenizer, [HI], **fields).endswith("<think>" if thinks else "</think>")
    assert answer_to(tokenizer, [HI], "So.", **fields).reasoning == ("So." if thinks else "")


def test_v4_keeps_earlier_reasoning_with_tools_on_a_message_or_when_asked():
    kept = "<think>R</think>A"
    assert kept not in prompt_of(V4, [HI, ANSWER, HI])
    assert kept in prompt_of(V4, [SYSTEM | {"tools": TOOLS}, HI, ANSWER, HI])
    assert kept in prompt_of(V4, [HI, ANSWER, HI], chat_template_kwargs={"drop_thinking": False})


def test_v4_puts_a_blank_line_between_parts():
    result = {"role": "tool", "content": parts("a", "b")}
    assert "<tool_result>a\n\nb</tool_result>" in prompt_of(V4, [HI, ANSWER, result])
