"""Parses a JSON body within the limits, and names the field that is wrong."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, NamedTuple, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails, from_json

from kvbaton.server.api.http.errors import ApiError

MAX_CONTAINERS = 100_000  # building millions would hold the GIL for seconds
MAX_LISTED_FIELDS = 64

T = TypeVar("T")
List = Annotated[list[T], Field(fail_fast=True)]


class UndeclaredField(NamedTuple):
    path: str  # such as `user` or `messages[].cache_control`
    value: Any


class Body(BaseModel):
    """Unknown fields are ignored but listed, and null means the default."""

    model_config = ConfigDict(allow_inf_nan=False, extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given

    def undeclared_fields(self) -> Iterator[UndeclaredField]:
        """Yields each field that no model declares, with a path such as `user` or `messages[].cache_control`."""
        return _undeclared_fields(self, "")

    def ignored_fields(self) -> list[str]:
        return list_fields(path for path, _ in self.undeclared_fields())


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
            yield UndeclaredField(prefix + name[:64], extra)
        for name, field in type(value).model_fields.items():
            yield from _undeclared_fields(getattr(value, name), prefix + (field.alias or name))
    elif isinstance(value, list) and value and isinstance(value[0], BaseModel):
        for item in value:
            yield from _undeclared_fields(item, f"{path}[]")


B = TypeVar("B", bound=Body)


def count_containers(text: bytes) -> int:
    """The arrays and objects in JSON, without building them. Brackets inside strings do not count."""
    without_escapes = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    chars = np.frombuffer(without_escapes, np.uint8)
    in_string = np.logical_xor.accumulate(chars == ord('"'))
    opens = (chars == ord("[")) | (chars == ord("{"))
    return int(np.count_nonzero(opens & ~in_string))


def parse_body(kind: type[B], body: bytes) -> B:
    if len(body) > MAX_CONTAINERS and count_containers(body) > MAX_CONTAINERS:
        raise ApiError(400, f"the body may have at most {MAX_CONTAINERS} arrays and objects")
    try:  # this parser also refuses lone surrogates, and nesting past 200
        given = from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(given, dict):
        raise ApiError(400, "the body must be a JSON object")
    return validate_body(kind, given)


def validate_body(kind: type[B], given: dict[str, Any]) -> B:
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
    if error["type"].startswith("union_tag_"):  # the field that says which member it is
        path += "." + error["ctx"]["discriminator"].strip("'")
    return path.lstrip(".")
