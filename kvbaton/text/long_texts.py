"""Tokenises a long text in pieces, because the tokenizer needs about 100 bytes for each character at once."""

import re
from collections.abc import Callable

Encode = Callable[[str, bool], list[int]]  # takes a text, and whether to add the special tokens

_PIECE_CHARS = 256 << 10
_CHECKED_CHARS = 512  # on each side of a cut
_END_OF_WORD = re.compile(r"(?<=\w)\W")


def encode_in_pieces(encode: Encode, text: str, add_special_tokens: bool) -> list[int]:
    """Returns what `encode` would for the whole text."""
    ids: list[int] = []
    start = 0
    for end in [*_safe_cuts(encode, text, add_special_tokens), len(text)]:
        ids += encode(text[start:end], add_special_tokens and start == 0)
        start = end
    return ids


def _safe_cuts(encode: Encode, text: str, add_special_tokens: bool) -> list[int]:
    """Returns ends of words, about a piece apart, at which cutting changes none of the tokens nearby.

    A tokenizer that puts a space before every text, or an EOS after it, has no such place.
    """
    cuts = []
    position = _PIECE_CHARS
    while word_end := _END_OF_WORD.search(text, position):
        cut = word_end.start()
        before = text[cut - _CHECKED_CHARS : cut]
        after = text[cut : cut + _CHECKED_CHARS]
        apart = encode(before, add_special_tokens) + encode(after, False)
        if apart == encode(before + after, add_special_tokens):
            cuts.append(cut)
            position = cut + _PIECE_CHARS
        else:
            position = cut + _PIECE_CHARS // 8
    return cuts
