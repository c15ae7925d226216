"""Reads the keys of a `config.json` that describe layers."""

from collections.abc import Collection
from itertools import pairwise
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


def read_layer_numbers(raw: dict[str, Any], key: str, may_be_empty: bool = True) -> tuple[int, ...]:
    """Reads a key that lists some of the layers. A missing key lists none."""
    numbers = raw.get(key, [])
    num_layers = raw["num_hidden_layers"]
    are_integers = isinstance(numbers, list) and all(type(each) is int for each in numbers)
    is_ascending = are_integers and all(low < high for low, high in pairwise([-1, *numbers, num_layers]))
    if not (is_ascending and (numbers or may_be_empty)):
        found = repr(numbers) if key in raw else "missing"
        raise InputError(f"{key} is {found}, and must be a list of layers below {num_layers}, in ascending order")
    return tuple(numbers)


def read_integer(raw: dict[str, Any], key: str, low: int, high: int) -> int:
    value = raw.get(key)
    if type(value) is not int or not low <= value <= high:
        found = "missing" if value is None else repr(value)
        raise InputError(f"{key} is {found}, and must be an integer from {low} to {high}")
    return value
