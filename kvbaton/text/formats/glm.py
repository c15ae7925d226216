"""GLM writes tool calls like this. Up to GLM-4.6 there are line breaks between the tags.

<tool_call>find<arg_key>zip</arg_key><arg_value>01234</arg_value></tool_call>
"""

from kvbaton.text.formats.conversation import ToolCall
from kvbaton.text.formats.tagged import TaggedCalls
from kvbaton.text.grammars import GAP, Lark
from kvbaton.text.parsing.json_values import to_json
from kvbaton.text.schemas.values import ANY_TEXT, Values

_VALUE_OPEN = "<arg_value>"

# The texts that the parser might take for JSON of each type.
_LOOKS_LIKE = {
    "null": "null",
    "boolean": "true|false",
    "integer": r"-?[0-9]+",
    "number": r"-?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?",
    "array": r"\[(?s:.*)",
    "object": r"\{(?s:.*)",
}


class GlmCalls(TaggedCalls):
    """Nothing marks a string, so the schema decides: `42` is a number wherever one is allowed."""

    call_open = "<tool_call>"
    call_close = "</tool_call>"
    name_close = ""
    key_open = "<arg_key>"
    key_close = "</arg_key>"
    value_openings = (_VALUE_OPEN,)
    value_close = "</arg_value>"
    tokens = (call_open, call_close, key_open, key_close, _VALUE_OPEN, value_close)

    def write_call(self, call: ToolCall) -> str:
        pieces = [call.name]
        for key, value in call.arguments.items():
            text = value if isinstance(value, str) else to_json(value)
            pieces.append(f"<arg_key>{key}</arg_key><arg_value>{text}</arg_value>")
        return "".join(pieces)

    def value_rule(self, lark: Lark, values: Values, json_rule: str | None) -> str:
        choices = []
        if values == Values():
            choices.append(lark.between("", ANY_TEXT, self.value_close))
        else:
            if values.takes_bare_text:
                # A string may not look like one of the other types, or the parser would read it as that type.
                patterns = "|".join(_LOOKS_LIKE[kind] for kind in sorted(values.json_types))
                text = rf"{values.text} & ~/\s*({patterns})\s*/" if patterns else str(values.text)
                choices.append(lark.between("", text, self.value_close))
            if json_rule:
                choices.append(f"{json_rule} {lark.literal(self.value_close)}")
        return f"{GAP} {lark.literal(_VALUE_OPEN)} ({' | '.join(choices)})"
