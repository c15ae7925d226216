"""The limits on schemas, and a worker's cache of compiled grammars."""

import json
import weakref
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher
from tokenizers import Tokenizer

from kvbaton.engine.grammar import MAX_CACHE_BYTES, GrammarMatchers
from kvbaton.text import grammars
from tests.support import tiny
from tests.text import schemas

seeded = settings(max_examples=40, deadline=None, derandomize=True, database=None)
names = st.sampled_from(["properties", "required", "items", "$ref", "const"]) | st.text(max_size=3)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | names,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3),
    max_leaves=12,
)
either_use = st.sampled_from([grammars.json_rules, lambda schema: grammars.call_rules({"tool": schema}, False)])


@seeded
@given(st.dictionaries(names, values))
def test_any_small_json_passes_the_limits_unchanged(schema):
    written = json.loads(grammars.json_rules(schema).removeprefix("answer: %json "))
    del written["x-guidance"]
    assert json.dumps(written) == json.dumps(schema)


@seeded
@given(st.text("aé界🙂", min_size=1, max_size=5), either_use)
def test_size_is_counted_in_utf8_bytes(text, rules):
    count, rest = divmod(grammars.MAX_SCHEMA_BYTES - len('{"const":""}'), len(text.encode()))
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
    assert grammars.call_rules(tools, True)
    with pytest.raises(ValueError, match="at most 524288 bytes together"):
        grammars.call_rules(tools | {"c": {"const": "界" * 1000}}, True)


@pytest.fixture
def matchers(tmp_path):
    tiny.write_tokenizer(tmp_path)
    config = SimpleNamespace(vocab_size=tiny.VOCABULARY)
    return GrammarMatchers(SimpleNamespace(folder=tmp_path, config=config, eos_token_ids=(tiny.EOS,)))


@pytest.fixture
def encode(matchers, tmp_path):
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    return lambda text: tokenizer.encode(text).ids


def grammar(schema):
    return LLMatcher.grammar_from_lark(f"start: answer\n{grammars.json_rules(schema)}")


def test_a_cached_grammar_waits_for_no_compile(matchers):
    ordinary, large = grammar({"type": "object"}), grammar({"const": "x" * 200_000})
    compiled = matchers.submit(ordinary).result()
    compiling = matchers.submit(large)
    assert matchers.submit(ordinary).result(timeout=0) is compiled
    assert matchers.submit(large).result() is compiling.result()


def test_large_grammars_leave_the_cache_unless_they_are_held_and_ordinary_ones_stay(matchers):
    ordinary = weakref.ref(matchers.submit(grammar({"type": "object"})).result())
    longest = grammar({"const": "x" * 250_000})
    held = matchers.submit(longest)
    large = [weakref.ref(matchers.submit(grammar({"const": letter * 200_000})).result()) for letter in "abcdefgh"]
    assert sum(compiled() is not None for compiled in large) * 90e6 < MAX_CACHE_BYTES  # each was measured at 94 MB
    assert ordinary() is not None
    assert matchers.submit(longest).result(timeout=0) is held.result()


def test_a_grammar_counts_for_more_as_its_lexer_grows(matchers, encode):
    counting = grammar({"type": "string", "maxLength": 9999})  # each length is a new state
    compiled = matchers.submit(counting).result()
    before = compiled.num_bytes
    for length in range(200):
        matchers.allowed_tokens("a", counting, encode('"' + "x" * length), num_drafts=0)
    assert compiled.num_bytes > before


def test_an_answer_that_breaks_a_lexer_fails_alone(matchers, encode):
    costly = grammar({"anyOf": [{"type": "string", "pattern": "^(.{0,200}a){1,200}$"}, {"type": "integer"}]})
    matchers.allowed_tokens("bystander", costly, encode("1"), num_drafts=0)
    answer = encode('"' + "ab" * 200)
    for length in range(len(answer)):
        matchers.allowed_tokens("culprit", costly, answer[:length], num_drafts=0)
        if matchers.errors:
            break
    for id in ("bystander", "newcomer"):
        assert matchers.allowed_tokens(id, costly, encode("12"), num_drafts=0)[encode("3")].all()
    assert list(matchers.errors) == ["culprit"]


def test_the_widest_object_that_passes_can_be_written_to_its_end(matchers, encode):
    widest = grammar(schemas.optional_properties(grammars.MAX_OPTIONAL_PROPERTIES))
    answer = [*encode('{"p0": 1, "p1": 2, "p1023": 3, "other": 4}'), tiny.EOS]
    for length, token in enumerate(answer):
        assert matchers.allowed_tokens("a", widest, answer[:length], num_drafts=0)[token]
    assert not matchers.errors
