"""Defines the error that a client is shown."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from starlette.responses import JSONResponse
from starlette.types import Scope

from kvbaton.server.api.http.json_object import Json
from kvbaton.text.tokenizer import TextTooLongError

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    # Without this, OpenAI's clients would resend a request that kills workers.
    500: {"X-Should-Retry": "false"},
    503: {"Retry-After": "1"},
}
_ERROR_BODY_KEY = "error_body"  # in a request's ASGI scope


class ApiError(Exception):
    """Refuses or fails a request. `param` is the path of the field at fault, and `message` follows it."""

    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
    ) -> None:
        self.status = status
        self.message = message
        self.param = param
        self.code = code

    def __str__(self) -> str:
        return f"{self.param}: {self.message}" if self.param else self.message

    def openai_body(self) -> Json:
        """Returns the error in OpenAI's shape, which is also the server's own."""
        usual_type = "invalid_request_error" if self.status < 500 else "server_error"
        details = {
            "message": str(self),
            "type": _TYPES.get(self.status, usual_type),
            "param": self.param,
            "code": self.code,
        }
        return {"error": details}

    def response(self, scope: Scope) -> JSONResponse:
        """Returns the response for the request with this scope. See `set_error_body`."""
        make_body = scope.get(_ERROR_BODY_KEY, ApiError.openai_body)
        return JSONResponse(make_body(self), self.status, _HEADERS.get(self.status))


def set_error_body(scope: Scope, make_body: Callable[[ApiError], Json]) -> None:
    """Lets a dialect give its own shape to any error that one request gets."""
    scope[_ERROR_BODY_KEY] = make_body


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
