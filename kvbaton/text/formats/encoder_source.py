"""Reads the prose of a prompt from the Python encoder that a checkpoint ships. The file is parsed, and never run."""

import ast
import logging
from contextlib import suppress
from typing import Any

log = logging.getLogger(__name__)

HOLE = "\0"  # stands for a value in the text of an f-string


def read_constants(files: dict[str, bytes], name: str) -> dict[str, Any]:
    """Returns the literals that the file assigns to names at its top level."""
    constants = {}
    for statement in _parse(files, name).body:
        match statement:
            case (
                ast.Assign(targets=[ast.Name(id=key)], value=value)
                | ast.AnnAssign(target=ast.Name(id=key), value=ast.expr() as value)
            ):
                with suppress(ValueError, TypeError):  # the value is not a literal
                    constants[key] = ast.literal_eval(value)
    return constants


def read_texts(files: dict[str, bytes], name: str) -> list[str]:
    """Returns every string and f-string in the file's code. Docstrings are left out."""
    texts = []
    nodes: list[ast.AST] = [_parse(files, name)]
    while nodes:
        match node := nodes.pop():
            case ast.Expr(value=ast.Constant()):
                pass
            case ast.Constant(value=str(text)):
                texts.append(text)
            case ast.JoinedStr(values=pieces):
                texts.append("".join(str(each.value) if isinstance(each, ast.Constant) else HOLE for each in pieces))
            case _:
                nodes += ast.iter_child_nodes(node)
    return texts


def _parse(files: dict[str, bytes], name: str) -> ast.Module:
    try:
        return ast.parse(files.get(name, b""))
    except (SyntaxError, ValueError) as error:
        log.warning("%s cannot be parsed: %s", name, error)
        return ast.Module(body=[], type_ignores=[])
