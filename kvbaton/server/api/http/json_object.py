"""Names the type of a JSON object, and parses one from a text that may not hold one."""

from typing import Any

from pydantic_core import from_json

Json = dict[str, Any]


def json_object(text: str, allow_partial: bool = False) -> Json | None:
    """Returns None unless the text is a JSON object, or with `allow_partial` the start of one."""
    try:
        value = from_json(text, allow_inf_nan=False, allow_partial=allow_partial)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None
