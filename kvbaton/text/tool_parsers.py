"""How each model family writes a tool call. A parser gets what stands between the markers, or raises ValueError."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

ToolSchemas = dict[str, dict[str, Any]]  # each tool's parameters, by its name
ToolCalls = list[tuple[str, Any]]  # names and arguments
_DSML = "\uff5cDSML\uff5c"


def _loads(text: str) -> Any:
    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not JSON")

    try:
        return json.loads(text, parse_constant=refuse)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def _json_or_text(text: str) -> Any:
    try:
        return _loads(text)
    except ValueError:
        return text


def _match_all(pattern: str, text: str) -> list[Any]:
    """Every match, provided that nothing else is there: a half-understood call must not run."""
    if re.sub(pattern, "", text, flags=re.S).strip():
        raise ValueError("malformed")
    return re.findall(pattern, text, re.S)


def _parse_hermes(body: str, schemas: ToolSchemas) -> ToolCalls:
    call = _loads(body)
    if not isinstance(call, dict):
        raise ValueError("not an object")
    arguments = call.get("arguments", {})
    return [(str(call.get("name")), _loads(arguments) if isinstance(arguments, str) else arguments)]


def _takes_text(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    choices = [choice for key in ("anyOf", "oneOf") if isinstance(schema.get(key), list) for choice in schema[key]]
    return "string" in str(schema.get("type")) or any(map(_takes_text, choices))


def _parse_glm(body: str, schemas: ToolSchemas) -> ToolCalls:
    """Strings are bare and other values are JSON, so only the schema tells `42` from "42"."""
    name, marker, rest = body.partition("<arg_key>")
    properties = schemas.get(name.strip(), {}).get("properties")
    types = properties if isinstance(properties, dict) else {}
    pairs = _match_all(r"<arg_key>\s*(.*?)\s*</arg_key>\s*<arg_value>(.*?)</arg_value>", marker + rest)
    return [
        (name.strip(), {key: value if _takes_text(types.get(key)) else _json_or_text(value) for key, value in pairs})
    ]


def _parse_deepseek(body: str, schemas: ToolSchemas) -> ToolCalls:
    calls = []
    for name, inner in _match_all(rf'<{_DSML}invoke name="([^"]*)"\s*>(.*?)</{_DSML}invoke>', body):
        if inner.lstrip().startswith("{"):
            calls.append((name, _loads(inner)))
            continue
        found = _match_all(
            rf'<{_DSML}parameter name="([^"]*)" string="(true|false)"\s*>(.*?)</{_DSML}parameter>', inner
        )
        calls.append((name, {key: value if bare == "true" else _json_or_text(value) for key, bare, value in found}))
    return calls


class ToolFormat(NamedTuple):
    opening: str
    closing: str
    parse: Callable[[str, ToolSchemas], ToolCalls]


TOOL_FORMATS = {
    "hermes": ToolFormat("<tool_call>", "</tool_call>", _parse_hermes),
    "glm": ToolFormat("<tool_call>", "</tool_call>", _parse_glm),
    "deepseekv32": ToolFormat(f"<{_DSML}function_calls>", f"</{_DSML}function_calls>", _parse_deepseek),
}


def detect_tool_format(chat_template: str, model_type: str) -> str:
    """By the markup that the template writes, or else by what the family usually has."""
    for marker, name in (("DSML", "deepseekv32"), ("<arg_key>", "glm"), ("<tool_call>", "hermes")):
        if marker in chat_template:
            return name
    return "glm" if model_type == "glm_moe_dsa" else "deepseekv32"
