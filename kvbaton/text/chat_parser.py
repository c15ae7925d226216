"""Splits a chat answer, as it streams, into reasoning, content and tool calls. The stream may end anywhere."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple

from kvbaton.text.formats.calls import CallFormat, Tool
from kvbaton.text.markup import Markup
from kvbaton.text.parsing.reader import Emit, MalformedError, Reader, Wait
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
        self._tags = config.call_format.tags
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
        if self.in_reasoning or (yield from self._reader.take(self._tags.think_open)):
            yield from self._read_reasoning()
        yield from self._read_content()

    def _read_reasoning(self) -> Wait[None]:
        reader = self._reader
        tags = self._tags
        emit = partial(self._emit, "reasoning")
        endings = [tag for tag in (tags.think_close, tags.content_open) if tag]
        self.in_reasoning = True
        while marker := (yield from reader.until((*endings, *self._openings), emit)):
            if marker in endings:
                reader.skip_past(marker)
                self.in_reasoning = False
                if marker == tags.think_close:
                    yield from self._skip_to_content()
                return
            if (yield from self._read_call()):  # some models forget to close their reasoning first
                return
            emit(reader.skip_past(marker))
        yield from self._emit_rest(emit)

    def _skip_to_content(self) -> Wait[None]:
        yield from self._reader.skip_space()
        opening = self._tags.content_open
        if opening and not (yield from self._reader.take(opening)):
            self._reader.drop_truncated(opening)

    def _read_content(self) -> Wait[None]:
        reader = self._reader
        tags = self._tags
        emit = partial(self._emit, "content")
        frame = [tags.content_open, tags.content_close, tags.answer_close] if tags.frames_content else []
        markers = [*self._openings, *frame]
        if self._num_calls:  # a call ended the reasoning, whose end tag may yet come
            markers.append(tags.think_close)
        elif self._config.content_or_calls and not (yield from reader.peek(*markers)):
            markers = frame
        while marker := (yield from reader.until(markers, emit, hold_space=bool(markers))):
            if marker == tags.think_close:
                markers.remove(marker)
                reader.skip_past(marker)
                yield from reader.skip_space()
            elif marker in frame:
                space = reader.skip_past(marker).removesuffix(marker)
                emit(space if marker == tags.content_close else "")
            elif not (yield from self._read_call()):
                emit(reader.skip_past(marker))
        yield from self._emit_rest(emit)

    def _emit_rest(self, emit: Emit) -> Wait[None]:
        """Emits what was held back when the text ended, except a closing tag of several tokens that was cut short."""
        tags = self._tags
        if tags.frames_content:
            emit((yield from self._reader.skip_space()))
            self._reader.drop_truncated(tags.think_close, tags.content_close, tags.answer_close)
        emit(self._reader.rest())

    def _read_call(self) -> Wait[bool]:
        """Returns whether a call came next. The tags around a section of calls are optional, as models omit them."""
        reader = self._reader
        call_format = self._format
        reader.mark()
        try:
            yield from reader.take(*call_format.section_openings)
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
        if not (yield from reader.take(*call_format.section_closings)):
            reader.drop_truncated(*call_format.section_closings)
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
