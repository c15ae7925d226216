"""Conversations as each family's prompts. The encoders' prose here is made up: the real one is in the checkpoint."""

import logging
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from kvbaton.text.control_tokens import ControlTokens
from kvbaton.text.formats.calls import Tool
from kvbaton.text.formats.chat_format import AnswerRules
from kvbaton.text.formats.conversation import Conversation, Message, ToolCall
from kvbaton.text.formats.registry import CALL_FORMATS
from tests.support.chat_models import PLAIN_TEMPLATE, deepseek, encode, model, model_for, parse, spell
from tests.text.test_chat_parser import FIND, NOW, TOOLS, WRITTEN

DEEPSEEK_TOKENS = (*deepseek("<[begin_of_sentence]> <[end_of_sentence]> <[User]> <[Assistant]> @").split(), "</think>")
PROSE = '"Use <{dsml_token}> after {thinking_start_token}{thinking_end_token}:\\n{tool_schemas}\\n"'
ENCODERS = {
    "deepseek_v32": ("encoding/encoding_dsv32.py", f"raise SystemExit\nTOOLS_SYSTEM_TEMPLATE = {PROSE}"),
    "deepseek_v4": (
        "encoding/encoding_dsv4.py",
        f"TOOLS_TEMPLATE: str = {PROSE}\nREASONING_EFFORT_MAX = ('Try ' 'all.')",
    ),
    "deepseek_v41": (
        "encoding/encoding.py",
        f"TOOLS_TEMPLATE = {PROSE.replace('token}>', 'token}{tc_block_name}>')}\ntool_calls_block_name = ' calls'\n"
        "REASONING_EFFORT_TEMPLATE = 'Try {budget}.'\nREASONING_EFFORT_MAPPINGS = {'low': 25, 'high': 50, 'max': 100}",
    ),
}
FUNCTIONS = [{"name": "find", "description": "Größe"}, {"name": "now"}]
TOOLS_BLOCK = '\n\nUse <@> after <think></think>:\n{"name": "find", "description": "Größe"}\n{"name": "now"}\n'
CALLS = [ToolCall("a", *FIND), ToolCall("b", *NOW)]
LOOP = [
    Message("user", "Hi"),
    Message("assistant", "Hello", reasoning="Greet."),
    Message("user", "Rain?"),
    Message("assistant", "Wait.", reasoning="Look.", calls=CALLS),
    Message("tool", "noon", call_id="b"),
    Message("tool", "wet", call_id="a"),
]


def deepseek_model(model_type, source=None):
    name, usual = ENCODERS[model_type]
    files = ((name, usual.encode() if source is None else source),)
    return model(tokens=DEEPSEEK_TOKENS, template=None, model_type=model_type, files=files)


def render(tokenizer, messages, tools=(), continues=False, **variables):
    conversation = Conversation(messages, list(tools), variables, continue_final_message=continues)
    return tokenizer.chat_format.render(conversation)


@pytest.mark.parametrize("variable", ["thinking", "enable_thinking"])
def test_deepseek_v32(variable):
    start = f"<[begin_of_sentence]>{TOOLS_BLOCK}<[User]>Hi<[Assistant]></think>Hello<[end_of_sentence]>"
    start += "<[User]>Rain?<[Assistant]>"
    rest = f"Wait.\n\n{WRITTEN['deepseekv32']}<[end_of_sentence]>\n\n<function_results>\n<result>wet</result>\n"
    rest += "<result>noon</result>\n</function_results>\n\n"
    tokenizer = deepseek_model("deepseek_v32")
    assert render(tokenizer, LOOP, FUNCTIONS) == (deepseek(f"{start}</think>{rest}</think>"), False)
    thinking = {variable: True}
    assert render(tokenizer, LOOP, FUNCTIONS, **thinking) == (
        deepseek(f"{start}<think>Look.</think>{rest}<think>"),
        True,
    )
    later = render(tokenizer, [*LOOP, Message("user", "So?")], FUNCTIONS, **thinking).text
    assert later == deepseek(f"{start}</think>{rest}</think><[User]>So?<[Assistant]><think>")


