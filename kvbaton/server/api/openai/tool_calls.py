"""Writes a choice's calls as chat's `tool_calls`."""

import uuid
from collections.abc import Collection

from kvbaton.server.api.generation.custom_tools import custom_input
from kvbaton.server.api.http.json_object import Json
from kvbaton.text.chat_parser import Part


class ToolCallWriter:
    """Writes the calls of one choice.

    A function's arguments are passed on as they come. A custom tool's call is held back, because
    its input can be read only from whole arguments.
    """

    def __init__(self, custom_names: Collection[str], is_stream: bool) -> None:
        self._custom_names = custom_names
        self._is_stream = is_stream
        self._num_calls = 0
        self._custom_name: str | None = None  # of the call that is held back
        self._custom_arguments: list[str] = []

    def add(self, parts: list[Part], is_last: bool) -> list[Json]:
        """Returns the calls in these parts. In a stream, the first may continue an earlier call."""
        calls: list[Json] = []
        for kind, text in parts:
            if kind == "call":
                calls += self._end_custom_call()
                if text in self._custom_names:
                    self._custom_name = text
                else:
                    calls.append(self._new_call("function", {"name": text, "arguments": ""}))
            elif kind == "arguments" and self._custom_name:
                self._custom_arguments.append(text)
            elif kind == "arguments":
                calls = calls or [{"index": self._num_calls - 1, "function": {"arguments": ""}}]
                calls[-1]["function"]["arguments"] += text
        if is_last:
            calls += self._end_custom_call()
        return calls

    def _end_custom_call(self) -> list[Json]:
        if self._custom_name is None:
            return []
        arguments = "".join(self._custom_arguments)
        custom = {"name": self._custom_name, "input": custom_input(arguments)}
        self._custom_name = None
        self._custom_arguments = []
        return [self._new_call("custom", custom)]

    def _new_call(self, kind: str, fields: Json) -> Json:
        call: Json = {"id": f"call_{uuid.uuid4().hex[:24]}", "type": kind, kind: fields}
        if self._is_stream:
            call["index"] = self._num_calls
        self._num_calls += 1
        return call
