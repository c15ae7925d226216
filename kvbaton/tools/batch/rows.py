"""Reads OpenAI's batch input files, which have one request on each line."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import msgspec

# A result's id is this and a digest of its row. That is how a later run knows which rows it answers.
ID_PREFIX = "batch_req_v1_"
ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
MAX_LINE_CHARS = 32 << 20  # four times the largest body that a server takes, for escapes

_STREAM_FIELDS = ("stream", "stream_options")  # a result is always whole, which changes no answer

CustomId = str | int | None


class Row(NamedTuple):
    line: int  # from 1, as an editor counts
    id: str
    custom_id: CustomId
    url: str = ""
    body: bytes = b""
    problem: str = ""  # why it cannot be sent


def _result_id(*parts: Any) -> str:
    return ID_PREFIX + hashlib.blake2b(msgspec.json.encode(parts), digest_size=16).hexdigest()


def bad_row(line: int, custom_id: CustomId, problem: str) -> Row:
    return Row(line, _result_id(line, custom_id, problem), custom_id, problem=problem)


def read_rows(path: Path) -> Iterator[Row]:
    """Yields a row for each line that is not blank. Bad bytes or a huge line spoil only their own row."""
    with path.open(encoding="utf-8", errors="surrogateescape") as file:
        number = 0
        while line := file.readline(MAX_LINE_CHARS):
            number += 1
            if _is_cut(line):
                _skip_rest_of_line(file)
                yield bad_row(number, None, f"a line must have fewer than {MAX_LINE_CHARS} characters")
            # Files that were joined may have a byte order mark on any line.
            elif text := line.removeprefix("\ufeff").strip():
                yield _parse(number, text)


def _is_cut(line: str) -> bool:
    return len(line) == MAX_LINE_CHARS and not line.endswith("\n")


def _skip_rest_of_line(file: IO[str]) -> None:
    while _is_cut(file.readline(MAX_LINE_CHARS)):
        pass


def _parse(line: int, text: str) -> Row:
    try:
        given = msgspec.json.decode(text)
    except UnicodeError:
        return bad_row(line, None, "this is not UTF-8; save the file in that encoding")
    except (ValueError, RecursionError) as error:
        return bad_row(line, None, f"each line must be one JSON object, in UTF-8 ({error})")
    if not isinstance(given, dict):
        return bad_row(line, None, "each line must be one JSON object")
    custom_id = given.get("custom_id")
    if type(custom_id) not in (str, int):
        return bad_row(line, None, "custom_id is required, and must be a string or a whole number")
    if problem := _problem_of(given):
        return bad_row(line, custom_id, problem)
    body = {name: value for name, value in given["body"].items() if name not in _STREAM_FIELDS}
    url = given["url"]
    return Row(line, _result_id(custom_id, url, body), custom_id, url, msgspec.json.encode(body))


def _problem_of(given: dict[str, Any]) -> str | None:
    if str(given.get("method", "POST")).upper() != "POST":
        return "method must be POST"
    if given.get("url") not in ROUTES:
        return f"url must be one of {', '.join(ROUTES)}"
    if not isinstance(given.get("body"), dict):
        return "body is required, and must be a JSON object"
    return None
