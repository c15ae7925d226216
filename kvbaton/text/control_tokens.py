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


def _any_of(words: Iterable[str]) -> str:
    """A pattern in the shape of a trie, which prefers the longest word. A vocabulary may have a thousand of them."""
    ordered = sorted(words)
    branches = [
        re.escape(first) + _any_of(word[1:] for word in group)
        for first, group in groupby(filter(None, ordered), key=lambda word: word[0])
    ]
    if "" in ordered:
        return f"(?:{'|'.join(branches)})?" if branches else ""
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches) or '(?!)'})"


class ControlTokens:
    """These are the added tokens that are special, or look like a tag, or are among `markup`."""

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
        names = {id: self._prefix + t.content if t.content in control else t.content for id, t in added.items()}
        self._guarded.add_tokens(
            [
                AddedToken(names[id], lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized)
                for id, token in added.items()
            ]
        )
        self._real_ids = {self._guarded.token_to_id(name): id for id, name in names.items()}

    def escape(self, value: Any, keep: Collection[str] = ()) -> Any:
        """A text, or every text inside some JSON. The tokens in `keep` stay tokens."""
        if isinstance(value, str):
            return self._intact.sub(lambda found: found[0] if found[0] in keep else ESCAPE.join([*found[0], ""]), value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list) else value

    def encode(self, prompt: str) -> list[int]:
        """Escaped tokens are tokenised with the text around them, as if the vocabulary did not have them."""
        text = self._intact.sub(lambda found: self._prefix + found[0], prompt).replace(ESCAPE, "")
        (encoding,) = self._guarded.encode_batch_fast([text], add_special_tokens=False)
        return [self._real_ids.get(id, id) for id in encoding.ids]
