"""Works out what values a tool's parameters may hold, through `anyOf`, `$ref` and every other combinator.

GLM and DeepSeek write strings without quotes, so only the schema tells `42` from "42", and a grammar cannot leave
those strings to llguidance's JSON.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from llguidance import regex_to_lark

from kvbaton.text.schemas.tree import Schema, listed, named, required_names, resolve, with_parts

ANY_TEXT = "/(?s:.*)/"
ALL_TYPES = frozenset(("string", "integer", "number", "boolean", "null", "array", "object"))

_TYPE_BY_CLASS = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
_ENFORCED_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_INNER_ANCHOR = re.compile(r"\$|(?<!\[)\^|\\[Az]")
_MAX_DEPTH = 64  # counting through `$ref`
_MAX_TEXT_CHARS = 64 << 10  # shared references could double a terminal's length at each level


def json_type(value: Any) -> str:
    return _TYPE_BY_CLASS.get(type(value), "null")


def quoted(text: str) -> str:
    """Returns the text as a Lark literal."""
    return json.dumps(text, ensure_ascii=False)


class Values(NamedTuple):
    """Describes the values that one parameter may hold. *Bare text* is a string that is written without quotes."""

    types: frozenset[str] = ALL_TYPES  # "number" comes with "integer"
    text: str | None = ANY_TEXT  # a Lark terminal for the strings; None if only JSON's grammar can enforce them

    @property
    def takes_bare_text(self) -> bool:
        return "string" in self.types and self.text is not None

    @property
    def json_types(self) -> frozenset[str]:
        """Returns the types that are written as JSON. Strings are among them if they cannot be enforced bare."""
        return self.types - {"string"} if self.takes_bare_text else self.types


def _join(operator: str, texts: list[str | None]) -> str | None:
    """Combines terminals with a Lark operator. Returns None if any is None, or if the result would be too long."""
    known = [text for text in texts if text is not None]
    if len(known) < len(texts) or sum(map(len, known)) > _MAX_TEXT_CHARS:
        return None
    if not known:
        return ANY_TEXT
    return known[0] if len(known) == 1 else f"({operator.join(known)})"


def _all_of(parts: list[Values]) -> Values:
    types = ALL_TYPES.intersection(*(part.types for part in parts))
    return Values(types, _join(" & ", [part.text for part in parts if part.text != ANY_TEXT]))


def _any_of(parts: list[Values]) -> Values:
    types = frozenset[str]().union(*(part.types for part in parts))
    texts = [part.text for part in parts if "string" in part.types]
    return Values(types, ANY_TEXT if ANY_TEXT in texts else _join(" | ", texts))


def _constant(value: Any) -> Values:
    return Values(frozenset([json_type(value)]), quoted(value) if isinstance(value, str) else ANY_TEXT)


def _pattern_text(pattern: Any) -> str | None:
    """Turns a schema's pattern, which may match anywhere in a string, into a terminal, which matches the whole."""
    if not isinstance(pattern, str):
        return None
    inner = pattern.removeprefix("^").removesuffix("$")
    if _INNER_ANCHOR.search(inner) or inner.endswith("\\") or inner.startswith("(?"):
        return None
    before = "" if pattern.startswith("^") else "(?s:.*)"
    after = "" if pattern.endswith("$") else "(?s:.*)"
    return f"/(?:{regex_to_lark(before + inner + after, 'dw')})/"


def _lists_every_name(schema: Schema) -> bool:
    """Says whether an object has a list of properties, and nothing that invites others."""
    if "patternProperties" in schema or len(list(with_parts(schema, [schema]))) > 1:
        return False
    if "additionalProperties" in schema:
        return schema["additionalProperties"] is False
    return "properties" in schema


class Parameters:
    """Has the `Values` of each of a tool's parameters, by name.

    They are all worked out at the start, in time that is linear in the schema, so that the parser only looks them up.
    `needs_own_names` says that a call whose only key is outside `names` cannot be what the tool wants.
    """

    def __init__(self, schema: Schema, strict: bool = False) -> None:
        self._root = schema
        self._strict = strict
        self._known: dict[int, Values] = {}  # by the node's id
        declared: dict[str, list[Any]] = defaultdict(list)
        others: list[Any] = []
        for node in with_parts(schema, [schema]):
            for key, value in named(node, "properties").items():
                declared[key].append(value)
            others += [node.get("additionalProperties"), *named(node, "patternProperties").values()]
        self._declared = {key: self._merged(nodes) for key, nodes in declared.items()}
        self.others = self._merged(others)
        self.names = declared.keys() | required_names(schema)
        self.needs_own_names = bool(required_names(schema)) or _lists_every_name(schema)

    def __getitem__(self, key: str) -> Values:
        return self._declared.get(key, self.others)

    def _merged(self, nodes: list[Any]) -> Values:
        """Merges the branches that declare one key. A branch that says nothing about the value is left out."""
        found = [self._values(node, depth=0) for node in nodes if isinstance(node, dict)]
        limited = [values for values in found if values != Values()]
        return _any_of(limited) if limited else Values()

    def _values(self, node: Any, depth: int) -> Values:
        if not isinstance(node, dict):
            return Values(frozenset()) if node is False else Values()
        if depth > _MAX_DEPTH:
            return Values(text=None)
        if id(node) not in self._known:
            self._known[id(node)] = Values(text=None)  # what a reference back to here finds
            values = _all_of([*self._own_limits(node), *self._combined_limits(node, depth + 1)])
            if node.get("nullable") is True:  # OpenAPI's spelling
                values = values._replace(types=values.types | {"null"})
            self._known[id(node)] = values
        return self._known[id(node)]

    def _own_limits(self, node: Schema) -> Iterator[Values]:
        types = ALL_TYPES.intersection(kind for kind in listed(node, "type") if isinstance(kind, str))
        if "number" in types:
            types |= {"integer"}
        if types:
            yield Values(types)
        if "const" in node:
            yield _constant(node["const"])
        if "enum" in node:
            yield _any_of([_constant(value) for value in listed(node, "enum")])
        if "minLength" in node or "maxLength" in node:
            low = node.get("minLength", 0)
            high = node.get("maxLength", "")
            are_counts = re.fullmatch("[0-9]{1,6},[0-9]{0,6}", f"{low},{high}")
            yield Values(text=f"/(?s:.{{{low},{high}}})/" if are_counts else None)
        if "pattern" in node:
            yield Values(text=_pattern_text(node["pattern"]))
        enforces_format = "format" in node and (self._strict or node["format"] in _ENFORCED_FORMATS)
        if enforces_format or "not" in node:
            yield Values(text=None)

    def _combined_limits(self, node: Schema, depth: int) -> Iterator[Values]:
        if "$ref" in node:
            yield self._values(resolve(self._root, node["$ref"]), depth)
        for part in listed(node, "allOf"):
            yield self._values(part, depth)
        for keyword in ("anyOf", "oneOf"):
            if keyword in node:
                yield _any_of([self._values(part, depth) for part in listed(node, keyword)])
        if "if" in node:
            branches = [self._values(node.get(branch), depth) for branch in ("then", "else")]
            yield Values(_any_of(branches).types, text=None)
