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


def named(node: Schema, keyword: str) -> dict[str, Any]:
    """Such as its `properties`."""
    schemas = node.get(keyword)
    return schemas if isinstance(schemas, dict) else {}


def listed(node: Schema, keyword: str) -> list[Any]:
    """A keyword's list, or its one value as a list."""
    value = node.get(keyword, [])
    return value if isinstance(value, list) else [value]


def resolve(root: Schema, reference: Any) -> Any:
    """What a `$ref` such as `#/$defs/name` points to. None for any other kind."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    target: Any = root
    for step in reference.split("/")[1:]:
        step = unquote(step).replace("~1", "/").replace("~0", "~")
        if isinstance(target, list):
            target = target[int(step)] if step.isdecimal() and len(step) < 9 and int(step) < len(target) else None
        else:
            target = target.get(step) if isinstance(target, dict) else None
    return target


def _reachable(starts: Iterable[Any], neighbours: Callable[[Schema], Iterable[Any]]) -> Iterator[Schema]:
    waiting, seen = list(starts), set()
    while waiting:
        node = waiting.pop()
        if isinstance(node, dict) and id(node) not in seen:
            seen.add(id(node))
            yield node
            waiting += neighbours(node)


def walk(schema: Any) -> Iterator[Schema]:
    """It and every schema that is written inside it."""

    def children(node: Schema) -> Iterator[Any]:
        for keyword in (*_IN_PLACE, *_NESTED):
            yield from listed(node, keyword)
        for keyword in _BY_NAME:
            yield from named(node, keyword).values()

    return _reachable([schema], children)


def _direct_parts(root: Schema, node: Schema) -> list[Any]:
    return [resolve(root, node.get("$ref")), *(part for keyword in _IN_PLACE for part in listed(node, keyword))]


def with_parts(root: Schema, nodes: Iterable[Schema]) -> Iterator[Schema]:
    """These, and all that they are combined from."""
    return _reachable(nodes, lambda node: _direct_parts(root, node))


def required_names(node: Schema) -> set[str]:
    return {name for name in listed(node, "required") if isinstance(name, str)}


def close_objects(schema: Schema) -> None:
    """An object that lists its properties gets no others, unless it says so. Small models invent keys without end.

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
    """Generators give every int64 its type's range, which says nothing and does not compile."""
    for node in walk(schema):
        for keyword in _BOUNDS:
            if isinstance(node.get(keyword), int | float) and abs(node[keyword]) > _MAX_BOUND:
                del node[keyword]


def standalone(root: Schema, part: Schema) -> Schema:
    """A copy of a part of `root`, with copies of just what it refers to as its own `$defs`."""
    result = deepcopy(part)
    names: dict[str, str] = {}
    definitions: dict[str, Any] = {}
    waiting = [result]
    while waiting:
        for node in walk(waiting.pop()):
            if (target := resolve(root, node.get("$ref"))) is None:
                continue
            name = names.setdefault(node["$ref"], f"d{len(names)}")
            node["$ref"] = f"#/$defs/{name}"
            if name not in definitions:
                definitions[name] = deepcopy(target)
                waiting.append(definitions[name])
    return result | {"$defs": definitions} if definitions else result
