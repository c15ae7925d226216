"""A `Setting` is one flag as a user wrote it, whether on a command line, in a file, or as a keyword of `LLM`."""

import json
from typing import Any, NamedTuple

from kvbaton.refusals import InputError


class Setting(NamedTuple):
    name: str  # spelled as a field is, such as `page_size`
    values: list[Any]  # not checked yet
    where: str  # what an error calls the setting, such as "a.yaml, line 2: page-size"


def field_name(spelling: str) -> str:
    """Turns `--Page-Size` into `page_size`."""
    return spelling.strip().lstrip("-").replace("-", "_").lower()


def flag_name(name: str) -> str:
    """Turns `page_size` into `--page-size`."""
    return "--" + name.replace("_", "-")


def parse_json_object(value: Any) -> dict[str, Any]:
    """Takes a dict, or the JSON text of one."""
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        parsed = None
    if not isinstance(parsed, dict):
        raise InputError(f"takes a JSON object, not {value!r}")
    return parsed


def split_list(text: str) -> list[str]:
    """Returns the items of a JSON list of strings, which is how vLLM writes a list. Any other text is one item."""
    try:
        items = json.loads(text)
    except ValueError:
        return [text]
    is_list = isinstance(items, list) and items and all(isinstance(item, str) for item in items)
    return items if is_list else [text]
