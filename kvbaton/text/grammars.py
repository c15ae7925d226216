"""Builds llguidance grammars for structured output and forced tool calls, and checks them before any worker does."""

import json
from typing import Any

from llguidance import LLMatcher, LLParserLimits

from kvbaton.text.chat_parser import END_THINK
from kvbaton.text.tokenizer import ModelTokenizer
from kvbaton.text.tool_parsers import ToolSchemas

MAX_SCHEMA_BYTES = 256 << 10
MAX_SCHEMA_DEPTH = 64
# Free white space lets a model ramble for ever, and costs tokens.
_COMPACT = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}


def _json(schema: dict[str, Any]) -> str:
    text = json.dumps(schema | _COMPACT)
    if len(text) > MAX_SCHEMA_BYTES:
        raise ValueError(f"a schema may have at most {MAX_SCHEMA_BYTES} bytes")
    level: list[Any] = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        level = [
            child
            for node in level
            for child in (node.values() if isinstance(node, dict) else node)
            if isinstance(child, dict | list)
        ]
    if level:
        raise ValueError(f"a schema may be nested at most {MAX_SCHEMA_DEPTH} deep")
    return f"%json {text}"


def json_rules(schema: dict[str, Any]) -> str:
    return f"answer: {_json(schema)}"


def call_rules(tools: ToolSchemas, allow_several: bool) -> str:
    """Lines of `{"name": ..., "arguments": ...}`."""
    heads = [json.dumps(f'{{"name": "{name}", "arguments": ') for name in tools]
    rules = [
        'answer: call ("\\n" call)*' if allow_several else "answer: call",
        "call: " + " | ".join(f'{head} arguments{index} "}}"' for index, head in enumerate(heads)),
        *(f"arguments{index}: {_json({'type': 'object'} | schema)}" for index, schema in enumerate(tools.values())),
    ]
    if sum(map(len, rules)) > 2 * MAX_SCHEMA_BYTES:
        raise ValueError(f"the tools' schemas may have at most {2 * MAX_SCHEMA_BYTES} bytes together")
    return "\n".join(rules)


def build(tokenizer: ModelTokenizer, rules: str, in_reasoning: bool) -> str:
    """Reasoning that the prompt has opened stays free."""
    start = "start: answer"
    if in_reasoning and END_THINK in tokenizer.added_ids:
        start = f"start: /(?s:.*)/ <[{tokenizer.added_ids[END_THINK]}]> answer"
    elif in_reasoning:
        start = f'start: thought answer\nthought[lazy]: /(?s:.*)/ "{END_THINK}"'
    grammar = LLMatcher.grammar_from_lark(f"{start}\n{rules}")
    matcher = LLMatcher(tokenizer.grammar_tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()
    if matcher.is_error():
        raise ValueError(matcher.get_error().splitlines()[0][:300])
    return grammar
