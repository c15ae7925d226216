"""A GGUF file's tokenizer, against the tokenizer that it was made from. `tests/llama_cpp` compares each split rule."""

import json

import pytest
import tiktoken
from tokenizers import Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from kvbaton.engine.checkpoint.checkpoint import open_checkpoint
from kvbaton.engine.checkpoint.hub import fetch
from kvbaton.engine.models.registry import parse_config
from kvbaton.text.sampling_defaults import read_sampling_defaults
from kvbaton.text.tiktoken_vocabulary import WORD_PATTERN
from kvbaton.text.tokenizer import ModelTokenizer
from kvbaton.tools.convert.default_source import REVISION, SOURCE
from kvbaton.tools.sample_text import sample_text
from tests.support import tiny, tiny_gguf
from tests.support.chat_models import deepseek
from tests.text.test_tiktoken_vocabulary import mixed, ranks  # noqa: F401  (a fixture)

BYTES = list(bytes_to_unicode().values())


def tokenizer_of(folder, pre, tokens, types, merges=("a b",), **keys):
    vocabulary = {
        "pre": pre,
        "tokens": tokens,
        "token_type": types,
        "merges": list(merges),
        "eos_token_id": None,
    } | keys
    metadata = tiny_gguf.metadata_of("v3") | {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    metadata = {key: value for key, value in metadata.items() if value is not None}
    container = tiny_gguf.open_skeleton(folder / "vocabulary.gguf", metadata)
    return ModelTokenizer(
        container.text_files(),
        model_name="m",
        model_type=container.raw_config["model_type"],
        vocab_size=len(tokens),
        eos_token_ids=container.eos_token_ids(len(tokens)),
    )


def encode(tokenizer, text):
    return tokenizer.encode(text, 1 << 20)


def test_a_real_vocabulary_gives_its_sources_ids(tmp_path):
    file = fetch(f"{SOURCE}@{REVISION}", "tokenizer.json") / "tokenizer.json"
    source = Tokenizer.from_file(str(file))
    tokens = [source.id_to_token(id) for id in range(source.get_vocab_size())]
    added = source.get_added_tokens_decoder()
    types = [3 if id in added else 1 for id in range(len(tokens))]
    ours = tokenizer_of(tmp_path, "smollm", tokens, types, json.loads(file.read_text())["model"]["merges"])
    text = f"<|im_start|>{sample_text()[:20_000]}<|im_end|>"
    assert ours.decode(encode(ours, text)) == text
    assert encode(ours, text + mixed(0, 3000)) == source.encode(text + mixed(0, 3000)).ids


def test_kimis_vocabulary_gives_tiktokens_ids_and_ends_a_turn(tmp_path, ranks):  # noqa: F811
    alphabet = bytes_to_unicode()
    tokens = ["".join(alphabet[byte] for byte in token) for token in sorted(ranks, key=ranks.get)]
    control = {name: len(tokens) + number for number, name in enumerate(["[BOS]", "[EOS]", "<|im_end|>"])}
    types = [1] * len(tokens) + [3, 3, 3, 5]
    ours = tokenizer_of(tmp_path, "kimi-k2", [*tokens, *control, "[PAD]"], types, eos_token_id=control["[EOS]"])
    theirs = tiktoken.Encoding("kimi", pat_str=WORD_PATTERN, mergeable_ranks=ranks, special_tokens=control)
    text = f"{mixed(1, 3000)}<|im_end|>"
    assert encode(ours, text) == theirs.encode(text, allowed_special="all")
    assert ours.eos_token_ids == (control["[EOS]"], control["<|im_end|>"])


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("deepseek-llm", ["He", "'", "s", " ", "1", "2", "3", "4", "中文", "é", ".", "x", "!?", "\n", "\n"]),
        ("deepseek-v3", ["He", "'s", " ", "123", "4", "中文", "é", ".x", "!?\n\n"]),
        ("glm4", ["He", "'s", " ", "123", "4", "中文é", ".x", "!?\n\n"]),
    ],
)
def test_each_rule_splits_a_text_in_its_own_way(tmp_path, pre, words):
    definition = tokenizer_of(tmp_path, pre, [*BYTES, "ab"], [1] * 257).definition
    text = "".join(words)
    spans = [span for _, span in Tokenizer.from_str(definition).pre_tokenizer.pre_tokenize_str(text)]
    assert [text[start:stop] for start, stop in spans] == words


def test_only_glm_takes_a_whole_word_that_no_merge_makes(tmp_path):
    tokens = [*BYTES, "ab", "xyz"]
    lengths = [len(encode(tokenizer_of(tmp_path, pre, tokens, [1] * 258), "xyz")) for pre in ("glm4", "deepseek-v3")]
    assert lengths == [1, 3]


def test_each_kind_of_token_keeps_its_id_and_its_part(tmp_path):
    added = [deepseek("<[begin]>"), "[PAD258]", deepseek("<[tool_sep]>"), "<think>", "<eot>", "<eom>", "[PAD263]"]
    tokens, types = [*BYTES, "ab", *added], [1] * 257 + [3, 5, 3, 4, 3, 3, 5]
    ids = {"bos_token_id": 257, "eos_token_id": 257, "eot_token_id": 261, "eom_token_id": 262}
    for adds_bos in None, False, True:
        ours = tokenizer_of(tmp_path, "deepseek-v3", tokens, types, add_bos_token=adds_bos, **ids)
        assert encode(ours, f"ab<think>{added[2]}") == [257] * bool(adds_bos) + [256, 260, 259]
    assert ours.eos_token_ids == (257, 261, 262)
    assert ours.special_ids == {257, 261, 262}  # a client's own parser needs the other two
    assert ours.token_bytes(263) == b""


def test_the_files_template_and_sampling_settings_are_the_models(editable, tmp_path):
    model = editable()
    model.metadata |= {"general.sampling.temp": 0.7, "general.sampling.top_p": 0.95, "general.sampling.top_k": 40}
    files = open_checkpoint(model.write(tmp_path / "tiny.gguf"), parse_config).text_files()
    assert files["chat_template.jinja"].decode() == tiny.TEMPLATE
    assert read_sampling_defaults(files, "model") == {"temperature": 0.7, "top_p": 0.95, "top_k": 40}


def test_a_file_without_a_vocabulary_is_served_in_token_ids(editable, tmp_path):
    model = editable()
    model.metadata = {key: value for key, value in model.metadata.items() if not key.startswith("tokenizer.")}
    checkpoint = open_checkpoint(model.write(tmp_path / "tiny.gguf"), parse_config)
    assert (checkpoint.text_files(), checkpoint.eos_token_ids, checkpoint.config.vocab_size) == ({}, (), 263)
