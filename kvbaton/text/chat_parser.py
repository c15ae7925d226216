"""Splits a chat answer, as it streams, into reasoning, content and tool calls. It may be cut anywhere."""

import json
import re
from collections.abc import Callable
from typing import NamedTuple

from kvbaton.text.detokenizer import undecided
from kvbaton.text.tool_parsers import Format, Schemas

THINK, END_THINK = "<think>", "</think>"
_FORCED_HEAD = re.compile(r'\{"name": "([^"]*)", "arguments": ')


class Part(NamedTuple):
    kind: str  # "reasoning", "content", "call" (a tool's name) or "arguments" (of the last call)
    text: str


class Expected(NamedTuple):
    thinking: bool = False  # the prompt has opened the reasoning
    tools: Schemas | None = None
    format: Format | None = None  # None, with tools: a grammar forces one call per line
    most_calls: int | None = None


class Splitter:
    """Each state takes what it can from the front of the text, and returns whether to go round again."""

    def __init__(self, expected: Expected) -> None:
        self._expected = expected
        self._state: Callable[[bool], bool] = self._reasoning if expected.thinking else self._opening
        self._text = ""
        self._parts: list[Part] = []
        self.calls = 0

    def feed(self, text: str, last: bool = False) -> list[Part]:
        self._text += text
        while self._state(last):
            pass
        parts, self._parts = self._parts, []
        return parts

    def _emit(self, kind: str, end: int, skip: int = 0) -> None:
        if end:
            self._parts.append(Part(kind, self._text[:end]))
        self._text = self._text[end + skip :]

    def _answer(self) -> Callable[[bool], bool]:
        return self._forced_head if self._expected.tools and not self._expected.format else self._content

    def _opening(self, last: bool) -> bool:
        start = self._text.lstrip()
        if start.startswith(THINK):
            self._text, self._state = start.removeprefix(THINK), self._reasoning
        elif last or not THINK.startswith(start):
            self._state = self._answer()
        return self._state != self._opening

    def _reasoning(self, last: bool) -> bool:
        if (end := self._text.find(END_THINK)) < 0:
            self._emit("reasoning", len(self._text) if last else undecided(self._text, [END_THINK]))
            return False
        self._emit("reasoning", end, len(END_THINK))
        self._state = self._gap
        return True

    def _gap(self, last: bool) -> bool:
        self._text = self._text.lstrip()
        if self._text:
            self._state = self._answer()
        return bool(self._text)

    def _content(self, last: bool) -> bool:
        format, text = self._expected.format, self._text
        start = text.find(format.opening) if format else -1
        if format is None or (last and start < 0):
            self._emit("content", len(text))
            return False
        # White space before a call belongs to the call.
        self._emit("content", len(text[: undecided(text, [format.opening]) if start < 0 else start].rstrip()))
        if start >= 0:
            self._state = self._call
        return start >= 0

    def _call(self, last: bool) -> bool:
        """A call goes out once it is whole. What does not parse, or names no tool, stays in the content."""
        format, tools = self._expected.format, self._expected.tools or {}
        assert format is not None
        if (end := self._text.find(format.closing)) < 0:
            self._emit("content", len(self._text) * last)
            return False
        try:
            calls = format.parse(self._text[:end].lstrip().removeprefix(format.opening), tools)
            encoded = [(name, json.dumps(arguments, ensure_ascii=False).encode().decode()) for name, arguments in calls]
        except ValueError:
            calls = []
        if calls and all(name in tools and isinstance(arguments, dict) for name, arguments in calls):
            for name, arguments in encoded:
                if self.calls != self._expected.most_calls:
                    self.calls += 1
                    self._parts += [Part("call", name), Part("arguments", arguments)]
            self._text, self._state = self._text[end + len(format.closing) :], self._gap
        else:
            self._emit("content", end + len(format.closing))
            self._state = self._content
        return True

    def _forced_head(self, last: bool) -> bool:
        if head := _FORCED_HEAD.match(self._text):
            self.calls += 1
            self._parts.append(Part("call", head[1]))
            self._text, self._state = self._text[head.end() :], self._forced_arguments
        return head is not None

    def _forced_arguments(self, last: bool) -> bool:
        """Compact JSON has no line breaks. The line's last brace closes the call, not the arguments."""
        if (end := self._text.find("\n")) < 0:
            self._emit("arguments", len(self._text.removesuffix("}")))
            return False
        self._emit("arguments", end - 1, 2)
        self._state = self._forced_head
        return True
