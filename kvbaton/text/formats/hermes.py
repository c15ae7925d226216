"""Hermes and Qwen write tool calls like this. A model that was trained on no format is asked for this one.

<tool_call>
{"name": "find", "arguments": {"zip": "01234"}}
</tool_call>
"""

from kvbaton.text.formats.calls import CallFormat, CallSink, Tool, json_arguments_rule
from kvbaton.text.formats.conversation import ToolCall
from kvbaton.text.grammars import GAP, Lark
from kvbaton.text.parsing.json_values import parse_json, read_json, to_json
from kvbaton.text.parsing.reader import Emit, MalformedError, Reader, Wait


class HermesCalls(CallFormat):
    call_open = "<tool_call>"
    call_close = "</tool_call>"
    tokens = (call_open, call_close)
    separator = "\n"

    def write_call(self, call: ToolCall) -> str:
        return f"\n{to_json({'name': call.name, 'arguments': call.arguments})}\n"

    def read_call(self, reader: Reader, sink: CallSink) -> Wait[None]:
        """The arguments stream if the name comes first, as it nearly always does."""
        has_name = False
        has_arguments = False
        early_arguments: list[str] = []
        yield from reader.expect("{")
        while True:
            key = (yield from read_json(reader)).value
            yield from reader.expect(":")
            if key == "name" and not has_name:
                name = yield from read_json(reader)
                sink.begin_call(str(name.value))
                sink.write_arguments("".join(early_arguments))
                has_name = True
            elif key in ("arguments", "parameters") and not has_arguments:
                emit = sink.write_arguments if has_name else early_arguments.append
                yield from _read_arguments(reader, emit)
                has_arguments = True
            else:
                yield from read_json(reader)
            if (yield from reader.expect(",", "}")) == "}":
                break
        if not has_name:
            raise MalformedError
        if not has_arguments:
            sink.write_arguments("{}")
        yield from reader.expect(self.call_close)

    def call_rule(self, lark: Lark, tool: Tool) -> str:
        head = lark.literal(f'{{"name": "{tool.name}", "arguments": ')
        return f'{GAP} {head} {json_arguments_rule(lark, tool)} "}}" {GAP} {lark.literal(self.call_close)}'


def _read_arguments(reader: Reader, emit: Emit) -> Wait[None]:
    """Reads an object. It also accepts null, and an object inside a string, as OpenAI's replies have it."""
    if (yield from reader.peek("{")):
        yield from read_json(reader, emit)
        return
    value = (yield from read_json(reader)).value
    inner = parse_json("{}" if value is None else str(value))
    if inner is None or not isinstance(inner.value, dict):
        raise MalformedError
    emit(inner.text)
