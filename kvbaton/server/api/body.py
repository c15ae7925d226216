"""Reads and parses a JSON body within the limits, off the event loop."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails, from_json
from starlette.requests import ClientDisconnect, Request

from kvbaton.server.api.errors import ApiError

MAX_BODY_BYTES = 8 << 20
_LARGE_BODY_BYTES = 64 << 10
_MAX_CONTAINERS = 100_000
_UPLOAD_TIMEOUT_S = 60.0


class Body(BaseModel):
    """Unknown fields are ignored, and null means the default."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


B = TypeVar("B", bound=Body)
T = TypeVar("T")


class BodyParser:
    """Large bodies take turns on one thread, so that they cannot crowd out the ordinary ones."""

    def __init__(self) -> None:
        self._ordinary_slots = asyncio.Semaphore(4)
        self._large_slot = asyncio.Semaphore(1)

    async def parse(self, content: bytes, kind: type[B], prepare: Callable[[B], T]) -> T:
        """`prepare` runs on the same thread, straight after."""
        async with self._large_slot if len(content) > _LARGE_BODY_BYTES else self._ordinary_slots:
            return await asyncio.to_thread(lambda: prepare(parse_body(kind, content)))


async def read_body(request: Request) -> bytes:
    too_large = ApiError(413, f"the body may have at most {MAX_BODY_BYTES} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_UPLOAD_TIMEOUT_S):
            async for piece in request.stream():
                body += piece
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, "the body did not arrive whole") from None
    return bytes(body)


def parse_body(kind: type[B], body: bytes) -> B:
    if body.count(b"[") + body.count(b"{") > _MAX_CONTAINERS:  # building them would hold the GIL for seconds
        raise ApiError(400, f"the body may have at most {_MAX_CONTAINERS} opening brackets and braces")
    try:  # this parser also refuses lone surrogates, and nesting past 200
        given = from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(given, dict):
        raise ApiError(400, "the body must be a JSON object")
    try:
        return kind.model_validate(given)
    except ValidationError as failure:
        reported = _most_telling(failure.errors(include_url=False, include_input=False))
        raise ApiError(400, reported["msg"], _field_path(reported, given)) from None


def _most_telling(errors: list[ErrorDetails]) -> ErrorDetails:
    """About the first bad field. A union gives an error for each member, and the one that got furthest says most."""

    def progress(error: ErrorDetails) -> tuple[bool, int]:
        had_the_right_type = not error["type"].endswith("_type")
        return had_the_right_type, len(error["loc"])

    return max((error for error in errors if error["loc"][:1] == errors[0]["loc"][:1]), key=progress)


def _field_path(error: ErrorDetails, given: Any) -> str:
    """Such as `messages[2].role`. pydantic's location also names the members of unions, which are left out."""
    path = ""
    for step in error["loc"]:
        if isinstance(given, list) and isinstance(step, int):
            path += f"[{step}]"
            given = given[step]
        elif isinstance(given, dict) and step in given:
            path += f".{str(step)[:64]}"
            given = given[step]
    if error["type"] == "missing" and not path.endswith(name := f".{error['loc'][-1]}"):
        path += name
    return path.lstrip(".")
