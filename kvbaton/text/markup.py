"""Tells a model's markup from the same characters as data.

Where the tokenizer has a token for `</think>`, only that token ends the reasoning: a model that quotes the tag spells
it in ordinary tokens. To keep the difference in a plain string, each markup token is decoded to a *symbol*, a lone
surrogate, which no UTF-8 text can hold. The parser looks for markers in that form and the grammar is written from the
same form, so the two agree. Both take a marker that has no token as its plain characters.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

THINK = "<think>"
END_THINK = "</think>"
_FIRST_SYMBOL = 0xD800


class AnswerTags(NamedTuple):
    """Names the tags around an answer's reasoning and content. Most models have none around the content."""

    think_open: str = THINK
    think_close: str = END_THINK
    content_open: str = ""
    content_close: str = ""
    answer_close: str = ""  # after the content and the calls
    tokens: tuple[str, ...] = (THINK, END_THINK)  # the parts of these tags that a tokenizer may have as tokens

    @property
    def frames_content(self) -> bool:
        return bool(self.content_open)


class Markup:
    """Gives a symbol to each of `tokens` that the tokenizer has among its added tokens."""

    def __init__(self, tokens: Iterable[str], added_ids: Mapping[str, int]) -> None:
        known = [token for token in dict.fromkeys(tokens) if token in added_ids]
        self._symbol_by_token = {token: chr(_FIRST_SYMBOL + index) for index, token in enumerate(known)}
        self._token_by_code = {ord(symbol): token for token, symbol in self._symbol_by_token.items()}
        self.symbol_by_id = {added_ids[token]: symbol for token, symbol in self._symbol_by_token.items()}
        self.id_by_symbol = {symbol: id for id, symbol in self.symbol_by_id.items()}

    def has_token_in(self, marker: str) -> bool:
        return self.with_symbols(marker) != marker

    def with_symbols(self, marker: str) -> str:
        for token, symbol in self._symbol_by_token.items():
            marker = marker.replace(token, symbol)
        return marker

    def without_symbols(self, text: str) -> str:
        return text.translate(self._token_by_code)
