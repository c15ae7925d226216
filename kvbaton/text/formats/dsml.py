"""The calls of DeepSeek-V3.2 and V4. With D for the DSML token:

<Dfunction_calls>
<Dinvoke name="find">
<Dparameter name="zip" string="true">01234</Dparameter>
<Dparameter name="days" string="false">3</Dparameter>
</Dinvoke>
</Dfunction_calls>
"""

from collections.abc import Sequence
from typing import Any

from kvbaton.text.formats.conversation import ToolCall
from kvbaton.text.formats.tagged import TaggedCalls
from kvbaton.text.grammars import Lark
from kvbaton.text.parsing.json_values import to_json
from kvbaton.text.schemas.values import Values

DSML = "\uff5cDSML\uff5c"
_TEXT, _JSON = 'string="true">', 'string="false">'
_UNTYPED = ">"  # the model sometimes leaves the attribute out


class DsmlCalls(TaggedCalls):
    tokens = (DSML,)
    call_open, name_close, call_close = f'<{DSML}invoke name="', '">', f"</{DSML}invoke>"
    key_open, key_close = f'<{DSML}parameter name="', '"'
    value_openings, value_close = (_TEXT, _JSON, _UNTYPED), f"</{DSML}parameter>"

    def __init__(self, section: str) -> None:
        self.section_open, self.section_close = f"<{DSML}{section}>", f"</{DSML}{section}>"

    def write_calls(self, calls: Sequence[ToolCall]) -> str:
        written = (self.call_open + self.write_call(call) + self.call_close for call in calls)
        return "\n".join([self.section_open, *written, self.section_close])

    def write_call(self, call: ToolCall) -> str:
        parameters = "\n".join(self._write_parameter(key, value) for key, value in call.arguments.items())
        return f"{call.name}{self.name_close}\n{parameters}\n"

    def _write_parameter(self, key: str, value: Any) -> str:
        written = _TEXT + value if isinstance(value, str) else _JSON + to_json(value)
        return f"{self.key_open}{key}{self.key_close} {written}{self.value_close}"

    def reading(self, values: Values, opening: str) -> tuple[frozenset[str], bool]:
        """The model says whether it is a string, and is believed unless the schema rules that out."""
        if opening == _UNTYPED or "string" not in values.types:
            return super().reading(values, opening)
        if opening == _TEXT:
            return frozenset(), True
        return values.types, not values.types & {"array", "object"}

    def value_rule(self, lark: Lark, values: Values, json_rule: str | None) -> str:
        choices = []
        if values.takes_bare_text:
            choices.append(f"{lark.literal(' ' + _TEXT)} {lark.between('', str(values.text), self.value_close)}")
        if json_rule:
            choices.append(f"{lark.literal(' ' + _JSON)} {json_rule} {lark.literal(self.value_close)}")
        return " | ".join(choices)
