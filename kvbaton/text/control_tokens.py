"""Keeps a control token that stands in a client's text, such as `<|im_start|>`, from becoming that token.

Before the template sees a text, each control token in it is *escaped*: a lone surrogate, which no request can hold, is
put after each of its characters. So the control tokens that are intact in the rendered prompt are the template's own.
"""

import re
import secrets
from collections.abc import Collection, Iterable
from itertools import groupby
from typing import Any

from tokenizers import AddedToken, Tokenizer

ESCAPE = "\udfff"
BREAK = "\udffe"  # a template puts this between two texts that must be tokenised apart
_MATCHES_NOTHING = "(?!)"


def _any_of(words: Iterable[str]) -> str:
    """Returns a regular expression that matches the longest of the words.

    It has the shape of a trie, because a vocabulary may have a thousand control tokens.
    """
    ordered = sorted(words)
    branches = []
    for first_char, group in groupby(filter(None, ordered), key=lambda word: word[0]):
        branches.append(re.escape(first_char) + _any_of(word[1:] for word in group))
    may_end_here = "" in ordered
    if not branches:
        return "" if may_end_here else _MATCHES_NOTHING
    if len(branches) == 1 and not may_end_here:
        return branches[0]
    alternatives = f"(?:{'|'.join(branches)})"
    return f"{alternatives}?" if may_end_here else alternatives


def _escaped_token(token: str, keep: Collection[str]) -> str:
    return token if token in keep else ESCAPE.join(token) + ESCAPE


class ControlTokens:
    """Escapes and encodes control tokens: the added tokens that are special, look like a tag, or are in `markup`."""

    def __init__(self, backend: Tokenizer, markup: Collection[str]) -> None:
        added: dict[int, AddedToken] = backend.get_added_tokens_decoder()
        control = {
            token.content
            for token in added.values()
            if token.special or token.content in markup or re.fullmatch("<.+>", token.content)
        }
        self._intact = re.compile(f"{_any_of(control)}(?!{ESCAPE})")

        # The same tokenizer, except that it knows each control token only behind a secret prefix.
        self._prefix = secrets.token_hex(16)
        self._guarded = Tokenizer(backend.model)
        self._guarded.normalizer = backend.normalizer
        self._guarded.pre_tokenizer = backend.pre_tokenizer
        names = {}
        for id, token in added.items():
            prefix = self._prefix if token.content in control else ""
            names[id] = prefix + token.content
        self._guarded.add_tokens(
            [
                AddedToken(names[id], lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized)
                for id, token in added.items()
            ]
        )
        self._break = secrets.token_hex(16)
        self._guarded.add_tokens([AddedToken(self._break, normalized=False)])
        self._break_id = self._guarded.token_to_id(self._break)
        self._real_ids = {self._guarded.token_to_id(name): id for id, name in names.items()}

    def escape(self, value: Any, keep: Collection[str] = ()) -> Any:
        """Escapes a text, or every text inside some JSON. The tokens in `keep` stay tokens."""
        if isinstance(value, str):
            return self._intact.sub(lambda found: _escaped_token(found[0], keep), value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        return value

    def encode(self, prompt: str) -> list[int]:
        """Escaped tokens are tokenised with the text around them, as if the vocabulary did not have them."""
        prefixed = self._intact.sub(lambda found: self._prefix + found[0], prompt)
        text = prefixed.replace(ESCAPE, "").replace(BREAK, self._break)
        (encoding,) = self._guarded.encode_batch_fast([text], add_special_tokens=False)
        return [self._real_ids.get(id, id) for id in encoding.ids if id != self._break_id]
