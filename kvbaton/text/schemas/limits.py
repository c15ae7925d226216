"""The limits that can be checked without compiling. `grammar_probe` has the others."""

import json
from collections.abc import Collection
from itertools import groupby
from typing import Any

from kvbaton.refusals import InputError
from kvbaton.text.schemas.tree import Schema

MAX_SCHEMA_BYTES = 256 << 10
MAX_TOOLS_BYTES = 512 << 10
MAX_SCHEMA_DEPTH = 64
MAX_OPTIONAL_PROPERTIES = 1024  # in a row. A mask takes time with the square of this, and a whole step waits for it.


def _size(schema: Schema) -> int:
    """As compact UTF-8, so that it does not depend on how a client spells it."""
    return len(json.dumps(schema, ensure_ascii=False, separators=(",", ":")).encode())


def _longest_optional_run(node: Schema) -> int:
    """Properties come in their schema's order, so any of such a run may be the next."""
    properties, required = node.get("properties"), node.get("required")
    if not isinstance(properties, dict):
        return 0
    names = {name for name in required if isinstance(name, str)} if isinstance(required, list) else set()
    runs = groupby(properties, key=names.__contains__)
    return max((len(list(run)) for is_required, run in runs if not is_required), default=0)


def check_limits(schema: Schema) -> None:
    if _size(schema) > MAX_SCHEMA_BYTES:
        raise InputError(f"a schema may have at most {MAX_SCHEMA_BYTES} bytes")
    level: list[Any] = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        if any(_longest_optional_run(node) > MAX_OPTIONAL_PROPERTIES for node in level if isinstance(node, dict)):
            raise InputError(f"an object may have at most {MAX_OPTIONAL_PROPERTIES} optional properties in a row")
        level = [
            child
            for node in level
            for child in (node.values() if isinstance(node, dict) else node)
            if isinstance(child, dict | list)
        ]
    if level:
        raise InputError(f"a schema may be nested at most {MAX_SCHEMA_DEPTH} deep")


def check_tool_limits(schemas: Collection[Schema]) -> None:
    if sum(map(_size, schemas)) > MAX_TOOLS_BYTES:
        raise InputError(f"the tools' schemas may have at most {MAX_TOOLS_BYTES} bytes together")
    for schema in schemas:
        check_limits(schema)
