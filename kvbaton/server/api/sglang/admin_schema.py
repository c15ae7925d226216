"""The request bodies of SGLang's admin routes."""

from typing import Annotated, Literal

from pydantic import Field

from kvbaton.server.api.http.body import Body
from kvbaton.server.protocol.generations import MAX_VERSION_CHARS


class UpdateRequest(Body):
    model_path: str = Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")
    weight_version: Annotated[str, Field(max_length=MAX_VERSION_CHARS)] | Annotated[int, Field(ge=0, lt=2**63)] = ""
    abort_all_requests: bool = False


class PauseRequest(Body):
    mode: Literal["abort", "retract", "in_place"] = "abort"


class AbortRequest(Body):
    rid: str = Field("", max_length=256)
    abort_all: bool = False


class RoleRequest(Body):
    role: Literal["prefill", "decode"]
