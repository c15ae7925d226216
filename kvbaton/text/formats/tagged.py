"""GLM, Kimi K3 and DeepSeek's newer models write a tag for each argument, in which a string has no quotes."""

import re
from abc import abstractmethod
from typing import NamedTuple

from kvbaton.text.formats.calls import CallFormat, CallSink, Tool, json_arguments_rule, read_json_arguments, read_name
from kvbaton.text.grammars import GAP, Lark
from kvbaton.text.parsing.json_values import BareValue, read_json, to_json
from kvbaton.text.parsing.reader import Emit, MalformedError, Reader, Wait
from kvbaton.text.schemas.tree import Schema, named, required_names, resolve, standalone, walk
from kvbaton.text.schemas.values import ALL_TYPES, Values, quoted

_KEY = r'[^\s"<>]+( [^\s"<>]+)*'  # what a tag can hold and give back unchanged
# The keywords that put a condition on an object as a whole.
_OBJECT_CONDITIONS = frozenset(
    (
        *("$ref", "allOf", "anyOf", "oneOf", "not", "if", "enum", "const", "patternProperties", "propertyNames"),
        *("minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas"),
        "unevaluatedProperties",
    )
)


class ValueSyntax(NamedTuple):
    """Says how the parser reads one argument's value."""

    json_types: frozenset[str]  # the value is JSON if it parses as one of these
    may_be_text: bool  # whether it may be a string without quotes


