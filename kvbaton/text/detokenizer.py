"""Turns tokens into text, one at a time, and never gives out half a character."""

import codecs
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from kvbaton.text.markup import Markup
from kvbaton.text.tokenizer import ModelTokenizer


class Detokenizer:
    """Decodes one sequence's tokens as they come.

    With `continues_text`, the first token keeps a leading space that some tokenizers would drop. With `markup`, each
    markup token comes out as its symbol, for a `ChatParser`.
    """

    def __init__(
        self,
        tokenizer: ModelTokenizer,
        *,
        continues_text: bool,
        skip_special_tokens: bool = True,
        markup: Markup | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._skipped_ids = tokenizer.special_ids if skip_special_tokens else set()
        self._symbol_by_id = markup.symbol_by_id if markup else {}
        self._at_start = not continues_text
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.num_chars = 0  # decoded so far

    def add(self, token: int | None, last: bool = False) -> str:
        """Returns the characters that are now whole. The `last` call gives all the rest."""
        if token is None:
            text = self._decoder.decode(b"", last)
        elif token in self._symbol_by_id:
            self._at_start = False
            text = self._decoder.decode(b"", final=True) + self._symbol_by_id[token]
        else:
            piece = b"" if token in self._skipped_ids else self._tokenizer.token_bytes(token, self._at_start)
            if piece:
                self._at_start = False
            text = self._decoder.decode(piece, last)
        self.num_chars += len(text)
        return text


class PromptText(NamedTuple):
    text: str
    offsets: Sequence[int]  # where each token starts in the text


def detokenize_prompt(tokenizer: ModelTokenizer, prompt: list[int]) -> PromptText:
    detokenizer = Detokenizer(tokenizer, continues_text=False, skip_special_tokens=False)
    pieces = []
    offsets = array("Q")
    for count, token in enumerate(prompt, 1):
        offsets.append(detokenizer.num_chars)
        pieces.append(detokenizer.add(token, last=count == len(prompt)))
    return PromptText("".join(pieces), offsets)
