"""Reads the `engram_` keys of a config, and works out the hash functions and the token classes that follow."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import Any

import numpy as np
from tokenizers import Regex, Tokenizer, normalizers

from kvbaton.engine.models.layer_kinds import read_integer, read_layer_numbers
from kvbaton.engine.models.layers.engram import NgramHash
from kvbaton.refusals import InputError

CONFIG_KEYS = (
    "engram_layer_ids",
    "engram_num_embeddings",
    "engram_max_ngram_size",
    "engram_vocab_size",
    "engram_n_heads",
    "engram_head_dim",
    "engram_pad_token_id",
    "engram_compressed_vocab_size",
    # Only a GGUF file's config has these: each token's class, and all the multipliers and all the primes.
    "engram_token_classes",
    "engram_hashes",
)
_SEED_FACTOR = 10007


@dataclass(frozen=True, kw_only=True)
class EngramSettings:
    hashes: dict[int, NgramHash]  # by layer
    num_rows: dict[int, int]  # of each layer's table
    head_dim: int  # the width of a row
    pad_token_id: int  # stands before position 0
    num_classes: int
    token_classes: bytes = b""  # an int32 for each token. A model with dummy weights may have none
    has_joined_weights: bool = False  # the checkpoint has only the product of `q_weight` and `k_weight`

    def classes(self, vocab_size: int) -> np.ndarray:
        """Returns each token's class. An id that the tokenizer lacks gets the padding's, and so does index -1."""
        known = np.frombuffer(self.token_classes, np.int32)
        if not len(known):
            known = np.arange(vocab_size, dtype=np.int32) % self.num_classes
        padding = np.full(vocab_size + 1 - len(known), known[self.pad_token_id])
        return np.concatenate([known, padding]).astype(np.int64)


def read_engram(raw: dict[str, Any]) -> EngramSettings | None:
    """`raw` has been checked for the keys that V4 has too."""
    layers = read_layer_numbers(raw, "engram_layer_ids")
    if not layers:
        return None
    longest = read_integer(raw, "engram_max_ngram_size", 2, 16)
    num_heads = read_integer(raw, "engram_n_heads", 1, 64)
    num_classes = read_integer(raw, "engram_compressed_vocab_size", 1, raw["vocab_size"])
    primes = _primes_from(read_integer(raw, "engram_vocab_size", 2, 2**31))
    hashes = {
        layer: NgramHash(_multipliers(layer, longest, num_classes), tuple(islice(primes, (longest - 1) * num_heads)))
        for layer in layers
    }
    constants = [list(chain(*of_each_layer)) for of_each_layer in zip(*hashes.values(), strict=True)]
    if raw.get("engram_hashes", constants) != constants:
        raise InputError("Engram's multipliers or primes are not those that its sizes give")
    num_rows = raw.get("engram_num_embeddings")
    needed = [sum(each.primes) for each in hashes.values()]
    is_list = isinstance(num_rows, list) and [type(each) for each in num_rows] == [int] * len(layers)
    if not (is_list and all(map(int.__ge__, raw["engram_num_embeddings"], needed))):
        raise InputError(f"engram_num_embeddings is {num_rows!r}, but the heads' primes add up to {needed}")
    return EngramSettings(
        hashes=hashes,
        num_rows=dict(zip(layers, raw["engram_num_embeddings"], strict=True)),
        head_dim=read_integer(raw, "engram_head_dim", 1, 2**16),
        pad_token_id=read_integer(raw, "engram_pad_token_id", 0, raw["vocab_size"] - 1),
        num_classes=num_classes,
    )


def _primes_from(least: int) -> Iterator[int]:
    return (number for number in count(least) if all(number % each for each in range(2, math.isqrt(number) + 1)))


def _multipliers(layer: int, longest: int, num_classes: int) -> tuple[int, ...]:
    """They are odd, and so small that the product with a class fits int64."""
    bound = (2**63 - 1) // num_classes // 2
    halves = np.random.default_rng(_SEED_FACTOR * layer).integers(0, bound, longest, np.int64)
    return tuple(2 * half + 1 for half in halves.tolist())


def classify_tokens(tokenizer_json: bytes) -> list[int]:
    """Gives one class to the tokens that differ only in case, accents, compatible forms or white space.

    Classes are numbered in the order of their first tokens.
    """
    try:
        tokenizer = Tokenizer.from_buffer(tokenizer_json)
    except ValueError as error:
        raise InputError(f"tokenizer.json cannot be read: {error}") from None
    one_space = normalizers.Replace(Regex(r"[ \t\r\n]+"), " ")
    fold = normalizers.Sequence(
        [normalizers.NFKC(), normalizers.NFD(), normalizers.StripAccents(), normalizers.Lowercase(), one_space]
    )
    trim = normalizers.Strip()

    def spelling(token: int) -> str | None:
        text = tokenizer.decode([token], skip_special_tokens=False)
        if "\N{REPLACEMENT CHARACTER}" in text:  # the token is part of a character
            return tokenizer.id_to_token(token)
        folded = fold.normalize_str(text)
        return folded if folded == " " else trim.normalize_str(folded) or text

    classes: dict[str | None, int] = {}
    return [classes.setdefault(spelling(token), len(classes)) for token in range(tokenizer.get_vocab_size())]
