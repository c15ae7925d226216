"""Checks those limits of a schema that need no compiling. `grammar_probe` has the others."""

import json
from collections.abc import Collection
from itertools import groupby
from typing import Any

from kvbaton.refusals import InputError
from kvbaton.text.schemas.tree import Schema, required_names

MAX_SCHEMA_BYTES = 256 << 10
MAX_TOOLS_BYTES = 512 << 10
MAX_SCHEMA_DEPTH = 64
# In a row. A token mask takes time with the square of this, and a whole step waits for the mask.
MAX_OPTIONAL_PROPERTIES = 1024


def _size(schema: Schema) -> int:
    """Counts bytes of compact UTF-8, so that the size does not depend on how a client spells the schema."""
    return len(json.dumps(schema, ensure_ascii=False, separators=(",", ":")).encode())


def _longest_optional_run(node: Schema) -> int:
    """Counts consecutive optional properties. They come in the schema's order, so any of a run may be the next."""
    properties = node.get("properties")
    if not isinstance(properties, dict):
        return 0
    required = required_names(node) if isinstance(node.get("required"), list) else set()
    runs = groupby(properties, key=lambda name: name in required)
    return max((len(list(run)) for is_required, run in runs if not is_required), default=0)


def _nested_containers(node: dict[str, Any] | list[Any]) -> list[Any]:
    children = node.values() if isinstance(node, dict) else node
    return [child for child in children if isinstance(child, dict | list)]


def check_limits(schema: Schema) -> None:
    if _size(schema) > MAX_SCHEMA_BYTES:
        raise InputError(f"a schema may have at most {MAX_SCHEMA_BYTES} bytes")
    level: list[Any] = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        if any(_longest_optional_run(node) > MAX_OPTIONAL_PROPERTIES for node in level if isinstance(node, dict)):
            raise InputError(f"an object may have at most {MAX_OPTIONAL_PROPERTIES} optional properties in a row")
        level = [child for node in level for child in _nested_containers(node)]
    if level:
        raise InputError(f"a schema may be nested at most {MAX_SCHEMA_DEPTH} deep")


def check_tool_limits(schemas: Collection[Schema]) -> None:
    if sum(map(_size, schemas)) > MAX_TOOLS_BYTES:
        raise InputError(f"the tools' schemas may have at most {MAX_TOOLS_BYTES} bytes together")
    for schema in schemas:
        check_limits(schema)
