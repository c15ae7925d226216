"""Reads the keys of a `config.json` that have an entry for each layer."""

from collections.abc import Collection
from typing import Any, TypeVar

from kvbaton.refusals import InputError

Kind = TypeVar("Kind")


def read_layer_kinds(
    raw: dict[str, Any],
    key: str,
    allowed: Collection[Kind],
    num_layers: int,
) -> list[Kind]:
    """Returns the first `num_layers` entries. Some configs have more, which describe a drafter."""
    given = raw[key]
    if not isinstance(given, list | tuple | str) or len(given) < num_layers:
        raise InputError(f"{key} must cover every layer")
    kinds: list[Any] = list(given[:num_layers])
    choices = list(allowed)  # a bad entry may be unhashable
    for kind in kinds:
        if kind not in choices:
            raise InputError(f"{key} has {kind!r}, not one of {', '.join(map(str, choices))}")
    return kinds


def read_optional_layer_kinds(
    raw: dict[str, Any],
    key: str,
    allowed: Collection[Kind],
    num_layers: int,
) -> list[Kind]:
    """Returns an empty list if the key is missing or empty."""
    if raw.get(key) in (None, [], (), ""):
        return []
    return read_layer_kinds(raw, key, allowed, num_layers)
