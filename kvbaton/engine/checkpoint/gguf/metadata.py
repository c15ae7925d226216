"""Looks up a GGUF file's metadata, and refuses a value of the wrong kind by its key."""

import math
from typing import Any, TypeVar

import numpy as np

from kvbaton.engine.checkpoint.gguf.header import Strings, as_written
from kvbaton.refusals import InputError

Value = TypeVar("Value", int, float, bool, str, Strings, np.ndarray)

_KIND_NAMES = {
    int: "a whole number",
    float: "a finite number",
    bool: "true or false",
    str: "a string",
    Strings: "a list of strings",
    np.ndarray: "a list of numbers",
}


class Metadata:
    """Has the keys that start with a prefix, and takes them without it."""

    def __init__(self, values: dict[str, Any], prefix: str = "") -> None:
        self._values = values
        self.prefix = prefix

    def under(self, name: str) -> "Metadata":
        return Metadata(self._values, f"{self.prefix}{name}.")

    def __contains__(self, key: str) -> bool:
        return self.prefix + key in self._values

    def get(self, key: str, kind: type[Value], default: Value | None = None) -> Value:
        """Without a default, the key must be there."""
        value: Any = self._values.get(self.prefix + key, default)
        if value is None:
            raise InputError(f"{self.prefix}{key} is missing")
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind or (isinstance(value, float) and not math.isfinite(value)):
            raise InputError(f"{self.prefix}{key} is not {_KIND_NAMES[kind]}")
        return value

    def for_each_layer(self, key: str, num_layers: int) -> list[Any]:
        """Returns a number for each layer. The file may have one number for them all."""
        if not isinstance(self._values.get(self.prefix + key), np.ndarray):
            return [self.get(key, float)] * num_layers
        numbers = self.get(key, np.ndarray)
        if len(numbers) < num_layers:
            raise InputError(f"{self.prefix}{key} must cover every layer")
        return [as_written(number) for number in numbers[:num_layers]]
