"""Tokens to text, one at a time, never giving out half a character or the start of a stop string."""

import codecs
from collections.abc import Sequence

from kvbaton.text.tokenizer import ModelText


def undecided(text: str, markers: Sequence[str]) -> int:
    """Where the longest tail begins that could still grow into one of the markers."""
    start = len(text)
    for marker in markers:
        at = text.find(marker[0], max(0, len(text) - len(marker) + 1), start)
        while at >= 0 and not marker.startswith(text[at:]):
            at = text.find(marker[0], at + 1, start)
        start = start if at < 0 else at
    return start


class TextStream:
    def __init__(self, model: ModelText, stops: Sequence[str], continues: bool, skip_special: bool = True) -> None:
        self._model, self._stops, self._first = model, stops, not continues
        self._hidden = model.hidden if skip_special else set()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self.length = 0  # characters decoded so far
        self.stopped = False

    def add(self, token: int | None, may_stop: bool = True, last: bool = False) -> str:
        piece = b"" if token is None or token in self._hidden else self._model.piece(token, self._first)
        self._first &= not piece
        new = self._decoder.decode(piece, last)
        self.length += len(new)
        text = self._held + new
        if may_stop and new:
            found = [text.find(stop, max(0, len(self._held) - len(stop) + 1)) for stop in self._stops]
            if max(found, default=-1) >= 0:
                self.stopped = True
                return text[: min(at for at in found if at >= 0)]
        cut = len(text) if last else undecided(text, self._stops)
        self._held = text[cut:]
        return text[:cut]
