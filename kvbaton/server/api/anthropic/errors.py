"""Gives errors the shape that Anthropic's clients expect."""

from starlette.types import ASGIApp, Receive, Scope, Send

from kvbaton.server.api.http.errors import ApiError, set_error_body
from kvbaton.server.api.http.json_object import Json

MESSAGES_PATH = "/v1/messages"

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_body(error: ApiError) -> Json:
    message = str(error)
    if error.code == "context_length_exceeded":
        # Clients look for these words, and then shorten their history.
        message = f"prompt is too long: {message}"
    kind = _TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


class AnthropicErrorsMiddleware:
    """Claims the requests under `MESSAGES_PATH` before routing, since a 401 or a 404 reaches no route."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"].startswith(MESSAGES_PATH):
            set_error_body(scope, error_body)
        await self._app(scope, receive, send)
