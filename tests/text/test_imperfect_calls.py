"""Calls that models write slightly wrong, and schemas that llguidance cannot enforce in full."""

import json

import pytest
from llguidance import LLMatcher

from kvbaton.text.formats.calls import Tool
from kvbaton.text.formats.chat_format import AnswerRules
from tests.support.chat_models import allows, deepseek, encode, matcher, model_for, parse
from tests.text.test_chat_parser import AUTO, FIND, each_format, with_and_without_tokens, written

PORT = {"properties": {"port": {"type": "string"}}}
NEEDS_PORT = PORT | {"required": ["port"]}
OSLO = {"port": "Oslo"}


def arguments_read(name, schema, arguments):
    answer = parse(model_for(name), AnswerRules(tools=[Tool("tide", schema)]), written(name, ("tide", arguments)))
    ((_, read),) = answer.parsed_calls()
    return read


@each_format
@pytest.mark.parametrize(
    ("schema", "arguments", "meant"),
    [
        (NEEDS_PORT, {"arguments": OSLO}, OSLO),
        (NEEDS_PORT, {"input": json.dumps(OSLO)}, OSLO),
        (PORT, {"any key": OSLO}, OSLO),
        ({"additionalProperties": False}, {"arguments": {}}, {}),
    ],
    ids=range(4),
)
def test_arguments_are_taken_out_of_a_key_that_the_tool_lacks(name, schema, arguments, meant):
    assert arguments_read(name, schema, arguments) == meant


@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        ({"properties": {"arguments": {}, "port": {}}}, {"arguments": OSLO}),
        (PORT | {"additionalProperties": True}, {"arguments": OSLO}),
        ({"type": "object"}, {"arguments": {}}),
        (NEEDS_PORT, {"arguments": OSLO, "port": "Bergen"}),
        (NEEDS_PORT, {"arguments": {"city": "Oslo"}}),
        (NEEDS_PORT, {"arguments": "Oslo"}),
    ],
    ids=["declared", "open", "free", "two keys", "other keys inside", "no object"],
)
def test_what_may_not_be_a_wrapper_stays(schema, arguments):
    assert arguments_read("deepseekv4", schema, arguments) == arguments


def test_a_wrapped_call_that_is_cut_is_given_as_far_as_it_was_written():
    model, text = model_for("hermes"), written("hermes", ("tide", {"arguments": OSLO}))
    answer = parse(model, AnswerRules(tools=[Tool("tide", NEEDS_PORT)]), encode(model, text[: text.index("lo")]))
    assert (answer.calls, answer.is_whole) == ((("tide", '{"arguments": {"port": "Os'),), False)


@pytest.mark.parametrize("name", ["deepseekv32", "deepseekv4"])
@with_and_without_tokens
def test_the_schema_types_a_dsml_parameter_without_its_string_attribute(name, has_tokens):
    parameters = '<@parameter name="zip">01234</@parameter>\n<@parameter name="days">3</@parameter>'
    text = deepseek(f'<@invoke name="find">\n{parameters}\n</@invoke>')
    assert parse(model_for(name, has_tokens), AUTO, text).parsed_calls() == [FIND]


@pytest.mark.parametrize(
    ("call_id", "name"),
    [
        ("functions_tide_table_1", "tide_table"),
        ("functionstide_table12", "tide_table"),
        ("functions.tide_table_1", "tide_table"),
        ("functions_tide_table_2_0", "tide_table_2"),
        ("functions_sea_depth_3", "sea.depth"),
        ("functions.tide_table_2:0", "tide_table_2"),
        ("functions.tide_table_3:0", None),
    ],
)
def test_a_kimi_id_in_another_spelling_names_its_tool(call_id, name):
    rules = AnswerRules(tools=[Tool(known, {}) for known in ("tide_table", "tide_table_2", "sea.depth")])
    text = f"<|tool_call_begin|>{call_id}<|tool_call_argument_begin|>{{}}<|tool_call_end|>"
    answer = parse(model_for("kimi_k2"), rules, text)
    assert (answer.calls, answer.content) == ((((name, "{}"),), "") if name else ((), text))


UNSUPPORTED_PATTERNS = [
    *(r"^(?!\.)(?!.*\.\.)[\w.]+@\w+$", r"(?<=a)b", r"\bx\b", r"x\B", r"(x)\1", r"(?<n>x)\k<n>", r"(?>x)", r"^x\Z"),
    *(r"[^]", r"[\b]", r"[[]", r"x{,3}", r"^{x}$", r"\cA", r"\ud83d", r"(?m)^x$"),
]
SUPPORTED_PATTERNS = [
    *(r"^\\b$", r"^[(?!]$", r"^\(\?=$", r"^(?:a|b){2,}$", r"^(?<n>a)$", r"(?i)^a$", r"\Aa\z", r"^\p{Lu}$"),
    *(r"^[\d-.]\/$", r"^\u00e9\x41$", r"^[[:digit:]]$"),
]


@pytest.mark.parametrize("name", ["hermes", "glm", "deepseekv4"])
def test_a_forced_call_goes_without_just_the_patterns_that_llguidance_cannot_compile(name):
    for pattern in [*UNSUPPORTED_PATTERNS, *SUPPORTED_PATTERNS]:
        string = {"type": "string", "pattern": pattern}
        error = LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(string))
        assert bool(error) == (pattern in UNSUPPORTED_PATTERNS), pattern
        rules = AnswerRules(tools=[Tool("f", {"properties": {"to": string}})], must_call=True)
        assert allows(model_for(name), rules, written(name, ("f", {"to": "no match"}))) == bool(error), pattern


@pytest.mark.parametrize("name", ["hermes", "glm"])
def test_a_dropped_pattern_leaves_the_other_limits_and_a_strict_tool_keeps_it(name):
    string = {"type": "string", "pattern": r"\bx", "maxLength": 2}
    named = {"type": "object", "patternProperties": {"^(?!_)": {}}, "additionalProperties": False}
    model, schema = model_for(name), {"properties": {"to": string, "named": named}}
    rules = AnswerRules(tools=[Tool("f", schema)], must_call=True)
    assert allows(model, rules, written(name, ("f", {"to": "ab", "named": {"a": 1}})))
    assert not allows(model, rules, written(name, ("f", {"to": "abc"})))
    with pytest.raises(ValueError):
        matcher(model, AnswerRules(tools=[Tool("f", schema, strict=True)]))
