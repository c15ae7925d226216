"""Errors in OpenAI's shape."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from starlette.responses import JSONResponse

from kvbaton.text.tokenizer import TextTooLongError

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        self.status = status
        self.message = message
        self.param = param
        self.code = code

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        message = f"{self.param}: {self.message}" if self.param else self.message
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        headers = {
            401: {"WWW-Authenticate": "Bearer"},
            429: {"Retry-After": "1"},
            500: {"X-Should-Retry": "false"},  # OpenAI's clients would send a request that kills workers again
            503: {"Retry-After": "1"},
        }
        return JSONResponse(self.body(), self.status, headers.get(self.status))


@contextmanager
def bad_request_on_error(param: str) -> Iterator[None]:
    """Turns a ValueError into a 400 that names this field."""
    try:
        yield
    except TextTooLongError as error:
        raise ApiError(400, str(error), param, "context_length_exceeded") from None
    except ValueError as error:
        raise ApiError(400, str(error), param) from None
