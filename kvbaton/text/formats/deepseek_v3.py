"""DeepSeek-V3, R1 and V3.1 write tool calls as JSON between special tokens. These models have Jinja templates."""

from kvbaton.text.formats.calls import CallFormat, CallSink, Tool, json_arguments_rule, read_json_arguments, read_name
from kvbaton.text.formats.conversation import ToolCall
from kvbaton.text.grammars import GAP, Lark
from kvbaton.text.parsing.json_values import to_json
from kvbaton.text.parsing.reader import Reader, Wait


def special_token(words: str) -> str:
    """Spells a special token as DeepSeek does, with full-width bars, and U+2581 for each space."""
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


SEPARATOR = special_token("tool sep")


class DeepSeekV31Calls(CallFormat):
    """A call is the name, the separator token, and the arguments."""

    section_open = special_token("tool calls begin")
    section_close = special_token("tool calls end")
    call_open = special_token("tool call begin")
    call_close = special_token("tool call end")
    tokens = (section_open, section_close, call_open, call_close, SEPARATOR)

    def write_call(self, call: ToolCall) -> str:
        return f"{call.name}{SEPARATOR}{to_json(call.arguments)}"

    def read_call(self, reader: Reader, sink: CallSink) -> Wait[None]:
        name = yield from read_name(reader)
        yield from reader.expect(SEPARATOR)
        sink.begin_call(name)
        yield from read_json_arguments(reader, sink)
        yield from reader.expect(self.call_close)

    def call_rule(self, lark: Lark, tool: Tool) -> str:
        head = lark.literal(tool.name + SEPARATOR)
        return f"{head} {json_arguments_rule(lark, tool)} {lark.literal(self.call_close)}"


class DeepSeekV3Calls(DeepSeekV31Calls):
    """A call is the word "function", the separator token, the name, and the arguments in a Markdown block."""

    separator = "\n"

    def write_call(self, call: ToolCall) -> str:
        return f"function{SEPARATOR}{call.name}\n```json\n{to_json(call.arguments)}\n```"

    def read_call(self, reader: Reader, sink: CallSink) -> Wait[None]:
        yield from reader.expect(f"function{SEPARATOR}")
        name = yield from read_name(reader)
        yield from reader.expect("```json")
        sink.begin_call(name)
        yield from read_json_arguments(reader, sink)
        yield from reader.expect("```")
        yield from reader.expect(self.call_close)

    def call_rule(self, lark: Lark, tool: Tool) -> str:
        head = lark.literal(f"function{SEPARATOR}{tool.name}\n```json\n")
        return f"{head} {json_arguments_rule(lark, tool)} {GAP} {lark.literal('```' + self.call_close)}"
