"""The special tokens that `tokenizer_config.json` asks for around a text."""

import json

import pytest
from tokenizers import Tokenizer, processors

from kvbaton import LLM, SamplingParams
from kvbaton.text.tokenizer import ModelTokenizer
from tests.support import tiny
from tests.support.chat_models import EOS, model, spell

BOS = 257
SETTINGS = {"tokenizer_class": "LlamaTokenizerFast", "bos_token": "<|start|>", "eos_token": "<|end|>"}


def tokenizer_with(settings, file_adds_bos):
    backend = Tokenizer.from_str(model().definition)
    if file_adds_bos:
        backend.post_processor = processors.TemplateProcessing("<|start|> $A", special_tokens=[("<|start|>", BOS)])
    files = {"tokenizer.json": backend.to_str(), "tokenizer_config.json": json.dumps(SETTINGS | settings)}
    encoded = {name: text.encode() for name, text in files.items()}
    return ModelTokenizer(encoded, model_name="m", model_type="", vocab_size=258, eos_token_ids=(EOS,))


@pytest.mark.parametrize(
    ("settings", "file_adds_bos", "before", "after"),
    [
        ({"add_bos_token": True}, False, [BOS], []),
        ({"add_bos_token": True}, True, [BOS], []),
        ({"add_bos_token": False}, True, [], []),
        ({"add_bos_token": True, "add_eos_token": True}, False, [BOS], [EOS]),
        ({"add_eos_token": True}, True, [BOS], [EOS]),
        ({}, False, [], []),
        ({}, True, [BOS], []),
        ({"add_bos_token": False, "tokenizer_class": "PreTrainedTokenizerFast"}, True, [BOS], []),
    ],
    ids=str,
)
def test_a_text_gets_what_the_config_asks_for(settings, file_adds_bos, before, after):
    tokenizer = tokenizer_with(settings, file_adds_bos)
    assert tokenizer.encode("Hi", 99) == [*before, *spell("Hi"), *after]
    assert tokenizer.encode("Hi", 99, add_special_tokens=False) == spell("Hi")


@pytest.mark.parametrize("file_adds_bos", [False, True])
def test_a_text_that_begins_with_bos_gets_no_second_one(file_adds_bos):
    tokenizer = tokenizer_with({"add_bos_token": True}, file_adds_bos)
    assert tokenizer.encode("<|start|>Hi", 99) == [BOS, *spell("Hi")]


def test_a_text_and_a_chat_each_have_one_bos(tmp_path):
    tiny.write_checkpoint(tmp_path, "small")
    template = "{{ bos_token }}{{ messages[0].content }}"
    settings = SETTINGS | {"add_bos_token": True, "chat_template": template}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    expected = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode("<|start|>Hi").ids
    llm, params = LLM(str(tmp_path)), SamplingParams(max_tokens=1)
    (from_text,) = llm.generate("Hi", params, use_tqdm=False)
    (from_chat,) = llm.chat([{"role": "user", "content": "Hi"}], params, use_tqdm=False)
    assert from_text.prompt_token_ids == from_chat.prompt_token_ids == expected
