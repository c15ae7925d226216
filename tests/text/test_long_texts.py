"""A text far past the context is refused without being tokenised whole, and one that fits is tokenised as ever."""

import random
from unittest import mock

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from kvbaton.text import long_texts
from kvbaton.text.tokenizer import ModelTokenizer

WORD = "abcdefghijklmnopqrstuvwxyz"
BACKEND = Tokenizer(models.WordLevel({"?": 0, WORD: 1, "a": 2, "a" * 128: 3}, unk_token="?"))
BACKEND.pre_tokenizer = pre_tokenizers.Whitespace()
MODEL = ModelTokenizer(
    {"tokenizer.json": BACKEND.to_str().encode()}, model_name="m", model_type="", vocab_size=4, eos_token_ids=()
)


def test_counting_stops_soon_after_the_limit():
    watched = mock.patch.object(MODEL, "_ids", wraps=MODEL._ids)
    with watched as tokenised, pytest.raises(ValueError, match="131072 tokens"):
        MODEL.encode("a " * 4_000_000, 131_072)
    assert 262_144 < sum(len(call.args[0]) for call in tokenised.call_args_list) < 400_000


def test_a_long_text_that_just_fits_has_its_own_tokens_and_not_its_pieces():
    assert MODEL.encode(f"{WORD} " * 50_000, 50_000) == [1] * 50_000


def test_megabytes_of_padding_are_refused_after_a_few_pieces():
    watched = mock.patch.object(MODEL, "_ids", wraps=MODEL._ids)
    with watched as tokenised, pytest.raises(ValueError, match="mostly padding"):
        MODEL.encode(" " * 8_000_000, 131_072)
    assert sum(len(call.args[0]) for call in tokenised.call_args_list) < 300_000


@pytest.mark.parametrize(
    ("template", "prefix", "is_cut"),
    [("$A", "", True), ("<s> $A", "", True), ("<s> $A <s>", "", False), ("$A", "_", False)],
    ids=["plain", "BOS", "EOS", "prefix"],
)
def test_a_long_text_is_tokenised_in_pieces_only_where_that_keeps_its_ids(monkeypatch, template, prefix, is_cut):
    backend = Tokenizer(models.BPE({"a": 0, "b": 1, " ": 2, "_": 3, "b ": 4, "<s>": 5}, [("b", " ")]))
    backend.normalizer = normalizers.Prepend(prefix) if prefix else None
    backend.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 5)])
    lengths = []

    def encode(text, add_special_tokens):
        lengths.append(len(text))
        return backend.encode(text, add_special_tokens=add_special_tokens).ids

    monkeypatch.setattr(long_texts, "_PIECE_CHARS", 1001)
    text = " ".join(random.Random(0).choices(["a", "ab", "ba", "b"], k=8000))  # no cut may follow a "b"
    assert long_texts.encode_in_pieces(encode, text, True) == backend.encode(text).ids
    assert (max(lengths) < 5000) == is_cut
