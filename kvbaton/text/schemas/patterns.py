"""Finds the regular expressions in a schema that llguidance cannot compile.

Schemas are written in JavaScript's or Python's dialect. llguidance reads Rust's, which has no look-around or
back-reference, and it takes no word boundary. This module only reads a pattern's syntax, because a client's
pattern may be compiled nowhere but in `grammar_probe`.
"""

import re

from kvbaton.text.schemas.tree import Schema, named, walk

_SUPPORTED = re.compile(
    r"""
    (?: {escape}
      | \\[Az]                                                      # the start or the end of the text
      | \[ \^?+ \]?+ (?: {escape} | \[:\^?\w+:\] | [^\[\]\\] )*+ \]   # a class of characters
      | \( (?: (?!\?) | \?P?<\w+> | \?[isuxU-]*[:)] )               # the start of a group, or flags
      | \{ [0-9]+ (?:,[0-9]*)? \}                                   # a count
      | [^\\\[({]
    )*+
    """.replace(
        "{escape}",
        r"""\\ (?: [pPxu]\{[\w=\ -]+\} | [dDsSwWafnrtvpPxU_] | u(?![dD][89a-fA-F]) | [^\w<>] )""",
    ),
    re.VERBOSE,
)


def is_supported(pattern: str) -> bool:
    return _SUPPORTED.fullmatch(pattern) is not None


def drop_unsupported_patterns(schema: Schema) -> None:
    """Removes each unsupported pattern, so that the schema allows more than it did and never less."""
    for node in walk(schema):
        if isinstance(node.get("pattern"), str) and not is_supported(node["pattern"]):
            del node["pattern"]
        if not all(map(is_supported, named(node, "patternProperties"))):
            del node["patternProperties"]
            node["additionalProperties"] = True
