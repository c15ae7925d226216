"""DeepSeek-V3.2 and V4 write tool calls like this, with D for the DSML token:

<Dfunction_calls>
<Dinvoke name="find">
<Dparameter name="zip" string="true">01234</Dparameter>
<Dparameter name="days" string="false">3</Dparameter>
</Dinvoke>
</Dfunction_calls>

V4.1 has a space after each D.
"""

from collections.abc import Sequence
from typing import Any

from kvbaton.text.formats.conversation import ToolCall
from kvbaton.text.formats.tagged import TaggedCalls, ValueSyntax
from kvbaton.text.grammars import Lark
from kvbaton.text.parsing.json_values import to_json
from kvbaton.text.schemas.values import Values

DSML = "\uff5cDSML\uff5c"
_TEXT = 'string="true">'
_JSON = 'string="false">'
_UNTYPED = ">"  # the model sometimes leaves the attribute out


class DsmlCalls(TaggedCalls):
    tokens = (DSML,)
    name_close = '">'
    key_close = '"'
    value_openings = (_TEXT, _JSON, _UNTYPED)

    def __init__(self, section: str, *misspellings: str, space: str = "") -> None:
        """`space` stands before the name of each tag."""
        prefix = DSML + space
        self.section_open = f"<{prefix}{section}>"
        self.section_close = f"</{prefix}{section}>"
        self.misspelt_sections = tuple((f"<{prefix}{name}>", f"</{prefix}{name}>") for name in misspellings)
        self.call_open = f'<{prefix}invoke name="'
        self.call_close = f"</{prefix}invoke>"
        self.key_open = f'<{prefix}parameter name="'
        self.value_close = f"</{prefix}parameter>"

    def write_calls(self, calls: Sequence[ToolCall]) -> str:
        written = (self.call_open + self.write_call(call) + self.call_close for call in calls)
        return "\n".join([self.section_open, *written, self.section_close])

    def write_call(self, call: ToolCall) -> str:
        parameters = "\n".join(self._write_parameter(key, value) for key, value in call.arguments.items())
        return f"{call.name}{self.name_close}\n{parameters}\n"

    def _write_parameter(self, key: str, value: Any) -> str:
        written = _TEXT + value if isinstance(value, str) else _JSON + to_json(value)
        return f"{self.key_open}{key}{self.key_close} {written}{self.value_close}"

    def value_syntax(self, values: Values, opening: str) -> ValueSyntax:
        if opening == _UNTYPED:
            return super().value_syntax(values, opening)
        return self.declared_syntax(values, is_text=opening == _TEXT)

    def value_rule(self, lark: Lark, values: Values, json_rule: str | None) -> str:
        choices = []
        if values.takes_bare_text:
            text = lark.between("", str(values.text), self.value_close)
            choices.append(f"{lark.literal(' ' + _TEXT)} {text}")
        if json_rule:
            choices.append(f"{lark.literal(' ' + _JSON)} {json_rule} {lark.literal(self.value_close)}")
        return " | ".join(choices)
