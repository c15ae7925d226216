"""Finds the tokens that end an answer.

A checkpoint names such tokens in up to four files. The files often disagree, and a token counts if any file names it.
"""

from collections.abc import Callable
from typing import Any

from kvbaton.refusals import InputError

Json = dict[str, Any]


def read_eos_token_ids(read: Callable[[str], Json], vocab_size: int) -> tuple[int, ...]:
    """Returns the ids without repeats. `read` parses a file of the checkpoint, and returns `{}` for a missing one."""
    ids = []
    for file in ("generation_config.json", "config.json"):
        given = read(file).get("eos_token_id")
        for token in given if isinstance(given, list) else [given]:
            if token is not None and type(token) is not int:
                raise InputError(f"eos_token_id in {file} is {given!r}, not an id or a list of them")
            ids.append(token)
    for file in ("tokenizer_config.json", "special_tokens_map.json"):
        given = read(file).get("eos_token")
        text = given.get("content") if isinstance(given, dict) else given
        if text:
            ids.append(_token_id(read, text))
    valid_ids = [token for token in ids if token is not None and 0 <= token < vocab_size]
    return tuple(dict.fromkeys(valid_ids))


def _token_id(read: Callable[[str], Json], text: str) -> int | None:
    tokenizer = read("tokenizer.json")
    for token in tokenizer.get("added_tokens", ()):
        if token["content"] == text:
            return int(token["id"])
    for id, token in read("tokenizer_config.json").get("added_tokens_decoder", {}).items():
        if token["content"] == text:
            return int(id)
    vocabulary = tokenizer.get("model", {}).get("vocab", {})
    if isinstance(vocabulary, list):  # a unigram model lists each token with its score
        vocabulary = {token: id for id, (token, _) in enumerate(vocabulary)}
    found: int | None = vocabulary.get(text)
    return found
