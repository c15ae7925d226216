"""Gives a route the router, and the checks that routes start with."""

from typing import Annotated

from fastapi import Depends, Request

from kvbaton.server.api.http.errors import ApiError
from kvbaton.server.router.process import Router, ServedModel


async def _router(request: Request) -> Router:
    router: Router = request.app.state.router
    return router


RouterDependency = Annotated[Router, Depends(_router)]


async def ready_model(router: Router) -> ServedModel:
    """Raises a 503 unless a request could be served now."""
    model = await router.current_model()
    if model is None:
        raise ApiError(503, "no decode worker is ready")
    return model
