"""Converts a GBNF grammar, as llama.cpp and XGrammar take it, to llguidance's dialect of Lark.

llguidance's parser reads the GBNF. Its writer is not used, because it takes quadratic time on a chain of rules, writes
escapes that its Lark refuses, and splits even a regular language into lexemes.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

from llguidance import gbnf_to_lark as syntax

from kvbaton.refusals import InputError
from kvbaton.text.schemas.values import quoted

_RULE_START = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U(00[01][0-9a-fA-F]{5})|([nrt]|[!-/:-@\[-`{-~]))")
_BYTE_ESCAPE = re.compile(r"\\x(..)")
_CONTROL_CHARS = {"n": "\n", "r": "\r", "t": "\t"}


def is_gbnf(text: str) -> bool:
    return bool(_RULE_START.search(text))


def gbnf_to_lark(text: str) -> str:
    """Raises InputError, with the line if there is one, for a grammar that is not valid."""
    try:
        rules = syntax.GrammarParser().parse(_ESCAPE.sub(_plain_escape, text))
        names = _lark_names(rules)
        lines = [f"{names[name]}: {_expression(rule.alternatives, names)}" for name, rule in rules.items()]
    except syntax.GbnfToLarkError as error:
        raise InputError(f"is not valid GBNF: {error}") from None
    except IndexError:  # the parser reads past a final backslash
        raise InputError("is not valid GBNF: it ends inside an escape") from None
    except RecursionError:
        raise InputError("has parentheses that are nested too deep") from None
    return "\n".join([f"start: {names['root']}", *lines])


def _plain_escape(escape: re.Match[str]) -> str:
    """Writes a character as `\\xNN` or as itself, which are the two forms that the parser keeps whole."""
    short_hex, long_hex, char = escape.groups()
    code = ord(_CONTROL_CHARS.get(char, char)) if char else int(short_hex or long_hex, 16)
    return f"\\x{code:02x}" if code < 256 else chr(code)


def _lark_names(rules: dict[str, syntax.RuleNode]) -> dict[str, str]:
    """Returns each rule's name in Lark.

    A rule that leads to no recursion is named in capitals, which makes it one regular expression. That is fast to
    match. It is also exact, whereas the greedy lexer would never end `[a-z]+ "s"`.
    """
    used = {name: set(_references(rule)) for name, rule in rules.items()}
    missing = {"root"}.union(*used.values()) - rules.keys()
    if missing:
        raise InputError(f"has no rule named {min(missing)[:64]}")
    order = TopologicalSorter(used)
    with suppress(CycleError):  # the sorter still gives every rule that leads to no cycle
        order.prepare()
    regular: set[str] = set()
    while ready := order.get_ready():
        regular.update(ready)
        order.done(*ready)
    return {name: f"TEXT{index}" if name in regular else f"rule{index}" for index, name in enumerate(rules)}


def _references(node: syntax.ASTNode) -> Iterator[str]:
    if isinstance(node, syntax.RuleRefNode):
        yield node.name
    for child in node.children():
        yield from _references(child)


def _expression(node: syntax.ASTNode, names: dict[str, str]) -> str:
    match node:
        case syntax.RuleRefNode():
            return names[node.name]
        case syntax.LiteralNode():
            return quoted(_BYTE_ESCAPE.sub(lambda escape: chr(int(escape[1], 16)), node.value))
        case syntax.RegexNode():  # a dot or a class of characters, in which Rust would take && and ~~ for operators
            escaped = re.sub("[&~\n\r]", lambda char: f"\\x{ord(char[0]):02x}", node.rx)
            return f"/(?s:{escaped})/"
        case syntax.RepetitionNode():
            most = "" if node.max_times is None else node.max_times
            return f"{_expression(node.node, names)}{{{node.min_times},{most}}}"
        case syntax.SequenceNode():
            return " ".join(_expression(child, names) for child in node.nodes) or '""'
        case _:
            return "(" + " | ".join(_expression(child, names) for child in node.children()) + ")"