def test_deepseek_v4():
    tokenizer = deepseek_model("deepseek_v4")
    messages = [Message("system", "Be brief."), *LOOP, Message("user", "So?")]
    assert render(tokenizer, messages, FUNCTIONS, thinking=True).text == deepseek(
        f"<[begin_of_sentence]>Be brief.{TOOLS_BLOCK}<[User]>Hi<[Assistant]><think>Greet.</think>Hello"
        f"<[end_of_sentence]><[User]>Rain?<[Assistant]><think>Look.</think>Wait.\n\n{WRITTEN['deepseekv4']}"
        "<[end_of_sentence]><[User]><tool_result>wet</tool_result>\n\n<tool_result>noon</tool_result>\n\nSo?"
        "<[Assistant]><think>"
    )
    assert render(tokenizer, LOOP[:3], thinking=True, reasoning_effort="max").text == deepseek(
        "<[begin_of_sentence]>Try all.<[User]>Hi<[Assistant]></think>Hello<[end_of_sentence]><[User]>Rain?"
        "<[Assistant]><think>"
    )
    assert "Try" not in render(tokenizer, LOOP[:1], thinking=True, reasoning_effort="high").text
    assert "Try" not in render(tokenizer, LOOP[:1], thinking=False, reasoning_effort="max").text
    refreshed = deepseek_model("deepseek_v4", b"REASONING_EFFORT_PROMPTS = {'high': 'Try.', 'max': 'Try all.'}")
    assert "Try.<" in render(refreshed, LOOP[:1], thinking=True, reasoning_effort="high").text


def test_deepseek_v41():
    tokenizer = deepseek_model("deepseek_v41")
    messages = [Message("developer", "Be brief."), *LOOP, Message("system", "Go on."), Message("user", "So?")]
    assert render(tokenizer, messages, FUNCTIONS).text == deepseek(
        f"<[begin_of_sentence]><[System]>Try 50.Be brief.{TOOLS_BLOCK.replace('@', '@ calls')}<[User]>Hi<[Assistant]>"
        "<think>Greet.</think>Hello<[end_of_sentence]><[User]>Rain?<[Assistant]><think>Look.</think>Wait.\n\n"
        f"{WRITTEN['deepseekv41']}<[end_of_sentence]><[User]><tool_result>wet</tool_result>\n\n"
        "<tool_result>noon</tool_result><[System]>Go on.<[User]>So?<[Assistant]><think>"
    )
    late_system = render(tokenizer, [*LOOP[:2], Message("system", "Sum up.")], reasoning_effort="low")
    assert late_system.text == deepseek(
        "<[begin_of_sentence]><[System]>Try 25.<[User]>Hi<[Assistant]></think>Hello<[end_of_sentence]>"
        "<[System]>Sum up.<[Assistant]><think>"
    )
    for first, preamble in (([], ""), ([Message("system", "Be brief.")], "<[System]>Be brief.")):
        chat = render(tokenizer, [*first, LOOP[0]], reasoning_effort="none")
        assert chat == (deepseek(f"<[begin_of_sentence]>{preamble}<[User]>Hi<[Assistant]></think>"), False)


def test_deepseek_v41_takes_an_effort_by_name_or_number():
    tokenizer = deepseek_model("deepseek_v41")
    for effort, budget in (("minimal", 25), ("medium", 50), ("xhigh", 100), (1, 1), ("42", 42)):
        assert f"Try {budget}." in render(tokenizer, LOOP[:1], reasoning_effort=effort).text
    for effort in ("great", 0, 101, 1.5, True, ["low"]):
        with pytest.raises(ValueError, match="low, high, max or a number from 1 to 100"):
            render(tokenizer, LOOP[:1], reasoning_effort=effort)
    assert "Reasoning Effort: 75\n" in render(deepseek_model("deepseek_v41", b""), LOOP[:1]).text


@pytest.mark.parametrize(
    ("model_type", "shown"), [("glm5_next", "low high max"), ("glm_moe_dsa", "minimal medium xhigh")]
)
def test_a_template_with_three_efforts_gets_the_nearest(model_type, shown):
    tokenizer = model(template="{{ reasoning_effort }}", model_type=model_type)
    efforts = ("minimal", "medium", "xhigh")
    assert [render(tokenizer, LOOP[:1], reasoning_effort=effort).text for effort in efforts] == shown.split()


