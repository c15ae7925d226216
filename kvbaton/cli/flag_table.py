"""Says which flags each server command takes, and checks their values. Each flag is a field of `ServerOptions`."""

import json
import math
import operator
import os
from contextlib import suppress
from dataclasses import Field, fields
from typing import Any, get_args, get_origin

from kvbaton.cli.batch_options import BatchOptions
from kvbaton.cli.settings import parse_json_object, split_list
from kvbaton.refusals import InputError
from kvbaton.server.options import ServerOptions

FIELDS = {field.name: field for field in fields(BatchOptions)}  # which has every command's flags
JSON_FLAGS = {name for name, field in FIELDS.items() if field.metadata.get("metavar") == "JSON"}

_SECRETS = ("api_key", "admin_api_key", "cluster_secret", "hicache_storage")
SECRET_VARIABLES = {name: f"KVBATON_{name.upper()}" for name in _SECRETS}

_ENGINE = ("model", "weights", "compute", "parallel", "memory", "scheduling", "speculation", "transfer")
# The groups of flags that each command takes. Each is a section of the command's `--help`.
GROUPS = {
    "serve": ("network", "workers", *_ENGINE, "api", "sizing", "tracing"),
    "worker": ("role", "cluster", "network", *_ENGINE, "hosts", "sizing", "probes", "tracing"),
    "router": ("cluster", "network", "api", "start", "tracing"),
    "bootstrap": ("network", "state", "probes"),
    "run-batch": ("batch", "network", "workers", *_ENGINE, "api", "tracing"),
}

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_MAX_NUMBER = 2**40  # for a flag that states no upper limit


def options_class(command: str) -> type[ServerOptions]:
    return BatchOptions if command == "run-batch" else ServerOptions


def fields_of(command: str) -> list[Field[Any]]:
    found = []
    for group in GROUPS[command]:
        found += [field for field in fields(options_class(command)) if field.metadata["group"] == group]
    return found


def value_type(field: Field[Any]) -> Any:
    """Returns the type of one value, such as `int` for both `int` and `int | None`."""
    arguments = get_args(field.type)
    return arguments[0] if arguments else field.type


def takes_list(field: Field[Any]) -> bool:
    return get_origin(field.type) is tuple


def checked_value(field: Field[Any], values: list[Any]) -> Any:
    """Returns what the field should hold. Each of `values` is a text, or a Python value that was given to `LLM`.

    The checks are not argparse's `type=` and `choices=`, because argparse stops at the first bad value, and never sees
    a config file, the environment or a keyword.
    """
    if takes_list(field):
        return _checked_list(field, values)
    if len(values) != 1:
        raise InputError("takes one value")
    return _checked_item(field, values[0])


def _checked_list(field: Field[Any], values: list[Any]) -> tuple[Any, ...]:
    items = []
    for text in map(str, values):
        if text != "[]":
            items += split_list(text)
    if not items and field.name == "api_key":  # an empty list must not leave the API open
        raise InputError("takes at least one key")
    return tuple(_checked_item(field, item) for item in items)


def _checked_item(field: Field[Any], value: Any) -> Any:
    if value_type(field) is bool:
        return _checked_boolean(value)
    if "choices" in field.metadata:
        return _checked_choice(field, value)
    if value_type(field) is str:
        return _checked_text(field, value)
    return _checked_number(field, value)


def _checked_boolean(value: Any) -> bool:
    word = str(value).lower()
    if word not in _BOOLEANS:
        raise InputError(f"takes true or false, not {value!r}")
    return _BOOLEANS[word]


def _checked_choice(field: Field[Any], value: Any) -> str:
    choices = field.metadata["choices"]
    word = str(value).lower()
    choice = field.metadata.get("aliases", {}).get(word, word)
    if choice not in choices:
        raise InputError(f"takes one of {', '.join(choices)}, not {value!r}")
    return choice


def _checked_text(field: Field[Any], value: Any) -> str:
    if value == "":
        raise InputError("is empty")
    if field.name in JSON_FLAGS:
        mapping = parse_json_object(value)
        return value if isinstance(value, str) else json.dumps(mapping)
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def _checked_number(field: Field[Any], value: Any) -> float:
    kind = value_type(field)
    low = field.metadata.get("low", -math.inf)
    high = field.metadata.get("high", _MAX_NUMBER)
    # `int` would round a Python float down, whereas `operator.index` refuses it.
    convert = operator.index if kind is int and not isinstance(value, str) else kind
    with suppress(TypeError, ValueError):
        number = convert(value)
        if low <= number <= high and not isinstance(value, bool):
            return number
    noun = "whole number" if kind is int else "number"
    limits = f"from {low} to {high}" if "high" in field.metadata else f"of at least {low}"
    raise InputError(f"takes a {noun} {limits}, not {value!r}")
