"""Streams the values that a model writes as JSON that any client can parse."""

import json
import math
import re
from typing import Any, NamedTuple

from pydantic_core import from_json

from kvbaton.text.markup import Markup
from kvbaton.text.parsing.reader import Emit, MalformedError, Reader, Wait
from kvbaton.text.schemas.values import json_type

_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_SCALAR = re.compile(r"[-+.\w]*")
_SCALAR_ALONE = re.compile(r"\s*+[-+.\w]*+\s*+")
_PUNCTUATION = ("{", "[", "}", "]", ",", ":")
_FIRST_CHAR = {"array": "[", "object": "{", "string": '"'}
_ESCAPED_CONTROLS = {code: json.dumps(chr(code))[1:-1] for code in range(0x20)}  # models write raw line breaks


class JsonValue(NamedTuple):
    text: str
    value: Any


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def read_json(reader: Reader, emit: Emit | None = None) -> Wait[JsonValue]:
    """Reads one value, and emits it as it was written.

    The value's end is found by counting brackets, so markup inside a string is only data.
    """
    pieces: list[str] = []

    def write(text: str) -> None:
        pieces.append(text)
        if emit and text:
            emit(text)

    yield from reader.skip_space()
    depth = 0
    while True:
        next_char = yield from reader.take('"', *_PUNCTUATION)
        if next_char is None:
            write((yield from _read_scalar(reader)))
        elif next_char == '"':
            yield from _read_string(reader, write)
        else:
            write(next_char)
            if next_char in "{[":
                depth += 1
            elif next_char in "}]":
                depth -= 1
        if depth <= 0:
            break
        write((yield from reader.skip_space()))
    text = "".join(pieces)
    try:
        return JsonValue(text, from_json(text, allow_inf_nan=False))
    except ValueError:
        raise MalformedError from None


def _read_scalar(reader: Reader) -> Wait[str]:
    text = yield from reader.run(_SCALAR)
    if not text:
        raise MalformedError
    is_too_large = _NUMBER.fullmatch(text) and math.isinf(float(text))  # such as the commit hash 7e512
    return f'"{text}"' if is_too_large else text


def _read_string(reader: Reader, emit: Emit) -> Wait[None]:
    """Reads a string whose opening quote has been consumed."""

    def emit_escaped(text: str) -> None:
        emit(text.translate(_ESCAPED_CONTROLS))

    emit('"')
    while marker := (yield from reader.until(('"', "\\"), emit_escaped)):
        emit(reader.skip_past(marker))
        if marker == '"':
            return
        emit((yield from reader.char()))
    raise MalformedError


def parse_json(text: str) -> JsonValue | None:
    """Does what `read_json` does, for a complete text. Returns None unless the text is exactly one value."""
    reader = Reader(Markup((), {}))
    reader.feed(text, last=True)
    try:
        next(read_json(reader))
    except StopIteration as done:
        return None if reader.rest().strip() else JsonValue(*done.value)
    except MalformedError:
        return None
    raise AssertionError("a reader never pauses once its text has ended")


class BareValue:
    """Emits, as JSON, one value of a format in which strings have no quotes.

    The value is JSON already if it parses as one of `json_types`, and otherwise it is a string. It is held back only
    while it could still be either.
    """

    def __init__(self, json_types: frozenset[str], emit: Emit) -> None:
        self._json_types = json_types
        self._first_chars = tuple(char for kind, char in _FIRST_CHAR.items() if kind in json_types)
        self._emit = emit
        self._held: str | None = ""  # None once the value is known to be a string

    def add(self, text: str) -> None:
        if self._held is None:
            self._emit(to_json(text)[1:-1])  # without the quotes
            return
        self._held += text
        if not self._may_be_json(self._held):
            self._emit(to_json(self._held)[:-1])  # without the closing quote
            self._held = None

    def close(self) -> None:
        if self._held is None:
            self._emit('"')
            return
        parsed = parse_json(self._held)
        if parsed and json_type(parsed.value) in self._json_types:
            self._emit(parsed.text)
        else:
            self._emit(to_json(self._held))

    def _may_be_json(self, start: str) -> bool:
        if not self._json_types:
            return False
        return start.lstrip().startswith(self._first_chars) or bool(_SCALAR_ALONE.fullmatch(start))
