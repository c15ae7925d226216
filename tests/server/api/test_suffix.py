"""The prompts of completions with a `suffix`. The expected ones are those that the models' makers document."""

import json

import pytest
from tokenizers import Tokenizer, processors

from kvbaton.server.api.generation.prepare import prepare_completion
from kvbaton.server.api.generation.schema import ChatRequest, CompletionRequest
from kvbaton.server.api.http.body import validate_body
from kvbaton.server.api.http.errors import ApiError
from tests.support.chat_models import EOS, deepseek, encode, model, spell

DEEPSEEK = tuple(deepseek(f"<[fim_{name}]>") for name in ("begin", "hole", "end"))
QWEN = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
GLM = ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>")
BEGIN, HOLE, END = DEEPSEEK


def with_bos():
    backend = Tokenizer.from_str(model(tokens=DEEPSEEK).definition)
    backend.post_processor = processors.TemplateProcessing("<|start|> $A", special_tokens=[("<|start|>", EOS + 1)])
    config = json.dumps({"bos_token": "<|start|>"}).encode()
    return model(
        tokens=DEEPSEEK, files=(("tokenizer.json", backend.to_str().encode()), ("tokenizer_config.json", config))
    )


def choices(tokenizer=None, **fields):
    body = validate_body(CompletionRequest, {"prompt": "def f(", "suffix": "): pass"} | fields)
    return prepare_completion(body, tokenizer or with_bos(), 100).choices


def text(**fields):
    return with_bos().decode(choices(**fields)[0].prompt)


@pytest.mark.parametrize("markers", [DEEPSEEK, GLM, QWEN, ("<fim_prefix>", "<fim_suffix>", "<fim_middle>")])
def test_the_prompt_is_the_one_that_a_client_would_write_by_hand(markers):
    tokenizer = model(tokens=markers)
    (choice,) = choices(tokenizer)
    assert choice.prompt == encode(tokenizer, "{}def f({}): pass{}".format(*markers))


def test_the_bos_comes_once_and_first_for_texts_and_for_token_ids():
    expected = f"{BEGIN}def f({HOLE}): pass{END}"
    assert text(add_special_tokens=False) == expected
    for prompt in "def f(", spell("def f("), with_bos().encode("def f(", 100):
        assert text(prompt=prompt) == "<|start|>" + expected
    assert text(prompt="") == f"<|start|>{BEGIN}{HOLE}): pass{END}"
    assert text(suffix="") == "<|start|>def f("
    assert [len(choice.prompt) for choice in choices(prompt=["a", "abc"], n=2)] == [12, 12, 14, 14]


def test_a_marker_in_the_text_stays_text_and_other_tokens_are_read_as_in_any_prompt():
    begin, hole, end = encode(with_bos(), BEGIN + HOLE + END)
    (choice,) = choices(prompt=f"a{HOLE}<|end|>", suffix=END)
    assert choice.prompt == [EOS + 1, begin, *spell(f"a{HOLE}"), EOS, hole, *spell(END), end]


@pytest.mark.parametrize(
    ("side", "num_kept", "prefix", "suffix"),
    [("left", 13, "f(", "): pass"), ("left", 6, "", "):"), ("right", 12, "def f(", "):"), ("right", 6, "f(", "")],
)
def test_truncation_keeps_the_markers_and_the_text_nearest_to_the_hole(side, num_kept, prefix, suffix):
    found = text(truncate_prompt_tokens=num_kept, truncation_side=side)
    assert found == f"<|start|>{BEGIN}{prefix}{HOLE}{suffix}{END}"


def test_echo_gives_the_text_that_the_answer_continues():
    (choice,) = choices(echo=True, prompt_logprobs=0)
    assert (choice.echo.text, len(choice.echo.offsets)) == ("def f(", len(choice.prompt))


def test_the_end_of_a_file_ends_the_middle_as_eos_does():
    tokenizer = model(tokens=(*QWEN, "<|file_sep|>"))
    assert choices(tokenizer)[0].params.stop_token_ids == (EOS, tokenizer.added_ids["<|file_sep|>"])
    assert choices(tokenizer, suffix="")[0].params.stop_token_ids == (EOS,)
    assert choices(tokenizer, ignore_eos=True)[0].params.stop_token_ids == ()


def test_what_cannot_be_served_is_refused_with_its_cause():
    with pytest.raises(ApiError, match=r"suffix: .*no fill-in-the-middle tokens"):
        choices(model(tokens=DEEPSEEK[:2]))
    with pytest.raises(ApiError, match=r"echo: .*prompt_logprobs"):
        choices(echo=True, logprobs=1)
    with pytest.raises(ApiError, match="maximum context length is 100"):
        choices(prompt="a" * 50, suffix="b" * 50)
    with pytest.raises(ApiError, match="prompt: token id 9999"):
        choices(prompt=[9999])
    with pytest.raises(ApiError, match="suffix: is not supported on this route"):
        validate_body(ChatRequest, {"messages": [{"role": "user", "content": "Hi"}], "suffix": "x"})
