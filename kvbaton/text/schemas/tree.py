"""Walks and rewrites schemas."""

from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

_IN_PLACE = ("allOf", "anyOf", "oneOf", "then", "else")  # their schemas describe the same value as their parent
_NESTED = ("items", "prefixItems", "additionalItems", "additionalProperties", "contains", "not", "if")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_MAX_BOUND = 2**53  # llguidance keeps bounds as doubles
_MAX_INDEX_DIGITS = 8  # `int` raises for a very long number


def named(node: Schema, keyword: str) -> dict[str, Any]:
    """Returns the schemas that a keyword such as `properties` has, by name."""
    schemas = node.get(keyword)
    return schemas if isinstance(schemas, dict) else {}


def listed(node: Schema, keyword: str) -> list[Any]:
    """Returns a keyword's list, or its one value as a list."""
    value = node.get(keyword, [])
    return value if isinstance(value, list) else [value]


def resolve(root: Schema, reference: Any) -> Any:
    """Returns what a `$ref` such as `#/$defs/name` points to, or None for any other kind of reference."""
    if not isinstance(reference, str):
        return None
    document, *steps = reference.split("/")
    if document != "#":
        return None
    target: Any = root
    for step in steps:
        target = _child(target, unquote(step).replace("~1", "/").replace("~0", "~"))
    return target


def _child(parent: Any, key: str) -> Any:
    if isinstance(parent, dict):
        return parent.get(key)
    is_index = key.isdecimal() and len(key) <= _MAX_INDEX_DIGITS
    if isinstance(parent, list) and is_index and int(key) < len(parent):
        return parent[int(key)]
    return None


def _reachable(starts: Iterable[Any], neighbours: Callable[[Schema], Iterable[Any]]) -> Iterator[Schema]:
    waiting = list(starts)
    seen = set()
    while waiting:
        node = waiting.pop()
        if isinstance(node, dict) and id(node) not in seen:
            seen.add(id(node))
            yield node
            waiting += neighbours(node)


def walk(schema: Any) -> Iterator[Schema]:
    """Yields the schema, and every schema that is written inside it."""

    def children(node: Schema) -> Iterator[Any]:
        for keyword in (*_IN_PLACE, *_NESTED):
            yield from listed(node, keyword)
        for keyword in _BY_NAME:
            yield from named(node, keyword).values()

    return _reachable([schema], children)


def _direct_parts(root: Schema, node: Schema) -> list[Any]:
    parts = [resolve(root, node.get("$ref"))]
    for keyword in _IN_PLACE:
        parts += listed(node, keyword)
    return parts


def with_parts(root: Schema, nodes: Iterable[Schema]) -> Iterator[Schema]:
    """Yields the nodes, and all the schemas that they are combined from, by `$ref`, `allOf` and the like."""
    return _reachable(nodes, lambda node: _direct_parts(root, node))


def required_names(node: Schema) -> set[str]:
    return {name for name in listed(node, "required") if isinstance(name, str)}


def close_objects(schema: Schema) -> None:
    """Forbids other keys in an object that lists its properties, unless it allows them. Small models invent keys.

    The parts of an object that is put together from several stay open, or each would forbid the others' properties.
    """

    def is_put_together(node: Schema) -> bool:
        num_pieces = len(listed(node, "allOf")) + sum(key in node for key in ("$ref", "anyOf", "oneOf", "then"))
        return num_pieces + ("properties" in node) > 1

    left_open = {id(node) for node in with_parts(schema, filter(is_put_together, walk(schema)))}
    for node in walk(schema):
        has_others = "patternProperties" in node or "unevaluatedProperties" in node
        lists_all = "properties" in node and required_names(node) <= named(node, "properties").keys()
        if lists_all and not has_others and id(node) not in left_open:
            node.setdefault("additionalProperties", False)


def drop_huge_bounds(schema: Schema) -> None:
    """Removes bounds such as an int64's range. Schema generators add those, and llguidance cannot compile them."""
    for node in walk(schema):
        for keyword in _BOUNDS:
            if isinstance(node.get(keyword), int | float) and abs(node[keyword]) > _MAX_BOUND:
                del node[keyword]


def standalone(root: Schema, part: Schema) -> Schema:
    """Returns a copy of a part of `root`, whose own `$defs` have copies of just what the part refers to."""
    result = deepcopy(part)
    names: dict[str, str] = {}
    definitions: dict[str, Any] = {}
    waiting = [result]
    while waiting:
        for node in walk(waiting.pop()):
            target = resolve(root, node.get("$ref"))
            if target is None:
                continue
            name = names.setdefault(node["$ref"], f"d{len(names)}")
            node["$ref"] = f"#/$defs/{name}"
            if name not in definitions:
                definitions[name] = deepcopy(target)
                waiting.append(definitions[name])
    return result | {"$defs": definitions} if definitions else result
