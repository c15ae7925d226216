"""Shows a model the parts of an agent's history that its chat format has no place for.

Agents send their whole history with every turn, so refusing one part would fail all later turns.
A `Record` is written out field by field instead, and what is not text becomes a note:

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
    """Holds an object of which the model sees every field, so none is listed as ignored."""

    model_config = ConfigDict(extra="allow")

    type: str = Field(max_length=64)

    def contents(self) -> Json:
        """Returns the fields that are meant for the model, without the type."""
        hidden = ("type", *_BOOKKEEPING_KEYS)
        return {key: value for key, value in self if value is not None and key not in hidden}


class ResultPart(Record):
    """Holds one part of what a tool returned."""

    text: str | None = None


class ShownText(NamedTuple):
    text: str
    is_whole: bool  # False if a note stands in for a part of the value


def as_text(value: Any) -> ShownText:
    """Writes out a record, or any JSON value."""
    lines: list[str] = []
    is_whole = _write(dict(value) if isinstance(value, Record) else value, "", lines)
    return ShownText("\n".join(lines), is_whole)


def _write(value: Any, label: str, lines: list[str]) -> bool:
    """Appends the value's lines, and returns whether all of the value was text."""
    if isinstance(value, dict):
        return _write_object(value, lines)
    if isinstance(value, list):
        if label and value and not isinstance(value[0], dict):
            lines.append(f"{label}:")
        items_are_whole = [_write(item, "", lines) for item in value]
        return all(items_are_whole)
    if value is not None:
        lines.append(f"{label}: {value}" if label else str(value))
    return True


def _write_object(fields: Json, lines: list[str]) -> bool:
    if fields.get("type") in TEXT_PART_TYPES:
        text = fields.get("text") or fields.get("data", "")  # a document's source has `data`
        return _write(text, "", lines)
    if _is_unreadable(fields):
        lines.append(left_out_note(str(fields.get("type") or "media")))
        return False
    shown_keys = [key for key in fields if key not in _BOOKKEEPING_KEYS]
    values_are_whole = [_write(fields[key], key, lines) for key in shown_keys]
    return all(values_are_whole)


def _is_unreadable(part: Json) -> bool:
    if part.get("type") == "document":
        source = part.get("source")
        return not (isinstance(source, dict) and source.get("type") in ("text", "content"))
    has_media = any(isinstance(part.get(key), str) for key in _MEDIA_KEYS)
    return has_media or part.get("type") in _UNREADABLE_TYPES
