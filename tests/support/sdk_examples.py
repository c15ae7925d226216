"""Makes JSON values from the openai and anthropic SDKs' own parameter types, so that a test needs no list of them."""

import json
import types
import typing
from collections import abc

import typing_extensions

_SCALARS = {bool: False, int: 1, float: 0.5}


def members(union):
    """Returns a union's dictionaries. The SDKs also take their replies' classes, which they send as the same JSON."""
    return [member for member in typing.get_args(union) if typing_extensions.is_typeddict(member)]


def examples(kind, field="", outer=()):
    """Returns values of a type, among which every field and every member of every union occurs, at any depth.

    A string spells its field's name and depth, as `stdout_2` does, so that a test can look for it in a prompt.
    """
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing_extensions.Required, typing_extensions.NotRequired, typing.Annotated):
        return examples(arguments[0], field, outer)
    if origin in (typing.Union, types.UnionType):
        return [value for member in arguments for value in examples(member, field, outer)]
    if origin in (typing.Literal, typing_extensions.Literal):
        return list(arguments)
    if origin in (list, abc.Iterable, abc.Sequence):
        return [[value] for value in examples(arguments[0], field, outer)]
    if origin is dict or kind is object:
        return [{}]
    if typing_extensions.is_typeddict(kind):
        return [] if kind in outer else _objects(kind, (*outer, kind))
    if kind is str:
        text = f"{field}_{len(outer)}"
        return [json.dumps({"argument": text}) if field == "arguments" else text]
    if kind is type(None):
        return [None]
    return [_SCALARS[kind]] if kind in _SCALARS else []  # the rest are files and replies' classes


def _objects(kind, outer):
    """The first has only the required fields, and each of the others varies one field."""
    hints = typing_extensions.get_type_hints(kind, include_extras=True)
    values = {name: examples(hint, name, outer) for name, hint in hints.items()}
    required = [name for name, hint in hints.items() if typing.get_origin(hint) is typing_extensions.Required]
    least = {name: values[name][0] for name in required}
    return [least, *(least | {name: value} for name in hints for value in values[name][name in least :])]


def strings(value, skipped=(), key=""):
    """Yields each string of a JSON value with its key, but for those under a key in `skipped`."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, list):
        for item in value:
            yield from strings(item, skipped, key)
    elif isinstance(value, dict):
        for name, item in value.items():
            if name not in skipped:
                yield from strings(item, skipped, name)
