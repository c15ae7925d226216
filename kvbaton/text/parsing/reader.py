"""Lets a parser be written as if it had the whole text, though it comes a token at a time.

A parser is a generator that calls the reader's methods with `yield from`. Each pauses until enough text has come to
give its answer, so no answer depends on where the text was cut into tokens.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from kvbaton.text.markup import Markup
from kvbaton.text.stop_strings import partial_marker_start

T = TypeVar("T")
Wait = Generator[None, None, T]  # gives a T, after pausing for more text as often as it must
Emit = Callable[[str], None]

_SPACE = re.compile(r"\s*")


class MalformedError(Exception):
    """The text is not what the format has here, or it ended too soon."""


class Reader:
    """Buffers the text that has come, and finds markers in it, such as `<tool_call>`.

    `feed` takes text with `markup`'s symbols. The other methods take markers as plain text, and return plain text.
    """

    def __init__(self, markup: Markup) -> None:
        self._markup = markup
        self._text = ""
        self._at = 0
        self._mark: int | None = None
        self._ended = False

    def feed(self, text: str, last: bool) -> None:
        if self._mark is None:
            self._text = self._text[self._at :]
            self._at = 0
        self._text += text
        self._ended = last

    def mark(self) -> None:
        """Remembers this place, until `rewind` or `commit`."""
        self._mark = self._at

    def rewind(self) -> None:
        assert self._mark is not None
        self._at = self._mark
        self._mark = None

    def commit(self) -> None:
        self._mark = None

    def peek(self, *markers: str, after: str = "") -> Wait[str | None]:
        """Returns the marker that comes next, past `after` and any white space. Nothing is consumed."""
        while True:
            start = self._next_start(after)
            for marker in markers:
                if self._text.startswith(self._markup.with_symbols(marker), start):
                    return marker
            if self._ended or not self._runs_out_in(markers, start):
                return None
            yield

    def take(self, *markers: str) -> Wait[str | None]:
        """Returns the marker that comes next, if any does, and consumes it."""
        marker = yield from self.peek(*markers)
        if marker:
            self.skip_past(marker)
        return marker

    def expect(self, *markers: str) -> Wait[str]:
        """Consumes and returns the marker that comes next. Raises MalformedError if none does."""
        marker = yield from self.take(*markers)
        if marker:
            return marker
        self.drop_truncated(*markers)
        raise MalformedError

    def skip_past(self, marker: str) -> str:
        """Consumes a marker that was found next, and the white space before it. Returns both."""
        return self._consume(self._next_start() + len(self._markup.with_symbols(marker)))

    def is_truncated_in(self, *markers: str, after: str = "") -> bool:
        """Says whether the text has ended with no more than the beginning of a marker."""
        return self._ended and self._runs_out_in(markers, self._next_start(after))

    def drop_truncated(self, *markers: str) -> None:
        """Discards the beginning of a marker in which the text has ended."""
        if self.is_truncated_in(*markers):
            self.rest()

    def char(self) -> Wait[str]:
        """Consumes and returns one character, or nothing at the end of the text."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._consume(min(self._at + 1, len(self._text)))

    def run(self, pattern: re.Pattern[str]) -> Wait[str]:
        """Consumes and returns all that a pattern such as `[a-z]*` matches."""
        while True:
            end = self._match_end(pattern, self._at)
            if end < len(self._text) or self._ended:
                return self._consume(end)
            yield

    def skip_space(self) -> Wait[str]:
        return (yield from self.run(_SPACE))

    def until(self, markers: Sequence[str], emit: Emit, hold_space: bool = False) -> Wait[str | None]:
        """Emits the text up to the first marker, and returns that marker without consuming it.

        With `hold_space`, white space just before the marker is not consumed either. If the text ends first, this
        returns None, and whatever might have led to a marker is left for `rest`.
        """
        wanted = {self._markup.with_symbols(marker): marker for marker in markers}
        while True:
            text = self._text[self._at :]
            found = [(text.index(symbols), symbols) for symbols in wanted if symbols in text]
            if found:
                length, first = min(found)
            else:
                length = partial_marker_start(text, list(wanted))
            if hold_space:
                length = len(text[:length].rstrip())
            if length:
                emit(self._consume(self._at + length))
            if found:
                return wanted[first]
            if self._ended:
                return None
            yield

    def rest(self) -> str:
        return self._consume(len(self._text))

    def _consume(self, end: int) -> str:
        text = self._text[self._at : end]
        self._at = end
        return self._markup.without_symbols(text)

    def _match_end(self, pattern: re.Pattern[str], start: int) -> int:
        match = pattern.match(self._text, start)
        return match.end() if match else start

    def _next_start(self, after: str = "") -> int:
        return self._match_end(_SPACE, self._at + len(self._markup.with_symbols(after)))

    def _runs_out_in(self, markers: Sequence[str], start: int) -> bool:
        tail = self._text[start:]
        return any(self._markup.with_symbols(marker).startswith(tail) for marker in markers)
