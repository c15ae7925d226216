"""The parts of a chat answer in each family's format, however the text is cut."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvbaton.text.chat_parser import ChatParser
from kvbaton.text.formats.calls import Tool
from kvbaton.text.formats.chat_format import AnswerRules
from kvbaton.text.formats.conversation import ToolCall
from kvbaton.text.formats.registry import CALL_FORMATS
from kvbaton.text.formats.tagged import TaggedCalls
from tests.support.chat_models import (
    Answer,
    add_up,
    deepseek,
    detokenized,
    encode,
    model_for,
    parse,
    spell,
    tagged,
    xtml,
)

seeded = settings(max_examples=150, deadline=None, derandomize=True, database=None)
TOOLS = [
    Tool("find", {"properties": {"zip": {"type": "string"}, "days": {"type": "integer"}}}),
    Tool("now", {"additionalProperties": False}),
]
AUTO = AnswerRules(tools=TOOLS)
THINKING = AnswerRules(in_reasoning=True, tools=TOOLS)
FIND, NOW = ("find", {"zip": "01234", "days": 3}), ("now", {})
_DSML = (
    '<@SECTION>\n<@invoke name="find">\n<@parameter name="zip" string="true">01234</@parameter>\n'
    '<@parameter name="days" string="false">3</@parameter>\n</@invoke>\n<@invoke name="now">\n\n</@invoke>\n</@SECTION>'
)
# What each family's published template or encoder gives for those two calls.
WRITTEN = {
    "hermes": '<tool_call>\n{"name": "find", "arguments": {"zip": "01234", "days": 3}}\n</tool_call>\n'
    '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>',
    "glm": "<tool_call>find<arg_key>zip</arg_key><arg_value>01234</arg_value><arg_key>days</arg_key>"
    "<arg_value>3</arg_value></tool_call><tool_call>now</tool_call>",
    "deepseekv32": deepseek(_DSML.replace("SECTION", "function_calls")),
    "deepseekv4": deepseek(_DSML.replace("SECTION", "tool_calls")),
    "deepseekv41": deepseek(_DSML.replace("SECTION", "calls").replace("@", "@ ")),
    "kimi_k3": xtml(
        '[tools>[call tool="find" index="1">[argument key="zip" type="string">01234[/argument>'
        '[argument key="days" type="number">3[/argument>[/call>[call tool="now" index="2">[/call>[/tools>'
    ),
    "deepseekv31": deepseek(
        '<[tool_calls_begin]><[tool_call_begin]>find<[tool_sep]>{"zip": "01234", "days": 3}<[tool_call_end]>'
        "<[tool_call_begin]>now<[tool_sep]>{}<[tool_call_end]><[tool_calls_end]>"
    ),
    "deepseekv3": deepseek(
        '<[tool_calls_begin]><[tool_call_begin]>function<[tool_sep]>find\n```json\n{"zip": "01234", "days": 3}\n```'
        "<[tool_call_end]>\n<[tool_call_begin]>function<[tool_sep]>now\n```json\n{}\n```<[tool_call_end]>"
        "<[tool_calls_end]>"
    ),
    "kimi_k2": "<|tool_calls_section_begin|><|tool_call_begin|>functions.find:0<|tool_call_argument_begin|>"
    '{"zip": "01234", "days": 3}<|tool_call_end|><|tool_call_begin|>functions.now:1<|tool_call_argument_begin|>{}'
    "<|tool_call_end|><|tool_calls_section_end|>",
}
each_format = pytest.mark.parametrize("name", CALL_FORMATS)
with_and_without_tokens = pytest.mark.parametrize("has_tokens", [True, False], ids=["tokens", "text"])


def written(name, *calls):
    call_format = CALL_FORMATS[name]
    calls = [ToolCall("", *call) for call in calls]
    return call_format.write_calls([call._replace(id=call_format.call_id(call, n)) for n, call in enumerate(calls)])


@each_format
@with_and_without_tokens
def test_calls_are_written_and_read_as_published(name, has_tokens):
    model, calls = model_for(name, has_tokens), WRITTEN[name]
    assert written(name, FIND, NOW) == calls
    answer = parse(model, AUTO, tagged(name, f"<think>a < b</think>\n\nOn it.\n\n{calls}\n"))
    assert (answer.reasoning, answer.content, answer.parsed_calls()) == ("a < b", "On it.", [FIND, NOW])
    assert parse(model, AnswerRules(tools=TOOLS, single_call=True), calls).parsed_calls() == [FIND]
    assert parse(model, AUTO, f"{calls} Done. ").content == "Done. "
    assert parse(model, AnswerRules(), calls) == Answer(content=calls)
    unknown = "Text " + calls.replace("find", "rm").replace("now", "ls") + " "
    assert parse(model, AUTO, unknown) == Answer(content=unknown)


@pytest.mark.parametrize(
    ("name", "text", "calls"),
    [
        ("hermes", '<tool_call>{"name": "now"}</tool_call>', [NOW]),
        ("hermes", '<tool_call>{"name": "now", "arguments": null}</tool_call>', [NOW]),
        ("hermes", '<tool_call>{"arguments": {"zip": "01234", "days": 3}, "name": "find"}</tool_call>', [FIND]),
        ("hermes", '<tool_call>{"name":"find","arguments":"{\\"days\\": 3}"}</tool_call>', [("find", {"days": 3})]),
        ("hermes", '<tool_call>{"name":"find","arguments":{"zip":"a\nb"}}</tool_call>', [("find", {"zip": "a\nb"})]),
        ("glm", WRITTEN["glm"].replace("<arg_", "\n<arg_").replace("</tool", "\n</tool"), [FIND, NOW]),
        ("deepseekv32", deepseek('<@invoke name="now">\n</@invoke>'), [NOW]),
        ("deepseekv32", deepseek('<@function_calls>\n<@invoke name="now"></@invoke>\n</@funct'), [NOW]),
        ("deepseekv4", deepseek('<@tool_calls><@invoke name="find">{"days": 3}</@invoke>'), [("find", {"days": 3})]),
        ("deepseekv41", WRITTEN["deepseekv41"].replace(" calls>", " tool_calls>"), [FIND, NOW]),
        ("kimi_k3", xtml('[call tool="find">[json type="object">{"days": 3}[/json>[/call>'), [("find", {"days": 3})]),
        ("kimi_k3", xtml('[call tool="find">[argument key="zip">12[/argument>[/call>'), [("find", {"zip": "12"})]),
    ],
    ids=range(12),
)
def test_other_ways_that_models_write_a_whole_call(name, text, calls):
    answer = parse(model_for(name), AUTO, text)
    assert (answer.content, answer.parsed_calls()) == ("", calls)


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("glm", "<tool_call>find<arg_key>zip</arg_key>01234</tool_call>", '{"zip": 01234'),
        ("hermes", '<tool_call>{"name": "find", "arguments": {\'zip\': 1}}</tool_call>', "{'zip': 1}}"),
        ("hermes", '<tool_call>{"name": "find", "arguments": {"days": NaN}}</tool_call>', '{"days": NaN}}'),
        ("hermes", '<tool_call>{"name": "find", "arguments": {"zip": "\\ud800"}}</tool_call>', '{"zip": "\\ud800"}}'),
        ("deepseekv31", deepseek("<[tool_call_begin]>find<[tool_sep]>[1]<[tool_call_end]>"), "[1]"),
    ],
    ids=range(5),
)
def test_a_malformed_call_is_a_call_that_is_not_whole_and_the_next_is_still_read(name, text, arguments):
    answer = parse(model_for(name), AUTO, text + written(name, NOW))
    assert answer == Answer(calls=(("find", arguments), ("now", "{}")), is_whole=False)


@each_format
def test_a_cut_call_has_the_start_of_its_arguments_and_is_never_whole(name):
    model, text = model_for(name), written(name, FIND)
    tokens, ((_, arguments),) = encode(model, text), parse(model, AUTO, text).calls
    closed_at = len(encode(model, text[: text.index(CALL_FORMATS[name].call_close)] + CALL_FORMATS[name].call_close))
    for length in range(len(tokens)):
        answer = parse(model, AUTO, tokens[:length])
        assert answer.is_whole == (length >= closed_at)
        if answer.calls:
            assert (answer.content, arguments.startswith(answer.calls[0][1])) == ("", True)
        else:
            assert answer.content == model.decode(tokens[:length])


@each_format
@pytest.mark.parametrize("value", ["line\n" * 20, [{"line": n} for n in range(20)]], ids=["text", "list"])
def test_long_arguments_come_as_they_are_written(name, value):
    schema = {"type": ["string", "null"]} if isinstance(value, str) else {"type": "array"}
    model = model_for(name)
    config = model.chat_format.parser_config(AnswerRules(tools=[Tool("write", {"properties": {"body": schema}})]))
    parser = ChatParser(config)
    pieces = detokenized(model, config, encode(model, written(name, ("write", {"body": value}))))
    kinds = [part.kind for piece in pieces for part in parser.feed(piece)]
    assert (kinds[0], kinds.count("arguments") > 90) == ("call", True)


@each_format
def test_a_call_ends_the_reasoning(name):
    answer = parse(model_for(name), THINKING, tagged(name, f"Look it up.{WRITTEN[name]}\n</think>Asked."))
    assert (answer.reasoning, answer.content, answer.parsed_calls()) == ("Look it up.", "Asked.", [FIND, NOW])


@each_format
def test_markup_in_ordinary_tokens_is_data(name):
    model, quoted = model_for(name), tagged(name, f"Say </think> then {WRITTEN[name]}")
    answer = parse(model, THINKING, spell(quoted) + encode(model, tagged(name, "</think>")) + spell(quoted))
    assert answer == Answer(reasoning=quoted, content=quoted)


@each_format
@with_and_without_tokens
def test_markup_inside_a_value_is_data(name, has_tokens):
    call_format = CALL_FORMATS[name]
    markers = [*call_format.tokens, call_format.call_close, call_format.section_close, "</think>", "```", "}"]
    call = ("find", {"zip": f" {getattr(call_format, 'value_close', '')} or ".join(markers)})
    assert parse(model_for(name, has_tokens), AUTO, written(name, call, NOW)).parsed_calls() == [call, NOW]


@each_format
def test_even_a_whole_call_in_ordinary_tokens_can_be_a_value(name):
    model = model_for(name)
    before, after = written(name, ("find", {"zip": "VALUE"})).split("VALUE")
    value = WRITTEN[name] if isinstance(CALL_FORMATS[name], TaggedCalls) else json.dumps(WRITTEN[name])[1:-1]
    answer = parse(model, AUTO, encode(model, before) + spell(value) + encode(model, after))
    assert answer.parsed_calls() == [("find", {"zip": WRITTEN[name]})]


def test_structured_content_holds_no_calls():
    model, rules = model_for("hermes", has_tokens=False), AnswerRules(tools=TOOLS, content_rule="any")
    text = "[1]" + WRITTEN["hermes"]
    assert parse(model, rules, text) == Answer(content=text)
    assert parse(model, rules, WRITTEN["hermes"]).parsed_calls() == [FIND, NOW]


STRING, NULL, INTEGER = {"type": "string"}, {"type": "null"}, {"type": "integer"}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"anyOf": [STRING, NULL]}, "null", None),
        ({"anyOf": [STRING, NULL]}, "nullable", "nullable"),
        ({"anyOf": [STRING, NULL]}, "12", "12"),
        (STRING, "null", "null"),
        (STRING, ' "a"\n', ' "a"\n'),
        (STRING, "", ""),
        (STRING | {"nullable": True}, "null", None),
        ({"$ref": "#/$defs/text"}, "123", "123"),
        ({"allOf": [{"type": ["string", "integer"]}, {"$ref": "#/$defs/text"}]}, "123", "123"),
        ({"oneOf": [STRING, {"type": "array"}]}, '["a"]', ["a"]),
        ({"oneOf": [STRING, {"type": "array"}]}, "[a](b)", "[a](b)"),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"type": ["string", "number"]}, "15", 15),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"const": True}, "true", True),
        ({"if": {"minimum": 0}, "then": STRING, "else": NULL}, "7", "7"),
        ({"$ref": "#/$defs/loop"}, "7", 7),
        (INTEGER, "three", "three"),
        ({}, '{"a": [1]}', {"a": [1]}),
        ({}, "7e512", "7e512"),
        ({"type": "array"}, "[1, -7e512]", [1, "-7e512"]),
        ({}, "Infinity", "Infinity"),
    ],
    ids=str,
)
def test_a_bare_value_takes_its_type_from_the_whole_schema(schema, text, value):
    definitions = {"text": STRING, "loop": {"$ref": "#/$defs/loop"}, "top": {"properties": {"x": schema}}}
    for top in ({"allOf": [{"$ref": "#/$defs/top"}]}, {"additionalProperties": schema}):
        rules = AnswerRules(tools=[Tool("f", top | {"$defs": definitions})])
        answer = parse(model_for("glm"), rules, written("glm", ("f", {"x": text})))
        assert json.dumps(answer.parsed_calls()) == json.dumps([("f", {"x": value})])


def test_the_schema_overrules_a_wrong_string_attribute():
    text = written("deepseekv32", ("find", {"zip": 1234, "days": "3", "other": "3", "more": 3}))
    expected = {"zip": "1234", "days": 3, "other": "3", "more": 3}
    assert parse(model_for("deepseekv32"), AUTO, text).parsed_calls() == [("find", expected)]


@each_format
def test_a_number_too_large_for_a_double_stays_as_written(name):
    text = written(name, ("find", {"days": 777})).replace("777", "7e512")
    assert parse(model_for(name), AUTO, text).parsed_calls() == [("find", {"days": "7e512"})]


@pytest.mark.parametrize(
    ("text", "in_reasoning", "parts"),
    [
        ("why</think> because ", True, ("why", "because ")),
        ("cut short </thi", True, ("cut short </thi", "")),
        (" <thin ice", False, ("", " <thin ice")),
        ("\n<think>why</think>", False, ("why", "")),
        ("use <think> tags</think>", False, ("", "use <think> tags</think>")),
    ],
)
@with_and_without_tokens
def test_reasoning(text, in_reasoning, parts, has_tokens):
    assert parse(model_for("hermes", has_tokens), AnswerRules(in_reasoning), text)[:2] == parts


@seeded
@given(st.sampled_from(list(CALL_FORMATS)), st.booleans(), st.booleans(), st.data())
def test_however_a_damaged_answer_is_cut_the_pieces_add_up_to_the_whole(name, has_tokens, in_reasoning, data):
    model, text = model_for(name, has_tokens), tagged(name, f"So.</think>\nOn it.\n{WRITTEN[name]}")
    tags = CALL_FORMATS[name].tags[:-1]
    inserts = st.sampled_from([*CALL_FORMATS[name].tokens, *'"\\{}[]<, \né', *tags, "7e512", "null", ""])
    for _ in range(data.draw(st.integers(0, 4))):
        start = data.draw(st.integers(0, len(text)))
        text = text[:start] + data.draw(inserts) + text[start + data.draw(st.sampled_from([0, 0, 1, 9, 500])) :]
    config = model.chat_format.parser_config(AnswerRules(in_reasoning, TOOLS))
    chars = "".join(detokenized(model, config, encode(model, text)))
    cuts = sorted(data.draw(st.sets(st.integers(0, len(chars)))))
    whole = add_up(ChatParser(config), [chars])
    assert add_up(ChatParser(config), [chars[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]) == whole
    assert add_up(ChatParser(config), list(chars)) == whole
    json.dumps(whole, ensure_ascii=False).encode()  # no symbol is left
    if whole.is_whole:
        assert all(isinstance(arguments, dict) for _, arguments in whole.parsed_calls())
