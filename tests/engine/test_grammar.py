"""A worker's cache of compiled grammars."""

import weakref
from types import SimpleNamespace

import pytest
from llguidance import LLMatcher
from tokenizers import Tokenizer

from kvbaton.engine.sampling.grammar import MAX_CACHE_BYTES, GrammarMatchers
from kvbaton.text import grammars
from kvbaton.text.schemas.limits import MAX_OPTIONAL_PROPERTIES
from tests.support import schemas, tiny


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
    return LLMatcher.grammar_from_lark(f"start: {grammars.json_rule(schema)}")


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
    widest = grammar(schemas.optional_properties(MAX_OPTIONAL_PROPERTIES))
    answer = [*encode('{"p0": 1, "p1": 2, "p1023": 3, "other": 4}'), tiny.EOS]
    for length, token in enumerate(answer):
        assert matchers.allowed_tokens("a", widest, answer[:length], num_drafts=0)[token]
    assert not matchers.errors
