"""Splits a chat answer, as it streams, into reasoning, content and tool calls. It may be cut anywhere."""

import json
import re
from collections.abc import Callable
from typing import Literal, NamedTuple

from kvbaton.text.detokenizer import partial_marker_start
from kvbaton.text.tool_parsers import ToolFormat, ToolSchemas

THINK, END_THINK = "<think>", "</think>"
_FORCED_CALL_START = re.compile(r'\{"name": "([^"]*)", "arguments": ')  # as `grammars.call_rules` has it

PartKind = Literal["reasoning", "content", "call", "arguments"]


class Part(NamedTuple):
    """A "call" has a tool's name, and the "arguments" after it are pieces of that call's JSON."""

    kind: PartKind
    text: str


class ChatParserConfig(NamedTuple):
    in_reasoning: bool = False  # the prompt has opened the reasoning
    tools: ToolSchemas | None = None
    tool_format: ToolFormat | None = None  # None, with tools: a grammar forces one call on each line
    max_calls: int | None = None


_State = Callable[[bool], bool]


class ChatParser:
    """A state machine over the text that has not been given out yet.

        start --> reasoning --> white space --> content <--> call          with a tool format
          |                                 \\-> forced name <--> forced arguments
          +---- without <think>, straight to content or the forced name

    Each state takes what it can from the front of the text, and returns whether there may be more to take.
    """

    def __init__(self, config: ChatParserConfig) -> None:
        self._config = config
        self._state: _State = self._reasoning if config.in_reasoning else self._start
        calls_are_forced = config.tools and not config.tool_format
        self._answer_state: _State = self._forced_name if calls_are_forced else self._content
        self._text = ""
        self._parts: list[Part] = []
        self.num_calls = 0

    def feed(self, text: str, last: bool = False) -> list[Part]:
        self._text += text
        while self._state(last):
            pass
        parts, self._parts = self._parts, []
        return parts

    def _emit(self, kind: PartKind, end: int, then_skip: int = 0) -> None:
        if end:
            self._parts.append(Part(kind, self._text[:end]))
        self._text = self._text[end + then_skip :]

    def _start(self, last: bool) -> bool:
        text = self._text.lstrip()
        if text.startswith(THINK):
            self._text = text.removeprefix(THINK)
            self._state = self._reasoning
            return True
        if THINK.startswith(text) and not last:
            return False
        self._state = self._answer_state
        return True

    def _reasoning(self, last: bool) -> bool:
        if (end := self._text.find(END_THINK)) < 0:
            self._emit("reasoning", len(self._text) if last else partial_marker_start(self._text, [END_THINK]))
            return False
        self._emit("reasoning", end, then_skip=len(END_THINK))
        self._state = self._white_space
        return True

    def _white_space(self, last: bool) -> bool:
        self._text = self._text.lstrip()
        if self._text:
            self._state = self._answer_state
        return bool(self._text)

    def _content(self, last: bool) -> bool:
        tool_format, text = self._config.tool_format, self._text
        has_call = tool_format is not None and tool_format.opening in text
        if tool_format is None or (last and not has_call):
            self._emit("content", len(text))
            return False
        end = text.index(tool_format.opening) if has_call else partial_marker_start(text, [tool_format.opening])
        self._emit("content", len(text[:end].rstrip()))  # white space before a call belongs to the call
        if has_call:
            self._state = self._call
        return has_call

    def _call(self, last: bool) -> bool:
        """A call goes out once it is whole. What does not parse, or names no tool, stays in the content."""
        tool_format = self._config.tool_format
        assert tool_format is not None
        if (end := self._text.find(tool_format.closing)) < 0:
            if last:
                self._emit("content", len(self._text))
            return False
        calls = self._parse_calls(tool_format, self._text[:end].lstrip().removeprefix(tool_format.opening))
        end += len(tool_format.closing)
        if not calls:
            self._emit("content", end)
            self._state = self._content
            return True
        for name, arguments in calls:
            if self.num_calls != self._config.max_calls:
                self.num_calls += 1
                self._parts += [Part("call", name), Part("arguments", arguments)]
        self._text = self._text[end:]
        self._state = self._white_space
        return True

    def _parse_calls(self, tool_format: ToolFormat, body: str) -> list[tuple[str, str]]:
        """Names and their arguments as JSON, or nothing if any call is bad."""
        tools = self._config.tools or {}
        try:
            calls = tool_format.parse(body, tools)
            if not all(name in tools and isinstance(arguments, dict) for name, arguments in calls):
                return []
            # Encoding refuses a lone surrogate, which JSON's escapes can spell.
            return [(name, json.dumps(arguments, ensure_ascii=False).encode().decode()) for name, arguments in calls]
        except ValueError:
            return []

    def _forced_name(self, last: bool) -> bool:
        if (start := _FORCED_CALL_START.match(self._text)) is None:
            return False
        self.num_calls += 1
        self._parts.append(Part("call", start[1]))
        self._text = self._text[start.end() :]
        self._state = self._forced_arguments
        return True

    def _forced_arguments(self, last: bool) -> bool:
        """Compact JSON has no line breaks. The line's last brace closes the call, not the arguments."""
        if (line_end := self._text.find("\n")) < 0:
            self._emit("arguments", len(self._text.removesuffix("}")))
            return False
        self._emit("arguments", line_end - len("}"), then_skip=len("}\n"))
        self._state = self._forced_name
        return True
