"""Shows a model the parts of an agent's history that its chat format has no place for.

Agents send their whole history with every turn, so refusing one part would fail all later turns. A `Record` is
written out field by field instead, and what is not text becomes a note:

    {"type": "search_result", "title": "Tides",              type: search_result
     "content": [{"type": "text", "text": "High at six."},   title: Tides
                 {"type": "image", "source": {...}}]}        High at six.
                                                             [image left out: this model reads only text]
"""

from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from kvbaton.server.api.generation.media import TEXT_PART_TYPES, left_out_note
from kvbaton.server.api.http.json_object import Json

_UNREADABLE_TYPES = (
    *("image", "input_image", "computer_screenshot", "input_audio", "input_video_reference"),
    *("input_file", "container_upload", "compaction", "encrypted_content"),
)
_MEDIA_KEYS = ("image_url", "audio_url", "data")
# These keys speak to a server or to the client, and tell a model nothing.
_BOOKKEEPING_KEYS = (
    *("id", "call_id", "tool_use_id", "approval_request_id", "caller", "agent", "created_by", "fingerprint"),
    *("cache_control", "prompt_cache_breakpoint", "citations", "encrypted_content", "encrypted_stdout"),
)


class Record(BaseModel):
    """An object of which the model sees every field, so none is listed as ignored."""

    model_config = ConfigDict(extra="allow")

    type: str = Field(max_length=64)

    def contents(self) -> Json:
        """Returns the fields that are meant for the model, without the type."""
        return {key: value for key, value in self if value is not None and key not in ("type", *_BOOKKEEPING_KEYS)}


class ResultPart(Record):
    """One part of what a tool returned."""

    text: str | None = None


class Shown(NamedTuple):
    text: str
    is_whole: bool  # False if a note stands in for some of it


def show(value: Any) -> Shown:
    """Writes out a record, or any JSON value."""
    lines: list[str] = []
    is_whole = _write(dict(value) if isinstance(value, Record) else value, "", lines)
    return Shown("\n".join(lines), is_whole)


def _write(value: Any, label: str, lines: list[str]) -> bool:
    """Appends the value's lines, and returns whether all of it was text."""
    if isinstance(value, list):
        if label and value and not isinstance(value[0], dict):
            lines.append(f"{label}:")
        children = [("", item) for item in value]
    elif not isinstance(value, dict):
        if value is not None:
            lines.append(f"{label}: {value}" if label else str(value))
        return True
    elif value.get("type") in TEXT_PART_TYPES:
        children = [("", value.get("text") or value.get("data", ""))]  # a document's source has `data`
    elif _is_unreadable(value):
        lines.append(left_out_note(str(value.get("type") or "media")))
        return False
    else:
        children = [(key, item) for key, item in value.items() if key not in _BOOKKEEPING_KEYS]
    results = [_write(child, key, lines) for key, child in children]
    return all(results)


def _is_unreadable(part: Json) -> bool:
    if part.get("type") == "document":
        source = part.get("source")
        return not (isinstance(source, dict) and source.get("type") in ("text", "content"))
    return part.get("type") in _UNREADABLE_TYPES or any(isinstance(part.get(key), str) for key in _MEDIA_KEYS)
