"""Parses a JSON body within the limits, and names the field that is wrong."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, NamedTuple, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails, from_json

from kvbaton.server.api.http.errors import ApiError
from kvbaton.server.api.http.json_object import Json

MAX_CONTAINERS = 100_000  # arrays and objects; building millions would hold the GIL for seconds
MAX_LISTED_FIELDS = 64
MAX_NAME_CHARS = 64  # of a client's own key, where a reply repeats it
INT64_LIMIT = 2**63  # the messages between processes hold no larger integer

_BYTE_ORDER_MARK = b"\xef\xbb\xbf"

T = TypeVar("T")
# Validation stops at the first bad item, so a long list cannot cause as many errors.
List = Annotated[list[T], Field(fail_fast=True)]


class UndeclaredField(NamedTuple):
    path: str  # such as `user` or `messages[].cache_control`
    value: Any


class Body(BaseModel):
    """Is the base of a request's objects. Unknown fields are kept, and null means the default."""

    model_config = ConfigDict(allow_inf_nan=False, extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        return without_nulls(given) if isinstance(given, dict) else given

    def undeclared_fields(self) -> Iterator[UndeclaredField]:
        """Yields each field, at any depth, that its object's class does not declare."""
        return _undeclared_fields(self, "")

    def ignored_fields(self) -> list[str]:
        return list_fields(field.path for field in self.undeclared_fields())


B = TypeVar("B", bound=Body)


def without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def list_fields(paths: Iterable[str]) -> list[str]:
    """Returns the first paths, each once, for a reply's `stats.ignored_fields`."""
    listed: dict[str, None] = {}
    for path in paths:
        listed[path] = None
        if len(listed) == MAX_LISTED_FIELDS:
            break
    return list(listed)


def _undeclared_fields(value: Any, path: str) -> Iterator[UndeclaredField]:
    if isinstance(value, Body):
        prefix = f"{path}." if path else ""
        for name, extra in (value.model_extra or {}).items():
            yield UndeclaredField(prefix + name[:MAX_NAME_CHARS], extra)
        for name, field in type(value).model_fields.items():
            yield from _undeclared_fields(getattr(value, name), prefix + (field.alias or name))
    elif isinstance(value, list) and value and isinstance(value[0], BaseModel):
        for item in value:
            yield from _undeclared_fields(item, f"{path}[]")


def count_containers(text: bytes) -> int:
    """Counts the arrays and objects in JSON without building them, skipping brackets in strings."""
    without_escapes = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    chars = np.frombuffer(without_escapes, np.uint8)
    in_string = np.logical_xor.accumulate(chars == ord('"'))
    opens = (chars == ord("[")) | (chars == ord("{"))
    return int(np.count_nonzero(opens & ~in_string))


def parse_body(kind: type[B], body: bytes) -> B:
    if len(body) > MAX_CONTAINERS and count_containers(body) > MAX_CONTAINERS:
        raise ApiError(400, f"the body may have at most {MAX_CONTAINERS} arrays and objects")
    try:
        # This parser also refuses lone surrogates, and nesting past 200.
        given = from_json(body.removeprefix(_BYTE_ORDER_MARK), allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(given, dict):
        raise ApiError(400, "the body must be a JSON object")
    return validate_body(kind, given)


def validate_body(kind: type[B], given: Json) -> B:
    try:
        return kind.model_validate(given)
    except ValidationError as failure:
        reported = _most_telling(failure.errors(include_url=False, include_input=False))
        raise ApiError(400, reported["msg"], _field_path(reported, given)) from None


def _most_telling(errors: list[ErrorDetails]) -> ErrorDetails:
    """Chooses one error about the first bad field.

    A union gives an error for each of its members. The member that got furthest says the most.
    """

    def progress(error: ErrorDetails) -> tuple[bool, int]:
        had_the_right_type = not error["type"].endswith("_type")
        return had_the_right_type, len(error["loc"])

    first_field = errors[0]["loc"][:1]
    candidates = [error for error in errors if error["loc"][:1] == first_field]
    return max(candidates, key=progress)


def _field_path(error: ErrorDetails, given: Any) -> str:
    """Returns a path such as `messages[2].role`.

    pydantic's location also names the members of unions. Following it through the body skips those.
    """
    path = ""
    for step in error["loc"]:
        if isinstance(given, list) and isinstance(step, int):
            path += f"[{step}]"
            given = given[step]
        elif isinstance(given, dict) and step in given:
            path += f".{str(step)[:MAX_NAME_CHARS]}"
            given = given[step]
    if error["type"] == "missing":
        missing = f".{error['loc'][-1]}"
        if not path.endswith(missing):
            path += missing
    if error["type"].startswith("union_tag_"):
        # The fault is in the field that says which member of a union the object is.
        path += "." + error["ctx"]["discriminator"].strip("'")
    return path.lstrip(".")
