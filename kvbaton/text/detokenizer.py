"""Tokens to text, one at a time, never giving out half a character or the start of a stop string."""

import codecs
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from kvbaton.text.tokenizer import ModelTokenizer


def partial_marker_start(text: str, markers: Sequence[str]) -> int:
    """Where the longest tail begins that could still grow into one of the markers. Without one, the text's length."""
    start = len(text)
    for marker in markers:
        at = text.find(marker[0], max(0, len(text) - len(marker) + 1), start)
        while at >= 0 and not marker.startswith(text[at:]):
            at = text.find(marker[0], at + 1, start)
        if at >= 0:
            start = at
    return start


class Detokenizer:
    """With `continues_text`, the first token keeps a leading space that some tokenizers would drop."""

    def __init__(
        self,
        tokenizer: ModelTokenizer,
        stop_strings: Sequence[str] = (),
        *,
        continues_text: bool,
        skip_special_tokens: bool = True,
    ) -> None:
        self._tokenizer = tokenizer
        self._stop_strings = stop_strings
        self._skipped_ids = tokenizer.special_ids if skip_special_tokens else set()
        self._at_start = not continues_text
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held_back = ""  # it may be the start of a stop string
        self.num_chars = 0  # decoded so far
        self.stopped = False

    def add(self, token: int | None, may_stop: bool = True, last: bool = False) -> str:
        """The text that is now safe to give out. The `last` call gives all the rest."""
        piece = b""
        if token is not None and token not in self._skipped_ids:
            piece = self._tokenizer.token_bytes(token, self._at_start)
        if piece:
            self._at_start = False
        new_text = self._decoder.decode(piece, last)
        self.num_chars += len(new_text)
        text = self._held_back + new_text
        if may_stop and new_text and (stop_at := self._find_stop(text)) is not None:
            self.stopped = True
            return text[:stop_at]
        end = len(text) if last else partial_marker_start(text, self._stop_strings)
        self._held_back = text[end:]
        return text[:end]

    def _find_stop(self, text: str) -> int | None:
        """The earliest stop string that ends in the new text."""
        found = (text.find(stop, max(0, len(self._held_back) - len(stop) + 1)) for stop in self._stop_strings)
        return min((at for at in found if at >= 0), default=None)


class PromptText(NamedTuple):
    text: str
    offsets: Sequence[int]  # where each token starts in it


def detokenize_prompt(tokenizer: ModelTokenizer, prompt: list[int]) -> PromptText:
    detokenizer = Detokenizer(tokenizer, continues_text=False, skip_special_tokens=False)
    pieces = []
    offsets = array("Q")
    for count, token in enumerate(prompt, 1):
        offsets.append(detokenizer.num_chars)
        pieces.append(detokenizer.add(token, last=count == len(prompt)))
    return PromptText("".join(pieces), offsets)
