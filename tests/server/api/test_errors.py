"""An error's status follows from its kind, and its shape from the dialect. These need no server."""

import asyncio
from unittest.mock import Mock

import httpx
import pytest

from kvbaton.engine.errors import ErrorKind, SequenceError
from kvbaton.server.api.app import make_app
from kvbaton.server.api.generation.generation import _api_error
from kvbaton.server.api.http.errors import ApiError
from kvbaton.server.api.sglang.routes import _generate_one_token
from kvbaton.server.options import ServerOptions
from kvbaton.server.protocol.messages import Output
from kvbaton.server.router.process import Router


def test_every_kind_of_error_has_a_status_whatever_its_wording():
    errors = {kind: _api_error(SequenceError(kind, "the grammar"), "tools") for kind in ErrorKind}
    assert {kind: (error.status, error.param) for kind, error in errors.items()} == {
        ErrorKind.GRAMMAR: (400, "tools"),
        ErrorKind.NAN_LOGITS: (500, None),
        ErrorKind.WORKER_DEATHS: (500, None),
        ErrorKind.NO_WORKER: (503, None),
    }


def test_a_failed_health_check_gives_the_workers_message():
    failure = Output("id", 0, finish_reason="error", error=SequenceError(ErrorKind.NAN_LOGITS, "NaN"))
    dispatcher = Mock(submit=lambda seq: seq.deliver(failure))
    with pytest.raises(ApiError) as raised:
        asyncio.run(_generate_one_token(dispatcher))
    assert (raised.value.status, raised.value.message) == (503, "NaN")


@pytest.mark.parametrize(
    ("suffix", "headers", "status"),
    [
        ("", {}, 401),
        ("", {"origin": "https://other.example"}, 403),
        ("/unknown", {"x-api-key": "k"}, 404),
        ("", {"x-api-key": "k"}, 503),
    ],
)
def test_a_refusal_has_its_dialects_shape_wherever_it_is_made(suffix, headers, status):
    async def post(path):
        app = make_app(Router(ServerOptions(bootstrap="127.0.0.1:1", api_key=("k",))))
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1") as client:
            response = await client.post(path + suffix, headers=headers, content=b"{}")
        assert response.status_code == status
        return response.json()

    assert set(asyncio.run(post("/v1/messages"))["error"]) == {"type", "message"}
    assert set(asyncio.run(post("/v1/responses"))["error"]) == {"type", "message", "param", "code"}