class TaggedCalls(CallFormat):
    """A call is its name, `name_close`, and then for each argument

    key_open KEY key_close (one of value_openings) VALUE value_close

    Models sometimes write one JSON object in place of all those tags, and that is read too.
    """

    name_close: str
    key_open: str
    key_close: str
    value_openings: tuple[str, ...]
    value_close: str
    json_open = ""  # some formats have tags for that one JSON object
    json_close = ""

    def write_key(self, key: str) -> str:
        return key

    def parse_key(self, written: str) -> str:
        return written

    def value_syntax(self, values: Values, opening: str) -> ValueSyntax:
        """Says how to read the value after `opening`. Where an opening does not give the type, the schema decides."""
        may_be_text = "string" in values.types
        if not may_be_text or values.types == ALL_TYPES:
            return ValueSyntax(ALL_TYPES, may_be_text)
        return ValueSyntax(values.json_types, may_be_text=True)

    def declared_syntax(self, values: Values, is_text: bool) -> ValueSyntax:
        """The model says whether a value is a string, and is believed unless the schema rules that out."""
        if "string" not in values.types:
            return ValueSyntax(ALL_TYPES, may_be_text=False)
        if is_text:
            return ValueSyntax(frozenset(), may_be_text=True)
        return ValueSyntax(values.types, may_be_text=values.types.isdisjoint({"array", "object"}))

    @abstractmethod
    def value_rule(self, lark: Lark, values: Values, json_rule: str | None) -> str:
        """Returns the grammar from a value's opening to its close. `json_rule` matches `values.json_types`, if any."""

    def read_head(self, reader: Reader) -> Wait[str]:
        """Reads what comes before a call's arguments, and returns the tool's name."""
        name = yield from read_name(reader)
        if self.name_close:
            yield from reader.expect(self.name_close)
        elif not (yield from reader.peek(self.key_open, self.call_close, "{")):
            raise MalformedError
        return name

    def head_rule(self, lark: Lark, tool: Tool) -> str:
        """Returns the grammar of what `read_head` reads."""
        return lark.literal(tool.name + self.name_close)

    def read_call(self, reader: Reader, sink: CallSink) -> Wait[None]:
        tool = sink.begin_call((yield from self.read_head(reader)))
        has_json_tags = self.json_open and (yield from reader.take(self.json_open))
        if has_json_tags or (yield from reader.peek("{")):
            yield from read_json_arguments(reader, sink)
            if has_json_tags:
                yield from reader.expect(self.json_close)
            yield from reader.expect(self.call_close)
            return
        sink.write_arguments("{")
        separator = ""
        while (yield from reader.expect(self.key_open, self.call_close)) == self.key_open:
            key = yield from self._read_key(reader)
            sink.write_arguments(f"{separator}{to_json(key)}: ")
            yield from self._read_value(reader, tool.parameters[key], sink.write_arguments)
            separator = ", "
        sink.write_arguments("}")

    def _read_key(self, reader: Reader) -> Wait[str]:
        pieces: list[str] = []
        yield from reader.until((self.key_close, self.call_close), pieces.append)
        yield from reader.expect(self.key_close)
        return self.parse_key("".join(pieces).strip())

    def _read_value(self, reader: Reader, values: Values, emit: Emit) -> Wait[None]:
        opening = yield from reader.expect(*self.value_openings)
        syntax = self.value_syntax(values, opening)
        if not syntax.may_be_text and (yield from reader.peek("[", "{")):
            yield from read_json(reader, emit)
            yield from reader.expect(self.value_close)
            return
        value = BareValue(syntax.json_types, emit)
        while (yield from reader.until([self.value_close], value.add)):
            if (yield from self._value_ends(reader)):
                break
            value.add(reader.skip_past(self.value_close))
        yield from reader.expect(self.value_close)
        value.close()

    def _value_ends(self, reader: Reader) -> Wait[bool]:
        """Nothing is escaped in a value, so a closing tag is data unless the call goes on from it."""
        follows = (self.key_open, self.call_close)
        found = yield from reader.peek(*follows, after=self.value_close)
        return bool(found) or reader.is_truncated_in(*follows, after=self.value_close)

    def call_rule(self, lark: Lark, tool: Tool) -> str:
        """Asks for tags, or for one JSON object if the schema has a condition that only JSON's grammar can enforce."""
        if _is_list_of_properties(tool.schema):
            arguments = self._tags_rule(lark, tool)
        else:
            arguments = f"{GAP} {lark.literal(self.json_open)} {json_arguments_rule(lark, tool)}"
            arguments += f" {lark.literal(self.json_close)}"
        return f"{self.head_rule(lark, tool)} {arguments} {GAP} {lark.literal(self.call_close)}"

    def _tags_rule(self, lark: Lark, tool: Tool) -> str:
        properties = named(tool.schema, "properties")
        required = required_names(tool.schema)
        rules = []
        for key, schema in properties.items():
            tag = lark.literal(self.key_open + self.write_key(key) + self.key_close)
            value = self._typed_value_rule(lark, tool, tool.parameters[key], schema)
            rule = lark.rule(f"{GAP} {tag} {value}")
            rules.append(rule if key in required else f"{rule}?")
        others = tool.schema.get("additionalProperties", True)
        if others is not False:
            declared = " | ".join(quoted(self.write_key(key)) for key in properties)
            not_declared = f" & ~({declared})" if properties else ""
            tag = lark.between(self.key_open, f"/{_KEY}/{not_declared}", self.key_close)
            value = self._typed_value_rule(lark, tool, tool.parameters.others, others)
            rules.append(f"({GAP} {tag} {value})*")
        return " ".join(rules)

    def _typed_value_rule(self, lark: Lark, tool: Tool, values: Values, schema: Schema | bool) -> str:
        json_rule = None
        if values.json_types or not values.takes_bare_text:
            json_rule = lark.json(_json_schema(tool.schema, values, schema), lenient=not tool.strict)
        return lark.rule(self.value_rule(lark, values, json_rule))


def _json_schema(root: Schema, values: Values, schema: Schema | bool) -> Schema:
    """Returns the schema of those of a parameter's values that are not bare text.

    Its description, title and default are left out, so that parameters of one kind share a rule.
    """
    given = schema if isinstance(schema, dict) else {}
    part = {keyword: value for keyword, value in given.items() if keyword not in ("description", "title", "default")}
    if values.takes_bare_text and values.types != ALL_TYPES:
        null = [{"type": "null"}] if "null" in values.types else []
        part = {"anyOf": [{"type": sorted(values.json_types), "allOf": [part]}, *null]}
    return standalone(root, part)


def _is_list_of_properties(schema: Schema) -> bool:
    properties = named(schema, "properties")
    return (
        schema.get("type", "object") == "object"
        and not _OBJECT_CONDITIONS & schema.keys()
        and required_names(schema) <= properties.keys()
        and all(re.fullmatch(_KEY, key) and value is not False for key, value in properties.items())
        and all(resolve(schema, node["$ref"]) is not None for node in walk(schema) if "$ref" in node)
    )