@pytest.mark.parametrize("model_type", ["deepseek_v32", "deepseek_v4"])
def test_a_late_system_message_stays_in_place_and_is_not_the_assistants(model_type):
    tokenizer, messages = deepseek_model(model_type), [LOOP[0], Message("system", "Be brief.")]
    first = render(tokenizer, messages, thinking=False).text
    assert first == deepseek("<[begin_of_sentence]><[User]>Hi\n\nBe brief.<[Assistant]></think>")
    assert render(tokenizer, [*messages, *LOOP[1:3]], thinking=False).text.startswith(f"{first}Hello")


def test_an_encoder_saved_on_windows_gives_the_same_prompt():
    source = 'TOOLS_SYSTEM_TEMPLATE = """Größe\n{tool_schemas}\n"""\n'
    files = (source.encode(), source.replace("\n", "\r\n").encode("utf-8-sig"))
    assert len({render(deepseek_model("deepseek_v32", file), LOOP, FUNCTIONS) for file in files}) == 1


@pytest.mark.parametrize("source", [b"", b"not Python(", b"TOOLS_SYSTEM_TEMPLATE = open('x').read()"], ids=range(3))
def test_without_its_prose_a_model_still_chats_and_says_what_tools_need(source, caplog):
    tokenizer = deepseek_model("deepseek_v32", source)
    assert "chat without tools still works" in caplog.text
    assert render(tokenizer, LOOP[:1]).text == deepseek("<[begin_of_sentence]><[User]>Hi<[Assistant]></think>")
    with pytest.raises(ValueError, match=r"encoding/encoding_dsv32\.py"):
        render(tokenizer, LOOP, FUNCTIONS)


def test_a_jinja_template_wins():
    tokenizer = model(tokens=DEEPSEEK_TOKENS)
    assert render(tokenizer, LOOP[:1]).text == "<|start|>user\nHi<|end|><|start|>assistant\n"


@pytest.mark.parametrize(
    ("name", "markup", "model_type"),
    [
        ("deepseekv32", "<@function_calls>", "deepseek_v4"),
        ("deepseekv4", "<@tool_calls>", "deepseek_v32"),
        ("deepseekv41", "<@ calls>", "deepseek_v4"),
        ("deepseekv41", "@", "deepseek_v41"),
        ("kimi_k3", "<|open|>", "deepseek_v3"),
        ("kimi_k2", "{{ tools }}", "kimi_linear"),
        ("glm", "{{ tools }}", "glm5_next"),
        ("deepseekv31", "<[tool_sep]>", "deepseek_v3"),
        ("deepseekv3", "<[tool_sep]> ```json", "deepseek_v3"),
        ("kimi_k2", "<|tool_call_begin|>", "deepseek_v3"),
        ("glm", "<tool_call><arg_key>", "deepseek_v3"),
        ("hermes", "<tool_call>", "glm_moe_dsa"),
        ("glm", "{{ tools }}", "glm_moe_dsa"),
        ("hermes", "", "glm_moe_dsa"),
    ],
)
def test_the_call_format_is_the_one_that_the_template_writes(name, markup, model_type):
    tokenizer = model(template=PLAIN_TEMPLATE + deepseek(markup), model_type=model_type)
    assert parse(tokenizer, AnswerRules(tools=TOOLS), WRITTEN[name]).parsed_calls() == [FIND, NOW]


@pytest.mark.parametrize("name", CALL_FORMATS)
def test_a_template_that_ignores_tools_gets_them_in_a_form_that_is_parsed(name, caplog):
    tokenizer = model(name, template=f"{PLAIN_TEMPLATE}{{# unused so far #}}")
    with caplog.at_level(logging.WARNING):
        text = render(tokenizer, LOOP, FUNCTIONS).text
        assert render(tokenizer, LOOP[:4], FUNCTIONS).text.startswith(text[: text.index("Wait.")])
    assert caplog.text.count("ignores tools") == 1
    system = text[: text.index("<|end|>")]
    assert '{"name": "find", "description": "Größe"}\n{"name": "now"}' in system
    example = parse(tokenizer, AnswerRules(tools=[Tool("TOOL_NAME", {})]), system)
    assert example.parsed_calls() == [("TOOL_NAME", {"ARGUMENT_NAME": "VALUE"})]
    results = "<tool_response>\nwet\n</tool_response>\n<tool_response>\nnoon\n</tool_response>"
    assert f"Wait.\n\n{WRITTEN[name]}<|end|><|start|>user\n{results}<|end|>" in text


