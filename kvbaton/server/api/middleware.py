"""What every request passes through: its id, the API key, and the limit on its body."""

import asyncio
import hmac
import re
import uuid

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvbaton.server.api.errors import ApiError
from kvbaton.server.api.openai.schema import BODY_BYTES

_OPEN = ("/", "/health", "/metrics")
_UPLOAD_SECONDS = 60.0


class Guard:
    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app, self._key = app, api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        given = headers.get("x-request-id", "")  # it goes into a header and the log
        scope["request_id"] = given if re.fullmatch(r"[!-~]{1,128}", given) else uuid.uuid4().hex

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", scope["request_id"].encode())]
            await send(message)

        scheme, _, token = headers.get("authorization", "").partition(" ")
        app = self._app
        if self._key and scope["path"] not in _OPEN:
            matches = hmac.compare_digest(token.strip().encode("latin-1"), self._key.encode())
            if scheme.lower() != "bearer" or not matches:
                app = ApiError(401, "the API key is missing or wrong", code="invalid_api_key").response()
        await app(scope, receive, send_with_id)


async def read_body(request: Request) -> bytes:
    too_large = ApiError(413, f"the body may have at most {BODY_BYTES} bytes")
    if int(request.headers.get("content-length", 0)) > BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_UPLOAD_SECONDS):
            async for piece in request.stream():
                body += piece
                if len(body) > BODY_BYTES:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, "the body did not arrive whole") from None
    return bytes(body)
