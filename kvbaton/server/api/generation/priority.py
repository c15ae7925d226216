"""Reads a request's priority from its header, and refuses a request that the queue has no place for."""

from collections.abc import Mapping

from kvbaton.server.api.generation.schema import CheckedBody
from kvbaton.server.api.http.body import validate_body
from kvbaton.server.api.http.errors import ApiError

_HEADER = "x-vllm-priority"


def priority_in(headers: Mapping[str, str]) -> int | None:
    """Returns the priority in vLLM's header, with which a gateway overrules the body's."""
    if _HEADER not in headers:
        return None
    try:
        return validate_body(CheckedBody, {"priority": headers[_HEADER]}).priority
    except ApiError as error:
        raise ApiError(400, error.message, _HEADER) from None


def queue_full_error() -> ApiError:
    return ApiError(429, "the queue is full (see --max-queued-requests)", code="queue_full")


def displaced_error() -> ApiError:
    message = "the queue is full, and a more urgent request has taken this one's place (see --max-queued-requests)"
    return ApiError(429, message, code="queue_full")
