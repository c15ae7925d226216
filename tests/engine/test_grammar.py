"""A worker's cache of compiled grammars."""

import weakref
from types import SimpleNamespace

import pytest
from llguidance import LLMatcher
from tokenizers import Tokenizer

from kvbaton.engine.checkpoint.checkpoint import read_text_files
from kvbaton.engine.sampling.grammar import MAX_CACHE_BYTES, GrammarCompiler, GrammarMatcher
from kvbaton.text import grammars
from kvbaton.text.schemas.limits import MAX_OPTIONAL_PROPERTIES
from tests.support import schemas, tiny


@pytest.fixture
def compiler(tmp_path):
    tiny.write_tokenizer(tmp_path)
    config = SimpleNamespace(vocab_size=tiny.VOCABULARY)
    files = read_text_files(tmp_path)
    return GrammarCompiler(SimpleNamespace(text_files=lambda: files, config=config, eos_token_ids=(tiny.EOS,)))


@pytest.fixture
def encode(compiler, tmp_path):
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    return lambda text: tokenizer.encode(text).ids


def grammar(schema):
    return LLMatcher.grammar_from_lark(f"start: {grammars.json_rule(schema)}")


def test_a_cached_grammar_waits_for_no_compile(compiler):
    ordinary, large = grammar({"type": "object"}), grammar({"const": "x" * 200_000})
    compiled = compiler.submit(ordinary).result()
    compiling = compiler.submit(large)
    assert compiler.submit(ordinary).result(timeout=0) is compiled
    assert compiler.submit(large).result() is compiling.result()


def test_large_grammars_leave_the_cache_unless_they_are_held_and_ordinary_ones_stay(compiler):
    ordinary = weakref.ref(compiler.submit(grammar({"type": "object"})).result())
    longest = grammar({"const": "x" * 250_000})
    held = compiler.submit(longest)
    large = [weakref.ref(compiler.submit(grammar({"const": letter * 200_000})).result()) for letter in "abcdefgh"]
    assert sum(compiled() is not None for compiled in large) * 90e6 < MAX_CACHE_BYTES  # each was measured at 94 MB
    assert ordinary() is not None
    assert compiler.submit(longest).result(timeout=0) is held.result()


def test_a_grammar_counts_for_more_as_its_lexer_grows(compiler, encode):
    counting = grammar({"type": "string", "maxLength": 9999})  # each length is a new state
    compiled = compiler.submit(counting).result()
    before, matcher = compiled.num_bytes, GrammarMatcher(compiler, counting)
    for length in range(200):
        matcher.allowed_tokens(encode('"' + "x" * length), num_drafts=0)
    assert compiled.num_bytes > before


def test_an_answer_that_breaks_a_lexer_fails_alone(compiler, encode):
    costly = grammar({"anyOf": [{"type": "string", "pattern": "^(.{0,200}a){1,200}$"}, {"type": "integer"}]})
    bystander, culprit = GrammarMatcher(compiler, costly), GrammarMatcher(compiler, costly)
    bystander.allowed_tokens(encode("1"), num_drafts=0)
    answer = encode('"' + "ab" * 200)
    for length in range(len(answer)):
        culprit.allowed_tokens(answer[:length], num_drafts=0)
        if culprit.error:
            break
    assert culprit.error
    for other in bystander, GrammarMatcher(compiler, costly):
        assert other.allowed_tokens(encode("12"), num_drafts=0)[encode("3")].all()
        assert not other.error


def test_the_widest_object_that_passes_can_be_written_to_its_end(compiler, encode):
    matcher = GrammarMatcher(compiler, grammar(schemas.optional_properties(MAX_OPTIONAL_PROPERTIES)))
    answer = [*encode('{"p0": 1, "p1": 2, "p1023": 3, "other": 4}'), tiny.EOS]
    for length, token in enumerate(answer):
        assert matcher.allowed_tokens(answer[:length], num_drafts=0)[token]
    assert not matcher.error
