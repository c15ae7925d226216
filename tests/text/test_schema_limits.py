"""The limits on schemas."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvbaton.text import grammars
from kvbaton.text.formats.calls import Tool
from kvbaton.text.formats.chat_format import AnswerRules
from kvbaton.text.schemas.limits import MAX_SCHEMA_BYTES
from tests.support import chat_models, schemas

seeded = settings(max_examples=40, deadline=None, derandomize=True, database=None)
names = st.sampled_from(["properties", "required", "items", "$ref", "const"]) | st.text(max_size=3)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | names,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3),
    max_leaves=12,
)


def forced(tools, tool_format="hermes"):
    rules = AnswerRules(tools=[Tool(*tool) for tool in tools.items()], must_call=True)
    return chat_models.model_for(tool_format).chat_format.grammar(rules)


either_use = st.sampled_from([grammars.json_rule, lambda schema: forced({"tool": schema})])


@seeded
@given(st.dictionaries(names, values))
def test_any_small_json_passes_the_limits_unchanged(schema):
    written = json.loads(grammars.json_rule(schema).removeprefix("%json "))
    del written["x-guidance"]
    assert json.dumps(written) == json.dumps(schema)


@seeded
@given(st.text("aé界🙂", min_size=1, max_size=5), either_use)
def test_size_is_counted_in_utf8_bytes(text, rules):
    count, rest = divmod(MAX_SCHEMA_BYTES - len('{"const":""}'), len(text.encode()))
    largest = text * count + "a" * rest
    assert rules({"const": largest})
    with pytest.raises(ValueError, match="at most 262144 bytes"):
        rules({"const": largest + "a"})


@seeded
@given(st.lists(st.booleans(), min_size=62, max_size=62), either_use)
def test_depth_counts_arrays_and_objects_alike(in_array, rules):
    deepest = {}
    for is_array in in_array:
        deepest = [0, deepest] if is_array else {"a": 0, "b": deepest}
    assert rules({"const": deepest})
    with pytest.raises(ValueError, match="at most 64 deep"):
        rules({"const": [deepest]})


@seeded
@given(st.sets(st.integers(0, 2049), max_size=4) | st.sampled_from([{1024}, {1025}, {1024, 2049}]), either_use)
def test_only_a_run_of_optional_properties_is_limited(required, rules):
    schema = {"items": schemas.optional_properties(2050) | {"required": [f"p{index}" for index in required]}}
    marks = "".join("R" if index in required else "o" for index in range(2050))
    if "o" * 1025 in marks:
        with pytest.raises(ValueError, match="at most 1024 optional properties"):
            rules(schema)
    else:
        assert rules(schema)


def test_forced_tools_share_a_size_limit():
    tools = {name: {"const": "界" * 87_000} for name in "ab"}
    assert forced(tools)
    with pytest.raises(ValueError, match="at most 524288 bytes together"):
        forced(tools | {"c": {"const": "界" * 1000}})


def test_references_cannot_swell_a_grammar():
    properties = {f"p{index}": {"$ref": "#/$defs/large", "maxItems": index} for index in range(1000)}
    schema = {"properties": properties, "$defs": {"large": {"const": ["x" * 100_000]}}}
    with pytest.raises(ValueError, match="at most 4194304 characters"):
        forced({"tool": schema}, "glm")
