"""Declares the bodies of SGLang's admin routes."""

from typing import Annotated, Literal

from pydantic import Field

from kvbaton.server.api.http.body import INT64_LIMIT, Body
from kvbaton.server.protocol.generations import MAX_VERSION_CHARS

_VersionName = Annotated[str, Field(max_length=MAX_VERSION_CHARS)]
_VersionNumber = Annotated[int, Field(ge=0, lt=INT64_LIMIT)]


class UpdateRequest(Body):
    model_path: str = Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")
    weight_version: _VersionName | _VersionNumber = ""
    abort_all_requests: bool = False


class PauseRequest(Body):
    mode: Literal["abort", "retract", "in_place"] = "abort"


class AbortRequest(Body):
    rid: str = Field("", max_length=256)
    abort_all: bool = False


class RoleRequest(Body):
    role: Literal["prefill", "decode"]
