"""Kimi's kind of vocabulary, against the `tiktoken` package."""

import base64
import json
import random
from pathlib import Path

import pytest
import tiktoken
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from kvbaton.text.tiktoken_vocabulary import WORD_PATTERN, read_tiktoken
from kvbaton.tools.sample_text import sample_text
from tests.support import tiny

PIECES = [
    *(
        "接力赛",
        "的交接区",
        "漢字とひらがなカタカナ",
        "한국어",
        "Привет",
        "ÉCOLE",
        "naïve",
        "e\u0301",
        "ǅ",
        "ʰ",
        "مرحبا",
        "हिन्दी",
    ),
    *(
        "〇々",
        "\U00020000",
        "🙂",
        "👩\u200d💻",
        "don't",
        "I'LL",
        "HTTPServer",
        "camelCase",
        "12345678",
        "½²",
        "aaaaaaa",
        "x",
    ),
    *(" ", "   ", "\n", "\r\n", "\t", "\u00a0", "\u3000", "\u0085", "\x1c", "\x00", "...", "/", "'", "。", "<|", "|>"),
]
CONTROL = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 22: "<think>", 255: "[PAD]"}  # by their distance past the file


def mixed(seed, length, pieces=PIECES):
    return "".join(random.Random(seed).choices(pieces, k=length))


@pytest.fixture(scope="module")
def ranks():
    """Trained on uncut lines, so that many tokens cross the places where words are cut, and a wrong cut shows."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(
        vocab_size=6000, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator([*sample_text()[:60000].splitlines(), *(mixed(n, 3) for n in range(4000))], trainer)
    byte_of = {char: byte for byte, char in bytes_to_unicode().items()}
    found = {bytes(byte_of[char] for char in token): id for token, id in tokenizer.get_vocab().items()}
    return found | {b" qzxjqzxj": len(found)}  # which no merge leads to


@pytest.fixture(scope="module")
def files(ranks):
    added = {len(ranks) + n: {"content": text, "special": text != "<think>"} for n, text in CONTROL.items()}
    settings = {"added_tokens_decoder": added, "bos_token": "[BOS]", "eos_token": "[EOS]", "pad_token": "[PAD]"}
    settings |= {"tokenizer_class": "TikTokenTokenizer", "auto_map": {"AutoTokenizer": ["tokenization_kimi.X", None]}}
    return {
        "tiktoken.model": b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items()),
        "tokenizer_config.json": json.dumps(settings).encode(),
        "chat_template.jinja": b"{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}",
    }


@pytest.fixture(scope="module")
def encode(ranks):
    special = {CONTROL.get(n, f"<|reserved_token_{len(ranks) + n}|>"): len(ranks) + n for n in range(256)}
    encoding = tiktoken.Encoding("test", pat_str=WORD_PATTERN, mergeable_ranks=ranks, special_tokens=special)
    return lambda text: encoding.encode(text, allowed_special="all")


def test_ids_are_tiktokens(files, ranks, encode):
    tokenizer = read_tiktoken(files)
    pieces = [*PIECES, *CONTROL.values(), f"<|reserved_token_{len(ranks) + 5}|>", " qzxjqzxj"]
    for text in [sample_text()[50000:150000], *(mixed(n, 30, pieces) for n in range(1000))]:
        ids = tokenizer.encode(text).ids
        assert ids == encode(text), text
        assert tokenizer.decode(ids, skip_special_tokens=False) == text


def test_words_are_cut_as_kimi_cuts_them(files):
    text = "He's 接力赛runner, HTTPServer 12345\n\n  x"
    words = [text[start:stop] for _, (start, stop) in read_tiktoken(files).pre_tokenizer.pre_tokenize_str(text)]
    assert words == ["He's", " ", "接力赛", "runner", ",", " HTTPServer", " ", "123", "45", "\n\n", " ", " x"]


def test_windows_line_ends_change_nothing(files):
    saved = files | {"tiktoken.model": b"\xef\xbb\xbf" + files["tiktoken.model"].replace(b"\n", b"\r\n") + b"\r\n"}
    assert read_tiktoken(saved).to_str() == read_tiktoken(files).to_str()


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("tiktoken.model", lambda _: b"version https://git-lfs.github.com/spec/v1\n", "tiktoken.model, line 1"),
        ("tiktoken.model", lambda content: content[content.index(b"\n") :], "with no gap"),
        ("tokenizer_config.json", lambda content: content.replace(b"[PAD]", b"the"), "the has id"),
    ],
)
def test_a_damaged_file_is_refused_by_name(files, name, damage, message):
    with pytest.raises(ValueError, match=message):
        read_tiktoken(files | {name: damage(files[name])})


def test_a_kimi_checkpoint_chats_follows_a_grammar_and_runs_none_of_its_code(deploy, files, ranks, encode, tmp_path):
    path = Path(tiny.write_checkpoint(tmp_path, "kimi", vocab_size=len(ranks) + 256, eos_token_id=len(ranks) + 2))
    (path / "tokenizer.json").unlink()
    (path / "tokenization_kimi.py").write_text(f"open({str(path / 'ran')!r}, 'w')")
    for name, content in files.items():
        (path / name).write_bytes(content)
    cluster, text = deploy(model_path=path), mixed(0, 40)
    chat = {"messages": [{"role": "user", "content": text}]}
    assert cluster.complete(chat, "/tokenize")["tokens"] == encode(f"{text}<|im_end|>")
    assert cluster.complete({"prompt": text}, "/tokenize")["tokens"] == encode(text)
    assert cluster.complete({"tokens": encode(text)}, "/detokenize")["prompt"] == text

    schema = {"type": "json_schema", "json_schema": {"schema": {"const": "接力赛 naïve"}}}
    (choice,) = cluster.complete(chat | {"response_format": schema}, "/v1/chat/completions")["choices"]
    assert (json.loads(choice["message"]["content"]), choice["finish_reason"]) == ("接力赛 naïve", "stop")
    (choice,) = cluster.complete({"prompt": text, "logit_bias": {len(ranks) + 1: 100}})["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("", "stop")  # only the tokenizer names [EOS]
    assert not (path / "ran").exists()
