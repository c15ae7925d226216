"""What routes are given, and the checks that they start with."""

from typing import Annotated

from fastapi import Depends, Request

from kvbaton.server.api.errors import ApiError
from kvbaton.server.router.process import Router
from kvbaton.text.tokenizer import ModelTokenizer


async def _router(request: Request) -> Router:
    router: Router = request.app.state.router
    return router


RouterDependency = Annotated[Router, Depends(_router)]


def ready_tokenizer(router: Router) -> ModelTokenizer:
    """Raises a 503 unless a request could be served now."""
    if not router.healthy or router.tokenizer is None:
        raise ApiError(503, "no decode worker is ready")
    return router.tokenizer


def check_room(router: Router, num_sequences: int) -> None:
    if not router.has_room(num_sequences):
        raise ApiError(429, "the queue is full (see --max-queued-requests)", code="queue_full")
