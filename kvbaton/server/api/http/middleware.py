"""Gives every request an id, checks its API key, and sees that a refusal reaches its client."""

import asyncio
import hmac
import re
import uuid
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvbaton.server.api.http.errors import ApiError

_OPEN_PATHS = re.compile(r"/(health|metrics|get_load|page/.*)?")
# An id goes into a header and the log. Gateways put their workers' addresses into theirs.
_SAFE_ID = re.compile(r"[!-~]{1,1024}")
_LINGER_TIMEOUT_S = 30.0


class RequestIdMiddleware:
    """Puts the client's id, or a new one, in `scope["request_id"]` and in the response."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get("x-request-id", "")
        request_id = given if _SAFE_ID.fullmatch(given) else uuid.uuid4().hex
        scope["request_id"] = request_id

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        await self._app(scope, receive, send_with_id)


class LingerMiddleware:
    """Sends an early refusal at once, but ends it only after discarding the rest of the body.

    Closing a socket with unread bytes resets it, and most clients read nothing until they have
    sent everything.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        more_body = True
        refused = False

        async def receive_and_note() -> Message:
            nonlocal more_body
            message = await receive()
            more_body = message.get("more_body", False)
            return message

        async def discard_the_rest() -> None:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LINGER_TIMEOUT_S):
                    while more_body:
                        await receive_and_note()

        async def send_and_linger(message: Message) -> None:
            nonlocal refused
            if message["type"] == "http.response.start":
                refused = message["status"] >= 400
            elif refused and more_body and not message.get("more_body"):
                await send({**message, "more_body": True})
                await discard_the_rest()
                message = {"type": "http.response.body"}
            await send(message)

        await self._app(scope, receive_and_note, send_and_linger)


def has_key(headers: Headers, key: str) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    bearer = token if scheme.lower() == "bearer" else ""
    given = (bearer, headers.get("x-api-key", ""))  # Anthropic's clients send the second, or both
    # Only bytes may be stripped. As Latin-1 text, the last byte of a UTF-8 "à" would be a space.
    given_bytes = [each.encode("latin-1").strip() for each in given]
    return any(hmac.compare_digest(each, key.encode()) for each in given_bytes)


class AuthMiddleware:
    """Lets in the requests that have one of the keys, and notes that key in `scope["api_key"]`.

    The routes at `own_key_paths` are let through, because they check another key themselves.
    """

    def __init__(
        self,
        app: ASGIApp,
        api_keys: tuple[str, ...],
        own_key_paths: tuple[re.Pattern[str], ...],
    ) -> None:
        self._app = app
        self._api_keys = api_keys
        self._exempt_paths = (_OPEN_PATHS, *own_key_paths)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        scope["api_key"] = next((key for key in self._api_keys if has_key(headers, key)), None)
        is_exempt = any(pattern.fullmatch(scope["path"]) for pattern in self._exempt_paths)
        if scope["api_key"] or is_exempt:
            await self._app(scope, receive, send)
        else:
            error = ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
            refusal = error.response(scope)
            await refusal(scope, receive, send)
