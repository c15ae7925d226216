"""Builds llguidance grammars for structured output and forced tool calls, and checks them before any worker does."""

import json
from typing import Any

from llguidance import LLMatcher, LLParserLimits

from kvbaton.text.chat_parser import END_THINK
from kvbaton.text.tokenizer import ModelText
from kvbaton.text.tool_parsers import Schemas

SCHEMA_BYTES, SCHEMA_DEPTH = 256 << 10, 64
# Free white space lets a model ramble for ever, and costs tokens.
_COMPACT = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}


def _json(schema: dict[str, Any]) -> str:
    text = json.dumps(schema | _COMPACT)
    if len(text) > SCHEMA_BYTES:
        raise ValueError(f"a schema may have at most {SCHEMA_BYTES} bytes")
    level: list[Any] = [schema]
    for _ in range(SCHEMA_DEPTH):
        level = [
            child
            for node in level
            for child in (node.values() if isinstance(node, dict) else node)
            if isinstance(child, dict | list)
        ]
    if level:
        raise ValueError(f"a schema may be nested at most {SCHEMA_DEPTH} deep")
    return f"%json {text}"


def json_rules(schema: dict[str, Any]) -> str:
    return f"answer: {_json(schema)}"


def call_rules(tools: Schemas, several: bool) -> str:
    """Lines of `{"name": ..., "arguments": ...}`."""
    heads = [json.dumps(f'{{"name": "{name}", "arguments": ') for name in tools]
    rules = [
        'answer: call ("\\n" call)*' if several else "answer: call",
        "call: " + " | ".join(f'{head} arguments{index} "}}"' for index, head in enumerate(heads)),
        *(f"arguments{index}: {_json({'type': 'object'} | schema)}" for index, schema in enumerate(tools.values())),
    ]
    if sum(map(len, rules)) > 2 * SCHEMA_BYTES:
        raise ValueError(f"the tools' schemas may have at most {2 * SCHEMA_BYTES} bytes together")
    return "\n".join(rules)


def build(model: ModelText, rules: str, thinking: bool) -> str:
    """Reasoning that the prompt has opened stays free."""
    start = "start: answer"
    if thinking and END_THINK in model.added:
        start = f"start: /(?s:.*)/ <[{model.added[END_THINK]}]> answer"
    elif thinking:
        start = f'start: thought answer\nthought[lazy]: /(?s:.*)/ "{END_THINK}"'
    grammar = LLMatcher.grammar_from_lark(f"{start}\n{rules}")
    matcher = LLMatcher(model.grammar_tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()
    if matcher.is_error():
        raise ValueError(matcher.get_error().splitlines()[0][:300])
    return grammar
