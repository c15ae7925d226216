"""Takes a call's arguments out of a wrapper that the model has put around them."""

import re

from kvbaton.text.parsing.json_values import parse_json, to_json
from kvbaton.text.parsing.reader import Emit
from kvbaton.text.schemas.values import Parameters

_FIRST_KEY = re.compile(r'\s{0,64}\{\s{0,64}"([^"\\]{0,64})"')
_MAX_FIRST_KEY_CHARS = 256  # more than `_FIRST_KEY` can match


class ArgumentsUnwrapper:
    """Passes on one call's arguments, and turns `{"arguments": {"port": "Oslo"}}` into `{"port": "Oslo"}`.

    The wrapper may be any one key that the tool lacks. Arguments stream as soon as their first key proves to be one of
    the tool's. Otherwise they are held until the call ends.
    """

    def __init__(self, parameters: Parameters, emit: Emit) -> None:
        self._parameters = parameters
        self._emit = emit
        self._held: list[str] = []
        self._streams = not parameters.needs_own_names
        self._has_foreign_key = False

    def write(self, text: str) -> None:
        self._held.append(text)
        if not self._streams and not self._has_foreign_key:
            self._check_first_key()
        if self._streams:
            self._emit(self._take_held())

    def close(self, is_whole: bool) -> None:
        text = self._take_held()
        self._emit(self._unwrapped(text) if is_whole and self._has_foreign_key else text)

    def _check_first_key(self) -> None:
        start = "".join(self._held)
        if first_key := _FIRST_KEY.match(start):
            self._streams = first_key[1] in self._parameters.names
            self._has_foreign_key = not self._streams
        else:
            self._streams = len(start) > _MAX_FIRST_KEY_CHARS

    def _take_held(self) -> str:
        text = "".join(self._held)
        self._held.clear()
        return text

    def _unwrapped(self, text: str) -> str:
        outer = parse_json(text)
        if outer is None or len(outer.value) != 1:
            return text
        (inner,) = outer.value.values()
        if isinstance(inner, str):  # the model may have marked the object as a string
            parsed = parse_json(inner)
            inner = parsed.value if parsed else inner
        if not isinstance(inner, dict):
            return text
        has_known_key = not self._parameters.names.isdisjoint(inner)
        return to_json(inner) if has_known_key or not inner else text
