"""Writes server-sent events, in the two styles that the dialects use."""

from collections.abc import Iterator
from typing import Any

from msgspec.json import encode

from kvbaton.server.api.http.errors import ApiError
from kvbaton.server.api.http.lazy_json import encode_lazily

# A stream of `data_event`s is kept alive by a comment, and has a last event that is not JSON.
KEEP_ALIVE_COMMENT = b": keep-alive\n\n"
END_OF_STREAM = b"data: [DONE]\n\n"


def data_event(content: Any) -> Iterator[bytes]:
    """Yields the pieces of an event without a name, as completions, chat and `/generate` send."""
    yield b"data: "
    yield from encode_lazily(content)
    yield b"\n\n"


def end_with_error(error: ApiError) -> bytes:
    """Returns the last events of a stream of `data_event`s that has failed."""
    return b"".join(data_event(error.openai_body())) + END_OF_STREAM


def named_event(name: str, **fields: Any) -> bytes:
    """Returns an event of the Responses or Messages API. Both repeat the name as the data's `type`."""
    data = encode({"type": name, **fields})
    return b"event: %s\ndata: %s\n\n" % (name.encode(), data)
