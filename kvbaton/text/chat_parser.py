"""Splits a chat answer, as it streams, into reasoning, content and tool calls. The stream may end anywhere."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple

from kvbaton.text.formats.calls import CallFormat, Tool
from kvbaton.text.markup import END_THINK, THINK, Markup
from kvbaton.text.parsing.reader import MalformedError, Reader, Wait
from kvbaton.text.parsing.wrapped_arguments import ArgumentsUnwrapper

PartKind = Literal["reasoning", "content", "call", "arguments"]


class Part(NamedTuple):
    """Is a piece of an answer. A "call" has a tool's name, and the "arguments" after it are pieces of its JSON."""

    kind: PartKind
    text: str


@dataclass(frozen=True)
class ChatParserConfig:
    markup: Markup
    call_format: CallFormat
    in_reasoning: bool = False  # the prompt has opened the reasoning
    tools: Mapping[str, Tool] = field(default_factory=dict)  # those that may be called
    single_call: bool = False  # any further calls are dropped
    content_or_calls: bool = False  # an answer that starts as content is content to its end


class ChatParser:
    """Parses one answer, which is optional reasoning, and then content and calls in any order.

    Markup becomes a call once it has named a known tool. Until then the markup is held back, and if it turns out to be
    no call, it is given out as text. From then on it is a call, even if the rest is malformed.

    The parser is the `CallSink` to which its call format reports.
    """

    def __init__(self, config: ChatParserConfig) -> None:
        self._config = config
        self._format = config.call_format
        self._openings = config.call_format.openings if config.tools else ()
        self._reader = Reader(config.markup)
        self._parsing = self._read_answer()  # a generator, which pauses whenever it needs more text
        self._parts: list[Part] = []
        self._num_calls = 0
        self._has_broken_call = False
        self._arguments: ArgumentsUnwrapper | None = None  # of the call that is being read
        self.in_reasoning = config.in_reasoning

    @property
    def has_only_whole_calls(self) -> bool:
        """Says whether the answer has calls, and none of them is broken. Ask after the last `feed`."""
        return self._num_calls > 0 and not self._has_broken_call

    def feed(self, text: str, last: bool = False) -> list[Part]:
        """Returns the parts that `text` settles. `text` has the markup's symbols, as a `Detokenizer` gives it."""
        self._reader.feed(text, last)
        next(self._parsing, None)
        parts = self._parts
        self._parts = []
        return parts

    @property
    def tool_names(self) -> Collection[str]:
        return self._config.tools.keys()

    def begin_call(self, name: str) -> Tool:
        if name not in self._config.tools:
            raise MalformedError
        self._reader.commit()
        tool = self._config.tools[name]
        self._arguments = ArgumentsUnwrapper(tool.parameters, partial(self._emit, "arguments"))
        self.in_reasoning = False
        self._num_calls += 1
        self._emit("call", name)
        return tool

    def write_arguments(self, text: str) -> None:
        assert self._arguments is not None
        self._arguments.write(text)

    @property
    def _drops_call(self) -> bool:
        return self._config.single_call and self._num_calls > 1

    def _emit(self, kind: PartKind, text: str) -> None:
        if not text or (kind in ("call", "arguments") and self._drops_call):
            return
        continues_last_part = self._parts and self._parts[-1].kind == kind
        if continues_last_part and kind != "call":
            text = self._parts.pop().text + text
        self._parts.append(Part(kind, text))

    def _read_answer(self) -> Wait[None]:
        if self.in_reasoning or (yield from self._reader.take(THINK)):
            yield from self._read_reasoning()
        yield from self._read_content()

    def _read_reasoning(self) -> Wait[None]:
        reader = self._reader
        emit = partial(self._emit, "reasoning")
        self.in_reasoning = True
        while marker := (yield from reader.until((END_THINK, *self._openings), emit)):
            if marker == END_THINK:
                reader.skip_past(marker)
                self.in_reasoning = False
                yield from reader.skip_space()
                return
            if (yield from self._read_call()):  # some models forget to close their reasoning first
                return
            emit(reader.skip_past(marker))
        emit(reader.rest())

    def _read_content(self) -> Wait[None]:
        reader = self._reader
        emit = partial(self._emit, "content")
        markers = list(self._openings)
        if self._num_calls:  # a call ended the reasoning, whose end tag may yet come
            markers.append(END_THINK)
        elif self._config.content_or_calls and not (yield from reader.peek(*markers)):
            markers = []
        while marker := (yield from reader.until(markers, emit, hold_space=bool(markers))):
            if marker == END_THINK:
                markers.remove(END_THINK)
                reader.skip_past(marker)
                yield from reader.skip_space()
            elif not (yield from self._read_call()):
                emit(reader.skip_past(marker))
        emit(reader.rest())

    def _read_call(self) -> Wait[bool]:
        """Returns whether a call came next. The tags around a section of calls are optional, as models omit them."""
        reader = self._reader
        call_format = self._format
        reader.mark()
        try:
            if call_format.section_open:
                yield from reader.take(call_format.section_open)
            yield from reader.expect(call_format.call_open)
            yield from call_format.read_call(reader, self)
        except MalformedError:
            if self._arguments is None:  # no tool has been named, so this was only text
                reader.rewind()
                return False
            yield from self._read_broken_call()
            self._end_call(is_whole=False)
        else:
            self._end_call(is_whole=True)
        if call_format.section_close and not (yield from reader.take(call_format.section_close)):
            reader.drop_truncated(call_format.section_close)
        yield from reader.skip_space()
        return True

    def _end_call(self, is_whole: bool) -> None:
        assert self._arguments is not None
        self._arguments.close(is_whole)
        self._arguments = None

    def _read_broken_call(self) -> Wait[None]:
        """Adds the rest of a malformed call to its arguments unchanged, so that the client can see what went wrong."""
        reader = self._reader
        call_format = self._format
        if not self._drops_call:
            self._has_broken_call = True
        marker = yield from reader.until((call_format.call_close, call_format.call_open), self.write_arguments)
        if marker == call_format.call_close:
            reader.skip_past(marker)
        elif marker is None:
            reader.rest()
