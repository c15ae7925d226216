"""What routes are given, and the check that most of them start with."""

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
