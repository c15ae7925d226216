"""Defines the lines of a batch's output file, which have the shape of OpenAI's and vLLM's."""

import json
from contextlib import suppress
from typing import Any

import msgspec

from kvbaton.tools.batch.rows import ID_PREFIX, CustomId, Row
from kvbaton.tools.clients.client import RawReply

LINE_START = f'{{"id": "{ID_PREFIX}'.encode()  # how every line that we write begins

_MAX_QUOTED_BYTES = 300  # of a reply that is not JSON


class Failure(msgspec.Struct):
    code: str
    message: str
    line: int


class Response(msgspec.Struct):
    status_code: int
    request_id: str
    body: dict[str, Any] | None


class Result(msgspec.Struct):
    """vLLM's readers look for a failure in `error`, and OpenAI's in `response`. So a failure is in both."""

    id: str
    custom_id: CustomId
    response: Response
    error: Failure | None

    def as_line(self) -> bytes:
        """Escapes all but ASCII, so that no reader finds a line break, such as U+2028, inside a result."""
        return json.dumps(msgspec.to_builtins(self)).encode() + b"\n"


def result_of_bad_row(row: Row) -> Result:
    failure = Failure("invalid_row", f"line {row.line}: {row.problem}", row.line)
    return Result(row.id, row.custom_id, Response(400, request_id="", body=None), failure)


def result_of_reply(row: Row, reply: RawReply) -> Result:
    body = None
    with suppress(ValueError):
        body = msgspec.json.decode(reply.content, type=dict[str, Any])
    response = Response(reply.status, reply.request_id, body)
    if reply.status == 200 and body is not None:
        return Result(row.id, row.custom_id, response, error=None)
    said = (body or {}).get("error")
    if not isinstance(said, dict):
        said = {"message": reply.content[:_MAX_QUOTED_BYTES].decode(errors="replace")}
    code = str(said.get("code") or said.get("type") or "request_failed")
    return Result(row.id, row.custom_id, response, Failure(code, f"line {row.line}: {said.get('message')}", row.line))