@pytest.mark.parametrize("arguments", ["c.function.arguments | tojson", "'' + c.function.arguments"])
def test_a_template_gets_arguments_as_it_needs_them_and_kimis_ids(arguments):
    calls = f"{{% for c in m.tool_calls %}}{{{{ c.id }}}}={{{{ {arguments} }}}} {{% endfor %}}"
    tokenizer = model(
        "kimi_k2",
        template=f"{{% for m in messages %}}{calls}{{{{ m.tool_call_id }}}}{{{{ m.content }}}};{{% endfor %}}",
    )
    assert render(tokenizer, LOOP[3:]).text == (
        'functions.find:0={"zip": "01234", "days": 3} functions.now:1={} Wait.;functions.find:0wet;functions.now:1noon;'
    )


@pytest.mark.parametrize(
    ("final", "ending", "in_reasoning"),
    [
        (Message("assistant", reasoning="So"), "<think>\nSo", True),
        (Message("assistant", "<think>So"), "<think>So", True),
        (Message("assistant", "<think>So</think>Yes"), "<think>So</think>Yes", False),
        (Message("assistant", "Yes"), "Yes", False),
    ],
)
def test_continuing_a_message(final, ending, in_reasoning):
    prompt = render(model_for("hermes"), [LOOP[0], final], continues=True)
    assert prompt == (f"<|start|>user\nHi<|end|><|start|>assistant\n{ending}", in_reasoning)


def test_continuing_a_message_of_deepseeks():
    tokenizer, start = deepseek_model("deepseek_v32"), deepseek("<[begin_of_sentence]><[User]>Hi<[Assistant]>")
    thought = Message("assistant", reasoning="So")
    assert render(tokenizer, [LOOP[0], thought], continues=True) == (f"{start}<think>So", True)
    answer = render(tokenizer, [LOOP[0], replace(thought, content="Yes")], continues=True, thinking=True)
    assert answer == (f"{start}<think>So</think>Yes", False)


@pytest.mark.parametrize("model_type", ENCODERS)
def test_continuing_the_reasoning_of_the_only_message(model_type):
    prompt = render(deepseek_model(model_type), [Message("assistant", reasoning="So")], continues=True)
    assert prompt.text.endswith(deepseek("<[Assistant]><think>So")) and prompt.in_reasoning


def conversation_with(text):
    messages = [
        Message("user", text),
        Message("assistant", reasoning=text, calls=[ToolCall("a", "find", {text: [text]})]),
        Message("tool", text, name=text, call_id="a"),
    ]
    return Conversation(messages, [{"name": "find", "description": text}], {"thinking": True, "note": text})


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from([*DEEPSEEK_TOKENS, "<|start|>", "<|end|>", "<", "|>", "é"]), min_size=1).map("".join))
def test_control_tokens_in_a_clients_text_stay_text(text):
    jinja = model(tokens=DEEPSEEK_TOKENS, template=PLAIN_TEMPLATE + "{{ note }}{{ messages[-1].name }}")
    for tokenizer in (jinja, *map(deepseek_model, ENCODERS)):
        plain, attacked = (tokenizer.chat_format.render(conversation_with(each)).text for each in ("TEXT", text))
        first, *others = (encode(tokenizer, piece) for piece in plain.split("TEXT"))
        assert encode(tokenizer, attacked) == first + [token for piece in others for token in spell(text) + piece]


def test_a_system_prompt_and_an_answer_may_use_markup_but_open_no_turn():
    tokenizer = model_for("hermes")
    for role in ("system", "assistant"):
        tokens = encode(tokenizer, render(tokenizer, [Message(role, "<tool_call><|start|>")]).text)
        assert [tokens.count(tokenizer.added_ids[token]) for token in ("<tool_call>", "<|start|>")] == [1, 2]


def test_an_escaped_token_is_tokenised_with_its_neighbours_as_if_it_were_unknown():
    def backend(*added):
        words = ["\u2581", "\u2581a", "a", "<", "s", ">", "a<", "s>"]
        made = Tokenizer(models.Unigram([(word, -1.0) for word in words], unk_id=0))
        made.normalizer, made.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace(prepend_scheme="first")
        made.add_tokens(list(added))
        return made

    others = ("aaa", AddedToken("<e>", rstrip=True))
    control = ControlTokens(backend(*others, "<s>"), markup=())
    assert control.encode(f"a<e> {control.escape('aa<s>aaa')}<e>") == backend(*others).encode("a<e> aa<s>aaa<e>").ids
