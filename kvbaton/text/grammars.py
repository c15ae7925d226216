"""Writes llguidance grammars, in its dialect of Lark. `grammar_probe` tries them out."""

import json
from itertools import groupby
from typing import NamedTuple

from llguidance import LLMatcher, regex_to_lark

from kvbaton.refusals import InputError
from kvbaton.text.gbnf import gbnf_to_lark, is_gbnf
from kvbaton.text.markup import Markup
from kvbaton.text.schemas.limits import MAX_SCHEMA_BYTES, check_limits
from kvbaton.text.schemas.tree import Schema
from kvbaton.text.schemas.values import ANY_TEXT, quoted

MAX_GRAMMAR_CHARS = 4 << 20  # where each parameter has a rule of its own, each repeats the definitions that it uses

# The white space that may stand between two tags. Free white space lets a model ramble for ever, and costs tokens.
GAP = r"/\n{1,2}/?"
_COMPACT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def _json(schema: Schema, lenient: bool) -> str:
    options = _COMPACT | {"lenient": True} if lenient else _COMPACT
    return f"%json {json.dumps(schema | {'x-guidance': options})}"


def json_rule(schema: Schema) -> str:
    check_limits(schema)
    return _json(schema, lenient=False)


def regex_rule(regex: str) -> str:
    return _within_limit(f"/(?:{regex_to_lark(regex)})/")


def choice_rule(choices: list[str]) -> str:
    return _within_limit(" | ".join(map(quoted, choices)))


def grammar_rule(grammar: str) -> str:
    """Nests a client's grammar, in Lark or GBNF, so that its names and its `%ignore` apply to nothing around it."""
    _within_limit(grammar)
    lark = gbnf_to_lark(grammar) if is_gbnf(grammar) else grammar
    return f"%lark {{ {lark}\n}}"


def _within_limit(rule: str) -> str:
    if len(rule.encode()) > MAX_SCHEMA_BYTES:
        raise InputError(f"may have at most {MAX_SCHEMA_BYTES} bytes")
    return rule


class _Definition(NamedTuple):
    prefix: str  # of its name: Lark reads a name in capitals as a terminal, and any other as a rule
    body: str
    is_lazy: bool = False  # a lazy rule ends at its first match


class Lark:
    """Builds a grammar. Each method but `grammar` returns a Lark expression, for use in further rules.

    llguidance's lexer is greedy and never goes back. So no literal may begin with a line break, which `GAP` would take,
    and free text must be one terminal with the characters that end it.
    """

    def __init__(self, markup: Markup) -> None:
        self.markup = markup
        self._names: dict[_Definition, str] = {}
        self._num_chars = 0

    def rule(self, body: str) -> str:
        return self._define(_Definition("rule", body))

    def json(self, schema: Schema, lenient: bool) -> str:
        """`lenient` ignores the keywords that llguidance cannot enforce, and takes `oneOf` for `anyOf`."""
        return self.rule(_json(schema, lenient))

    def literal(self, text: str) -> str:
        return self._sequence(self.markup.with_symbols(text))

    def optional(self, marker: str) -> str:
        """Matches the marker or nothing. A format that lacks a marker has it empty."""
        return f"({self.literal(marker)})?" if marker else ""

    def between(self, before: str, text: str, after: str) -> str:
        """Matches the terminal `text` between two markers.

        The markers' plain characters next to `text` become one terminal with it. Their tokens cannot be part of a
        terminal, so they stay outside.
        """
        before = self.markup.with_symbols(before)
        after = self.markup.with_symbols(after)
        symbols = self.markup.id_by_symbol
        start = max((index + 1 for index, char in enumerate(before) if char in symbols), default=0)
        end = min((index for index, char in enumerate(after) if char in symbols), default=len(after))
        ends_at_token = end < len(after)
        if not ends_at_token and text != ANY_TEXT:
            text = f"{text} & ~({ANY_TEXT} {quoted(after)} {ANY_TEXT})"  # the text may not contain its closing marker
        terminal = f"{self._sequence(before[start:])} ({text}) {self._sequence(after[:end])}"
        middle = self._define(_Definition("TEXT", terminal))
        if not ends_at_token:
            middle = self._define(_Definition("rule", middle, is_lazy=True))
        return f"{self._sequence(before[:start])} {middle} {self._sequence(after[end:])}"

    def grammar(self, start: str) -> str:
        lines = [f"start: {start}"]
        for definition, name in self._names.items():
            attribute = "[lazy]" if definition.is_lazy else ""
            lines.append(f"{name}{attribute}: {definition.body}")
        return LLMatcher.grammar_from_lark("\n".join(lines))

    def _sequence(self, marker: str) -> str:
        """Writes each symbol of a marker as its token's id, and the characters between them as literals."""
        ids = self.markup.id_by_symbol
        pieces = []
        for are_symbols, run in groupby(marker, key=lambda char: char in ids):
            if are_symbols:
                pieces += [f"<[{ids[symbol]}]>" for symbol in run]
            else:
                pieces.append(quoted("".join(run)))
        return " ".join(pieces)

    def _define(self, definition: _Definition) -> str:
        """Returns the definition's name. Equal definitions share a name, so each is compiled once."""
        if definition not in self._names:
            self._names[definition] = f"{definition.prefix}{len(self._names)}"
            self._num_chars += len(definition.body)
            if self._num_chars > MAX_GRAMMAR_CHARS:
                raise InputError(f"a grammar may have at most {MAX_GRAMMAR_CHARS} characters, with its references")
        return self._names[definition]
