"""Reads flags as they were written, on a command line or in a YAML file. Nothing here knows what they mean."""

import json
import re
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from kvbaton.refusals import InputError

_FLAG = re.compile(r"--?[A-Za-z]")  # so -1 is a value


class Setting(NamedTuple):
    name: str  # as a field is named; empty for a word that follows no flag
    values: list[str]
    where: str  # how a message names it


def normal_name(spelling: str) -> str:
    return spelling.strip().lstrip("-").replace("-", "_").lower()


def parse_json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise InputError(f"takes a JSON object, not {text!r}")
    return value


def split_list(text: str) -> list[str]:
    """Returns the items of a JSON list of strings, which is how vLLM writes a list. Any other text is one item."""
    try:
        items = json.loads(text)
    except ValueError:
        return [text]
    is_list = isinstance(items, list) and items and all(isinstance(item, str) for item in items)
    return items if is_list else [text]


def from_command_line(words: list[str], max_values: Callable[[str], float]) -> list[Setting]:
    """`max_values` says how many of the words after a flag may be its own. A switch has none, and is then true."""
    settings: list[Setting] = []
    room = 0.0
    for word in words:
        if _FLAG.match(word):
            spelling, has_value, value = word.partition("=")
            name = normal_name(spelling)
            room = 0 if has_value else max_values(name)
            settings.append(Setting(name, [value] if has_value else [] if room else ["true"], spelling))
        elif room:
            settings[-1].values.append(word)
            room -= 1
        else:
            settings.append(Setting("", [word], repr(word)))
    return settings


def from_file(path: str, json_flags: Container[str]) -> list[Setting]:
    """Values are not typed by YAML's rules, so `007` stays as written.

    The exception is a mapping given to one of `json_flags`, which becomes the JSON object that it spells.
    """
    import yaml

    settings: list[Setting] = []
    try:
        root = yaml.compose(Path(path).expanduser().read_bytes(), yaml.SafeLoader)
        if root is not None and not isinstance(root, yaml.MappingNode):
            raise InputError(f"{path} must hold lines of `flag: value`")
        for key, value in root.value if root else ():
            if value.id == "mapping" and normal_name(str(key.value)) in json_flags:
                mapping = yaml.safe_load(yaml.serialize(value))
                value = yaml.ScalarNode("tag:yaml.org,2002:str", json.dumps(mapping, default=str))
            settings += _from_line(path, key, value)
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None
    return settings


def _from_line(path: str, key: Any, value: Any) -> Iterator[Setting]:
    """A mapping's keys are joined to its name with a dot, as vLLM writes them on a command line."""
    pairs = [(str(key.value), key, value)]
    if value.id == "mapping":
        pairs = [(f"{key.value}.{inner.value}", inner, node) for inner, node in value.value]
    for spelling, named, node in pairs:
        if node.tag.endswith(":null"):
            continue
        items = node.value if node.id == "sequence" else [node]
        values = [item.value for item in items] if all(item.id == "scalar" for item in items) else []
        yield Setting(normal_name(spelling), values, f"{path}, line {named.start_mark.line + 1}: {spelling}")
