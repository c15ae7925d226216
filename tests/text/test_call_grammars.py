"""What a grammar allows, the parser reads, and jsonschema accepts."""

import random
from contextlib import suppress
from dataclasses import replace

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvbaton.text import grammars
from kvbaton.text.formats.calls import Tool
from kvbaton.text.formats.chat_format import AnswerRules
from tests.support.chat_models import EOS, allowed_tokens, allows, encode, matcher, model_for, parse, spell, tagged
from tests.text.test_chat_parser import FIND, NOW, TOOLS, WRITTEN, each_format, with_and_without_tokens, written

FORCED = AnswerRules(tools=TOOLS, must_call=True)
NODE = {"type": "object", "properties": {"next": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}}}
PROPERTIES = {
    "text": {"type": "string", "description": "any"},
    "short": {"$ref": "#/$defs/short"},
    "unit": {"enum": ["c", "cm", "1", 2, None]},
    "code": {"type": "string", "pattern": r"^[A-C]\d/$"},
    "day": {"type": "string", "format": "date"},
    "maybe": {"anyOf": [{"type": "string", "maxLength": 4}, {"type": "null"}]},
    "one or many": {"type": ["string", "array"], "items": {"type": "boolean"}, "maxItems": 2},
    "count": {"type": "integer", "minimum": 1, "maximum": 9},
    "node": {"$ref": "#/$defs/node"},
}
DEFINITIONS = {"short": {"type": "string", "minLength": 1, "maxLength": 3}, "node": NODE}
SCHEMAS = {
    "all": {"properties": PROPERTIES, "required": list(PROPERTIES), "$defs": DEFINITIONS},
    "some": {"properties": PROPERTIES, "$defs": DEFINITIONS},
    "either": {"anyOf": [{"properties": {key: {"const": key}}, "required": [key]} for key in "ab"]},
    "open": {"properties": {"a": {"type": "null"}}, "additionalProperties": {"type": "boolean"}},
}


def random_answer(model, rules, rng):
    """Of a model that likes to close what it has opened."""
    closers = {*spell('"}]'), *model.added_ids.values()}
    walk, tokens = matcher(model, rules), []
    while len(tokens) < 3000:
        allowed = allowed_tokens(walk)
        if tokens[-2:] != spell("</") and len(allowed) > 100 and rng.random() < 0.2:
            allowed = [token for token in allowed if token in closers] or allowed
        token = rng.choice(allowed)
        if token == EOS:
            return tokens
        closing = encode(model, "</\uff5cDSML\uff5c") if "\uff5cDSML\uff5c" in model.added_ids else []
        can_close = closing and len(allowed) > 100 and walk.validate_tokens(closing) == len(closing)
        for each in closing if can_close and rng.random() < 0.2 else [token]:
            walk.consume_token(each)
            tokens.append(each)
    raise AssertionError(model.decode(tokens))


@each_format
@pytest.mark.parametrize("in_reasoning", [False, True])
def test_whatever_a_forced_call_can_be_it_is_whole_and_valid(name, in_reasoning):
    model, rng, seen = model_for(name), random.Random(0), set()
    tools = [Tool(key, schema, strict=in_reasoning) for key, schema in SCHEMAS.items()]
    rules = AnswerRules(in_reasoning, tools, must_call=True)
    for _ in range(16):
        answer = parse(model, rules, random_answer(model, rules, rng))
        assert not answer.content
        for tool, arguments in answer.parsed_calls():
            jsonschema.validate(arguments, SCHEMAS[tool], format_checker=jsonschema.FormatChecker())
            seen.add(tool)
    assert seen == set(SCHEMAS)


@each_format
@with_and_without_tokens
def test_a_forced_call_is_in_the_models_own_format(name, has_tokens):
    model, calls = model_for(name, has_tokens), WRITTEN[name]
    assert allows(model, FORCED, calls)
    assert allows(model, replace(FORCED, in_reasoning=True), tagged(name, f"So.</think>\n\n{calls}"))
    assert allows(model, replace(FORCED, in_reasoning=True), f"So.{calls}")
    assert not allows(model, FORCED, f"On it.{calls}")
    assert not allows(model, replace(FORCED, single_call=True), calls)
    assert not allows(model, FORCED, written(name, ("find", {"days": "three"})))


@each_format
def test_the_grammar_too_takes_markup_in_ordinary_tokens_for_data(name):
    model, rules = model_for(name), replace(FORCED, in_reasoning=True)
    thought = spell(tagged(name, f"</think>{WRITTEN[name]}"))
    assert not allows(model, rules, thought)
    assert allows(model, rules, thought + encode(model, tagged(name, f"</think>{WRITTEN[name]}")))


