"""Kimi K2 writes a tool call as an id such as `functions.find:0`, and JSON, between special tokens."""

import re
from collections.abc import Collection

from kvbaton.text.formats.calls import CallFormat, CallSink, Tool, json_arguments_rule, read_json_arguments, read_name
from kvbaton.text.formats.conversation import ToolCall
from kvbaton.text.grammars import Lark
from kvbaton.text.parsing.json_values import to_json
from kvbaton.text.parsing.reader import Reader, Wait

_ARGUMENTS = "<|tool_call_argument_begin|>"
_PREFIX = "functions."


def _tool_name(call_id: str, tool_names: Collection[str]) -> str:
    """Returns the name of the tool that an id means.

    The model also writes `functions_find_0` and `functionsfind0`, as do clients that restrict an id's characters.
    """
    name = call_id.removeprefix(_PREFIX).rsplit(":", 1)[0]
    if name in tool_names:
        return name
    stem = re.sub("^functions_?|_?[0-9]+$", "", _with_underscores(call_id))
    return next((known for known in tool_names if _with_underscores(known) == stem), name)


def _with_underscores(text: str) -> str:
    return re.sub("[.:/-]", "_", text)


class KimiCalls(CallFormat):
    section_open = "<|tool_calls_section_begin|>"
    section_close = "<|tool_calls_section_end|>"
    call_open = "<|tool_call_begin|>"
    call_close = "<|tool_call_end|>"
    tokens = (section_open, section_close, call_open, call_close, _ARGUMENTS)

    def call_id(self, call: ToolCall, index: int) -> str:
        """The id is the only place for the tool's name, and the model copies the form of the ids that it sees."""
        return f"{_PREFIX}{call.name}:{index}"

    def write_call(self, call: ToolCall) -> str:
        return f"{call.id}{_ARGUMENTS}{to_json(call.arguments)}"

    def read_call(self, reader: Reader, sink: CallSink) -> Wait[None]:
        call_id = yield from read_name(reader)
        yield from reader.expect(_ARGUMENTS)
        sink.begin_call(_tool_name(call_id, sink.tool_names))
        yield from read_json_arguments(reader, sink)
        yield from reader.expect(self.call_close)

    def call_rule(self, lark: Lark, tool: Tool) -> str:
        head = lark.between(f"{_PREFIX}{tool.name}:", "/[0-9]{1,5}/", _ARGUMENTS)
        return f"{head} {json_arguments_rule(lark, tool)} {lark.literal(self.call_close)}"
