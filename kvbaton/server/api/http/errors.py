"""Errors, in the shape of the API that was called."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from starlette.responses import JSONResponse

from kvbaton.text.tokenizer import TextTooLongError

_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    500: "api_error",
    503: "overloaded_error",
}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        self.status = status
        self.message = message
        self.param = param
        self.code = code

    def openai_body(self) -> dict[str, Any]:
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": self._with_field(), "type": kind, "param": self.param, "code": self.code}}

    def anthropic_body(self) -> dict[str, Any]:
        message = self._with_field()
        if self.code == "context_length_exceeded":  # the words at which clients shorten their history
            message = f"prompt is too long: {message}"
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    def _with_field(self) -> str:
        return f"{self.param}: {self.message}" if self.param else self.message

    def response(self, path: str) -> JSONResponse:
        headers = {
            401: {"WWW-Authenticate": "Bearer"},
            429: {"Retry-After": "1"},
            500: {"X-Should-Retry": "false"},  # OpenAI's clients would send a request that kills workers again
            503: {"Retry-After": "1"},
        }
        body = self.anthropic_body() if path.startswith("/v1/messages") else self.openai_body()
        return JSONResponse(body, self.status, headers.get(self.status))


def shutting_down_error() -> ApiError:
    return ApiError(503, "the server is shutting down", code="shutting_down")


@contextmanager
def bad_request_on_error(param: str) -> Iterator[None]:
    """Turns a ValueError into a 400 that names this field."""
    try:
        yield
    except TextTooLongError as error:
        raise ApiError(400, str(error), param, "context_length_exceeded") from None
    except ValueError as error:
        raise ApiError(400, str(error), param) from None
