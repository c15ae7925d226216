"""A `CallFormat` writes, parses and constrains a model's tool calls. One class does all three, so that they agree."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Protocol

from kvbaton.text.formats.conversation import ToolCall
from kvbaton.text.grammars import GAP, Lark
from kvbaton.text.markup import AnswerTags
from kvbaton.text.parsing.json_values import read_json
from kvbaton.text.parsing.reader import MalformedError, Reader, Wait
from kvbaton.text.schemas.tree import Schema
from kvbaton.text.schemas.values import Parameters

_NAME = re.compile(r"[A-Za-z0-9_.:/-]{0,160}")  # a tool's name, with room for what a format adds to it


class Tool:
    def __init__(self, name: str, schema: Schema, strict: bool = False) -> None:
        self.name = name
        self.schema = schema
        self.strict = strict
        self.parameters = Parameters(schema, strict)


class CallSink(Protocol):
    """Receives a call, piece by piece, while a format reads it."""

    @property
    def tool_names(self) -> Collection[str]:
        """Returns the names of the tools that may be called."""

    def begin_call(self, name: str) -> Tool:
        """Raises MalformedError unless `name` is a tool that may be called."""

    def write_arguments(self, text: str) -> None:
        """Takes the next piece of the arguments' JSON."""


class CallFormat(ABC):
    """Calls stand between `call_open` and `call_close`. Some formats put a section's tags around them all."""

    tokens: tuple[str, ...]  # the parts of its markers that a tokenizer may have as tokens
    call_open: str
    call_close: str
    section_open = ""
    section_close = ""
    separator = ""  # between two calls
    misspelt_sections: tuple[tuple[str, str], ...] = ()  # other tags that the model sometimes puts around its calls
    tags = AnswerTags()  # around the rest of the answer

    @property
    def section_openings(self) -> tuple[str, ...]:
        return (self.section_open, *(tags[0] for tags in self.misspelt_sections)) if self.section_open else ()

    @property
    def section_closings(self) -> tuple[str, ...]:
        return (self.section_close, *(tags[1] for tags in self.misspelt_sections)) if self.section_close else ()

    @property
    def openings(self) -> tuple[str, ...]:
        return (*self.section_openings, self.call_open)

    def call_id(self, call: ToolCall, index: int) -> str:
        """Returns the id that the prompt gives to the conversation's `index`th call."""
        return call.id

    def write_calls(self, calls: Sequence[ToolCall]) -> str:
        written = (self.call_open + self.write_call(call) + self.call_close for call in calls)
        return self.section_open + self.separator.join(written) + self.section_close

    def calls_rule(self, lark: Lark, tools: Sequence[Tool], single_call: bool) -> str:
        """Returns the grammar of all that follows the first of the `openings`."""
        call = lark.rule(" | ".join(self.call_rule(lark, tool) for tool in tools))
        next_call = f"{GAP} {lark.literal(self.call_open)} {call}"
        more = "" if single_call else f"({next_call})*"
        if not self.section_open:
            return lark.rule(f"{call} {more}")
        return lark.rule(f"{next_call} {more} {GAP} {lark.literal(self.section_close)}")

    @abstractmethod
    def write_call(self, call: ToolCall) -> str:
        """Returns what stands between `call_open` and `call_close`."""

    @abstractmethod
    def read_call(self, reader: Reader, sink: CallSink) -> Wait[None]:
        """Reads what follows `call_open`, up to and including `call_close`."""

    @abstractmethod
    def call_rule(self, lark: Lark, tool: Tool) -> str:
        """Returns the grammar of what `read_call` reads."""


def read_name(reader: Reader) -> Wait[str]:
    yield from reader.skip_space()
    return (yield from reader.run(_NAME))


def read_json_arguments(reader: Reader, sink: CallSink) -> Wait[None]:
    yield from reader.skip_space()
    if not (yield from reader.peek("{")):
        raise MalformedError
    yield from read_json(reader, sink.write_arguments)


def json_arguments_rule(lark: Lark, tool: Tool) -> str:
    return lark.json({"type": "object"} | tool.schema, lenient=not tool.strict)