@each_format
@pytest.mark.parametrize(
    ("schema", "is_open"),
    [
        ({"properties": {"a": {}}}, False),
        ({"properties": {"a": {}}, "additionalProperties": True}, True),
        ({"type": "object"}, True),
    ],
    ids=range(3),
)
def test_a_forced_call_has_only_the_listed_keys_unless_the_schema_says_otherwise(name, schema, is_open):
    top = AnswerRules(tools=[Tool("f", schema)], must_call=True)
    assert allows(model_for(name), top, written(name, ("f", {"a": 1, "ab": "[x"}))) == is_open
    inner = AnswerRules(tools=[Tool("f", {"properties": {"x": schema | {"type": "object"}}})], must_call=True)
    assert allows(model_for(name), inner, written(name, ("f", {"x": {"a": 1, "b": 2}}))) == is_open


def test_an_object_that_is_put_together_stays_open():
    schema = {"allOf": [{"$ref": "#/$defs/a"}, {"properties": {"b": {}}}], "$defs": {"a": {"properties": {"a": {}}}}}
    rules = AnswerRules(tools=[Tool("f", schema)], must_call=True)
    assert allows(model_for("hermes"), rules, written("hermes", ("f", {"a": 1, "b": 2})))


@pytest.mark.parametrize("name", ["hermes", "glm", "deepseekv32"])
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "array", "uniqueItems": True}, [1]),
        ({"oneOf": [{"type": "object", "required": ["a"]}, {"type": "object", "required": ["b"]}]}, {"a": 1}),
        ({"type": "string", "format": "file-path"}, "/a"),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, 5),
    ],
    ids=["uniqueItems", "oneOf", "format", "int64"],
)
def test_what_cannot_be_enforced_is_relaxed_unless_the_tool_is_strict(name, schema, value):
    model, parameters = model_for(name), {"properties": {"x": schema}, "required": ["x"]}
    assert allows(model, AnswerRules(tools=[Tool("f", parameters)], must_call=True), written(name, ("f", {"x": value})))
    with pytest.raises(ValueError):
        matcher(model, AnswerRules(tools=[Tool("f", parameters, strict=True)]))


@each_format
@with_and_without_tokens
def test_strict_holds_under_auto_and_leaves_the_rest_free(name, has_tokens):
    model = model_for(name, has_tokens)
    assert model.chat_format.grammar(AnswerRules(tools=TOOLS)) is None
    rules = AnswerRules(tools=[Tool("find", TOOLS[0].schema, strict=True), TOOLS[1]])
    assert allows(model, rules, "No <call> is needed.")
    assert allows(
        model, rules, tagged(name, f"<think>So.</think>On it.\n\n{written(name, FIND, ('now', {'any': [1]}))}")
    )
    assert not allows(model, rules, f"On it.{written(name, NOW, ('find', {'days': 'three'}))}")
    assert not allows(model, rules, tagged(name, f"<think>So.{written(name, ('find', {'days': 'three'}))}</think>"))


@each_format
def test_a_response_format_beside_tools_allows_the_json_or_a_call(name):
    rules = AnswerRules(tools=TOOLS, content_rule=grammars.json_rule({"type": "array"}))
    assert [allows(model_for(name), rules, text) for text in ("[1]", WRITTEN[name], "Hello")] == [True, True, False]


@pytest.mark.parametrize(
    ("rule", "good", "bad"),
    [
        (grammars.regex_rule(r"^\d+/(a|b)\n$"), "12/b\n", "12/c\n"),
        (grammars.regex_rule("a|b"), "b", "ab"),
        (grammars.choice_rule(["no", 'not "é"\n🙂']), 'not "é"\n🙂', "not"),
    ],
    ids=range(3),
)
def test_regexes_and_choices(rule, good, bad):
    assert [allows(model_for("hermes"), AnswerRules(content_rule=rule), text) for text in (good, bad)] == [True, False]


keywords = st.sampled_from(
    [
        *("properties", "required", "additionalProperties", "$ref", "$defs", "allOf", "anyOf", "if", "then", "type"),
        *("enum", "const", "pattern", "format", "minLength", "maximum", "nullable", "string", "#", "#/$defs/type", ""),
    ]
)
any_json = st.recursive(
    st.none() | st.booleans() | st.integers() | keywords,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keywords, inner, max_size=4),
    max_leaves=20,
)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.dictionaries(keywords, any_json), st.sampled_from(["glm", "deepseekv4", "hermes"]), st.booleans())
def test_any_json_as_a_tools_schema_gives_a_grammar_or_a_clear_error(schema, name, is_property):
    tool = Tool("f", {"properties": {"x": schema}} if is_property else schema)
    assert parse(model_for(name), AnswerRules(tools=[tool]), written(name, ("f", {"x": 1}))).is_whole
    with suppress(ValueError):
        matcher(model_for(name), AnswerRules(tools=[tool], must_call=True))
