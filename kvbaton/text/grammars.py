"""Builds llguidance grammars for structured output and forced tool calls. `grammar_probe` tries them out."""

import json
from itertools import groupby
from typing import Any

from llguidance import LLMatcher

from kvbaton.text.chat_parser import END_THINK
from kvbaton.text.tokenizer import ModelTokenizer
from kvbaton.text.tool_parsers import ToolSchemas

MAX_SCHEMA_BYTES = 256 << 10
MAX_TOOLS_BYTES = 512 << 10
MAX_SCHEMA_DEPTH = 64
MAX_OPTIONAL_PROPERTIES = 1024  # in a row. A mask takes time with the square of this, and a whole step waits for it.
# Free white space lets a model ramble for ever, and costs tokens.
_COMPACT = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}


def _size(schema: dict[str, Any]) -> int:
    """As compact UTF-8, so that it does not depend on how a client spells it."""
    return len(json.dumps(schema, ensure_ascii=False, separators=(",", ":")).encode())


def _longest_optional_run(node: dict[str, Any]) -> int:
    """Properties come in their schema's order, so any of such a run may be the next."""
    properties, required = node.get("properties"), node.get("required")
    if not isinstance(properties, dict):
        return 0
    names = {name for name in required if isinstance(name, str)} if isinstance(required, list) else set()
    runs = groupby(properties, key=names.__contains__)
    return max((len(list(run)) for is_required, run in runs if not is_required), default=0)


def _check_limits(schema: dict[str, Any]) -> None:
    if _size(schema) > MAX_SCHEMA_BYTES:
        raise ValueError(f"a schema may have at most {MAX_SCHEMA_BYTES} bytes")
    level: list[Any] = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        if any(_longest_optional_run(node) > MAX_OPTIONAL_PROPERTIES for node in level if isinstance(node, dict)):
            raise ValueError(f"an object may have at most {MAX_OPTIONAL_PROPERTIES} optional properties in a row")
        level = [
            child
            for node in level
            for child in (node.values() if isinstance(node, dict) else node)
            if isinstance(child, dict | list)
        ]
    if level:
        raise ValueError(f"a schema may be nested at most {MAX_SCHEMA_DEPTH} deep")


def _json(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema | _COMPACT)}"


def json_rules(schema: dict[str, Any]) -> str:
    _check_limits(schema)
    return f"answer: {_json(schema)}"


def call_rules(tools: ToolSchemas, allow_several: bool) -> str:
    """Lines of `{"name": ..., "arguments": ...}`."""
    if sum(map(_size, tools.values())) > MAX_TOOLS_BYTES:
        raise ValueError(f"the tools' schemas may have at most {MAX_TOOLS_BYTES} bytes together")
    for schema in tools.values():
        _check_limits(schema)
    heads = [json.dumps(f'{{"name": "{name}", "arguments": ') for name in tools]
    rules = [
        'answer: call ("\\n" call)*' if allow_several else "answer: call",
        "call: " + " | ".join(f'{head} arguments{index} "}}"' for index, head in enumerate(heads)),
        *(f"arguments{index}: {_json({'type': 'object'} | schema)}" for index, schema in enumerate(tools.values())),
    ]
    return "\n".join(rules)


def build(tokenizer: ModelTokenizer, rules: str, in_reasoning: bool) -> str:
    """Reasoning that the prompt has opened stays free."""
    tokenizer.require_text()
    start = "start: answer"
    if in_reasoning and END_THINK in tokenizer.added_ids:
        start = f"start: /(?s:.*)/ <[{tokenizer.added_ids[END_THINK]}]> answer"
    elif in_reasoning:
        start = f'start: thought answer\nthought[lazy]: /(?s:.*)/ "{END_THINK}"'
    return LLMatcher.grammar_from_lark(f"{start}\n{rules}")
