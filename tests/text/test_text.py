"""Detokenising against the tokenizers library, and the parts of a chat answer, however the text is cut."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from kvbaton.text.chat_parser import ChatParser, ChatParserConfig
from kvbaton.text.detokenizer import Detokenizer
from kvbaton.text.tokenizer import ModelTokenizer
from kvbaton.text.tool_parsers import TOOL_FORMATS

seeded = settings(max_examples=60, deadline=None, derandomize=True, database=None)
WORDS = ["a", "b", "ab", "\u2581", "\u2581a", "\u2581ba", "\u2581世"]
TOKENIZER = Tokenizer(
    models.BPE({t: i for i, t in enumerate(WORDS + [f"<0x{b:02X}>" for b in range(256)])}, [], byte_fallback=True)
)
TOKENIZER.decoder = decoders.Sequence(
    [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
)
MODEL = ModelTokenizer(
    {"tokenizer.json": TOKENIZER.to_str().encode()},
    model_name="m",
    model_type="deepseek_v32",
    vocab_size=263,
    eos_token_ids=(),
)
characters = st.sampled_from("é界🙂").map(lambda char: [len(WORDS) + byte for byte in char.encode()])
texts = st.lists(st.integers(0, len(WORDS) - 1).map(lambda token: [token]) | characters, min_size=1).map(
    lambda runs: [t for run in runs for t in run]
)


@seeded
@given(texts, st.lists(st.text("ab 界", min_size=1, max_size=4), max_size=3))
def test_a_stream_is_the_decoded_text_up_to_the_first_stop(tokens, stops):
    stream, out = Detokenizer(MODEL, stops, continues_text=False), ""
    for count, token in enumerate(tokens, 1):
        out += stream.add(token, last=count == len(tokens))
        text = TOKENIZER.decode(tokens[:count])
        if stream.stopped:
            break
    assert out == text[: min((text.index(stop) for stop in stops if stop in text), default=None)]
    assert stream.stopped == any(stop in TOKENIZER.decode(tokens) for stop in stops)


TOOLS = {"find": {"properties": {"zip": {"type": "string"}, "days": {"type": "integer"}}}, "now": {}}
FIND, NOW = ("find", {"zip": "01234", "days": 3}), ("now", {})
D = "\uff5cDSML\uff5c"
CALLS = {
    "hermes": '<tool_call>\n{"name": "find", "arguments": {"zip": "01234", "days": 3}}\n</tool_call>\n'
    '<tool_call>{"name": "now"}</tool_call>',
    "glm": "<tool_call>find\n<arg_key>zip</arg_key>\n<arg_value>01234</arg_value><arg_key>days</arg_key>"
    "<arg_value>3</arg_value>\n</tool_call><tool_call>now</tool_call>",
    "deepseekv32": f'<{D}function_calls>\n<{D}invoke name="find">\n'
    f'<{D}parameter name="zip" string="true">01234</{D}parameter>\n'
    f'<{D}parameter name="days" string="false">3</{D}parameter>\n</{D}invoke>\n<{D}invoke name="now">\n</{D}invoke>\n'
    f"</{D}function_calls>",
}


def split(text, expected):
    """(reasoning, content, calls), which must not depend on the size of the pieces."""
    results = []
    for size in (1, 2, 5, 11, len(text)):
        splitter, found = ChatParser(expected), {"reasoning": "", "content": "", "calls": []}
        for start in range(0, len(text), size):
            for kind, piece in splitter.feed(text[start : start + size], start + size >= len(text)):
                if kind == "call":
                    found["calls"].append([piece, ""])
                elif kind == "arguments":
                    found["calls"][-1][1] += piece
                else:
                    found[kind] += piece
        results.append((found["reasoning"], found["content"], [(name, json.loads(a)) for name, a in found["calls"]]))
    assert results[1:] == results[:-1]
    return results[0]


@pytest.mark.parametrize("name", CALLS)
def test_tool_calls_in_each_format(name):
    expected, calls = ChatParserConfig(False, TOOLS, TOOL_FORMATS[name]), CALLS[name]
    assert split(f"<think>a < b</think>\n\nOn it.\n\n{calls}\n", expected) == ("a < b", "On it.", [FIND, NOW])
    assert split(calls, expected._replace(max_calls=1)) == ("", "", [FIND])
    assert split(calls, ChatParserConfig()) == ("", calls, [])
    for broken in (calls[:30], calls.replace("find", "rm").replace("now", "ls")):
        assert split(f"Text {broken} ", expected) == ("", f"Text {broken} ", [])


def test_a_half_understood_call_stays_text():
    text = "<tool_call>find<arg_key>zip</arg_key>01234</tool_call>"
    assert split(text, ChatParserConfig(False, TOOLS, TOOL_FORMATS["glm"])) == ("", text, [])


def test_forced_calls():
    text = 'so</think>{"name": "find", "arguments": {"zip": "}\\n", "x": {}}}\n{"name": "now", "arguments": {}}'
    assert split(text, ChatParserConfig(True, TOOLS)) == ("so", "", [("find", {"zip": "}\n", "x": {}}), NOW])


@pytest.mark.parametrize(
    ("text", "thinking", "parts"),
    [
        ("why</think> because ", True, ("why", "because ")),
        ("cut short </thi", True, ("cut short </thi", "")),
        (" <thin ice", False, ("", " <thin ice")),
        ("use <think> tags</think>", False, ("", "use <think> tags</think>")),
    ],
)
def test_reasoning(text, thinking, parts):
    assert split(text, ChatParserConfig(thinking))[:2] == parts
