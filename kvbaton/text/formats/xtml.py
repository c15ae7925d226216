"""Kimi K3 writes everything as nested elements. A call looks like this, without the line breaks:

<|open|>tools<|sep|>
<|open|>call tool="find" index="1"<|sep|>
<|open|>argument key="zip" type="string"<|sep|>01234<|close|>argument<|sep|>
<|open|>argument key="days" type="number"<|sep|>3<|close|>argument<|sep|>
<|close|>call<|sep|>
<|close|>tools<|sep|>
"""

import re
from collections.abc import Sequence
from typing import Any

from kvbaton.text.formats.calls import Tool, read_name
from kvbaton.text.formats.conversation import ToolCall
from kvbaton.text.formats.tagged import TaggedCalls, ValueSyntax
from kvbaton.text.grammars import Lark
from kvbaton.text.markup import AnswerTags
from kvbaton.text.parsing.json_values import to_json
from kvbaton.text.parsing.reader import Reader, Wait
from kvbaton.text.schemas.values import ALL_TYPES, Values, json_type

OPEN = "<|open|>"
CLOSE = "<|close|>"
SEP = "<|sep|>"
_INDEX = 'index="'
_DIGITS = re.compile("[0-9]{0,9}")


def open_tag(name: str, /, **attributes: object) -> str:
    written = "".join(f' {key}="{_escaped(str(value))}"' for key, value in attributes.items())
    return f"{OPEN}{name}{written}{SEP}"


def close_tag(name: str) -> str:
    return f"{CLOSE}{name}{SEP}"


def _escaped(attribute: str) -> str:
    return attribute.replace("&", "&amp;").replace('"', "&quot;")


def _written_type(kind: str) -> str:
    return "number" if kind == "integer" else kind


def _value_opening(kind: str) -> str:
    return f'type="{kind}"{SEP}'


class XtmlCalls(TaggedCalls):
    tokens = (OPEN, CLOSE, SEP)
    tags = AnswerTags(
        think_open=open_tag("think"),
        think_close=close_tag("think"),
        content_open=open_tag("response"),
        content_close=close_tag("response"),
        answer_close=close_tag("message"),
        tokens=tokens,
    )
    section_open = open_tag("tools")
    section_close = close_tag("tools")
    call_open = f'{OPEN}call tool="'
    name_close = '"'
    call_close = close_tag("call")
    key_open = f'{OPEN}argument key="'
    key_close = '"'
    value_openings = (*map(_value_opening, sorted(ALL_TYPES)), SEP)
    value_close = close_tag("argument")
    json_open = open_tag("json", type="object")
    json_close = close_tag("json")

    def write_calls(self, calls: Sequence[ToolCall]) -> str:
        written = (
            self.call_open + self.write_call(call, index) + self.call_close for index, call in enumerate(calls, 1)
        )
        return self.section_open + "".join(written) + self.section_close

    def write_call(self, call: ToolCall, index: int = 1) -> str:
        head = open_tag("call", tool=call.name, index=index).removeprefix(self.call_open)
        return head + "".join(self._write_argument(key, value) for key, value in call.arguments.items())

    def _write_argument(self, key: str, value: Any) -> str:
        text = value if isinstance(value, str) else to_json(value)
        return open_tag("argument", key=key, type=_written_type(json_type(value))) + text + self.value_close

    def write_key(self, key: str) -> str:
        return _escaped(key)

    def parse_key(self, written: str) -> str:
        return written.replace("&quot;", '"').replace("&amp;", "&")

    def read_head(self, reader: Reader) -> Wait[str]:
        """A call's index only counts the calls, so any number will do, or none."""
        name = yield from read_name(reader)
        yield from reader.expect(self.name_close)
        if (yield from reader.take(_INDEX)):
            yield from reader.run(_DIGITS)
            yield from reader.expect('"')
        yield from reader.expect(SEP)
        return name

    def head_rule(self, lark: Lark, tool: Tool) -> str:
        return lark.between(f'{tool.name}" {_INDEX}', "/[1-9][0-9]{0,2}/", f'"{SEP}')

    def value_syntax(self, values: Values, opening: str) -> ValueSyntax:
        """Where only JSON's grammar can enforce a string's schema, a forced call has that string in quotes."""
        is_text = opening == _value_opening("string")
        if opening == SEP or (is_text and not values.takes_bare_text):
            return super().value_syntax(values, opening)
        return self.declared_syntax(values, is_text)

    def value_rule(self, lark: Lark, values: Values, json_rule: str | None) -> str:
        choices = []
        if values.takes_bare_text:
            text = lark.between("", str(values.text), self.value_close)
            choices.append(f"{lark.literal(' ' + _value_opening('string'))} {text}")
        if json_rule:
            kinds = sorted(set(map(_written_type, values.json_types or ALL_TYPES)))
            openings = " | ".join(lark.literal(" " + _value_opening(kind)) for kind in kinds)
            choices.append(f"({openings}) {json_rule} {lark.literal(self.value_close)}")
        return " | ".join(choices)
