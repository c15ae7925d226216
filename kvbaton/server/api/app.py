"""Runs `kvbaton router`: the HTTP app and the router, on one event loop."""

import asyncio
import gc
import logging
import signal
import socket
import time
from importlib.metadata import version

from fastapi import FastAPI, Request
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

from kvbaton.server.api import status
from kvbaton.server.api.anthropic import routes as anthropic
from kvbaton.server.api.anthropic.errors import AnthropicErrorsMiddleware
from kvbaton.server.api.generation.grammar_checker import GrammarChecker
from kvbaton.server.api.http.connections import ConnectionLimit
from kvbaton.server.api.http.drain import Drain, DrainMiddleware
from kvbaton.server.api.http.errors import ApiError
from kvbaton.server.api.http.intake import Intake
from kvbaton.server.api.http.middleware import AuthMiddleware, LingerMiddleware, RequestIdMiddleware
from kvbaton.server.api.http.server import HttpServer
from kvbaton.server.api.http.web_guard import WebGuardMiddleware, normalize_origin
from kvbaton.server.api.openai import routes as openai
from kvbaton.server.api.responses import routes as responses
from kvbaton.server.api.sglang import admin
from kvbaton.server.api.sglang import routes as sglang
from kvbaton.server.options import ServerOptions
from kvbaton.server.protocol.addresses import join_address, resolve
from kvbaton.server.router.admin import Admin
from kvbaton.server.router.process import Router

log = logging.getLogger(__name__)

# Each module has `routes`, and in `BODIES` the classes of their bodies.
_ROUTE_MODULES = (openai, responses, anthropic, sglang, admin)


async def _on_http_error(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    response = ApiError(error.status_code, error.detail).response(request.scope)
    response.headers.update(error.headers or {})
    return response


def _record_refusal(request: Request, error: ApiError) -> None:
    outcome = "unavailable" if error.status == 503 else "rejected"
    request.app.state.router.metrics.requests[outcome].inc()
    reason = error.message
    if error.param:
        # A message about a field may quote the user, and so may the deeper parts of its path.
        field, _, _ = error.param.partition(".")
        reason = f"{error.code or 'bad value'} in {field}"
    log.info("request %s %s: %d, %s", request.scope["request_id"], outcome, error.status, reason)


async def _on_api_error(request: Request, error: Exception) -> Response:
    assert isinstance(error, ApiError)
    if request.scope.get("asks_for_answer"):
        _record_refusal(request, error)
    return error.response(request.scope)


def _add_middleware(app: FastAPI, options: ServerOptions, drain: Drain) -> None:
    """Adds the middleware from the inside out: a request meets the last one first."""
    origins = [normalize_origin(origin) for origin in options.allowed_origins]
    if options.api_key:
        own_key_paths = admin.PATHS if options.admin_api_key else ()
        app.add_middleware(AuthMiddleware, api_keys=options.api_key, own_key_paths=own_key_paths)
    app.add_middleware(
        WebGuardMiddleware,
        allowed_origins=origins,
        own_host=options.host,
        checks_host=not options.api_key and resolve(options.host).is_loopback,
        open_admin_paths=admin.PATHS if options.open_admin_routes else (),
    )
    app.add_middleware(DrainMiddleware, drain=drain)
    if origins:  # before the key is checked, since a browser's preflight has none
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "retry-after"],
        )
    app.add_middleware(LingerMiddleware)
    app.add_middleware(RequestIdMiddleware)
    app.add_middleware(AnthropicErrorsMiddleware)


def _document_bodies(app: FastAPI) -> None:
    """Adds the bodies' schemas to the OpenAPI document. FastAPI never sees them, since we parse bodies."""
    bodies = [(body, "validation") for module in _ROUTE_MODULES for body in module.BODIES]
    _, schemas = models_json_schema(
        bodies,  # type: ignore[arg-type]
        ref_template="#/components/schemas/{model}",
    )
    components = app.openapi().setdefault("components", {})
    components.setdefault("schemas", {}).update(schemas["$defs"])


def make_app(router: Router) -> FastAPI:
    app = FastAPI(title="kvbaton", version=version("kvbaton"), docs_url=None, redoc_url=None)
    app.state.router = router
    app.state.started = int(time.time())
    app.state.admin = Admin(router)
    app.state.drain = Drain(router.options.drain_timeout)
    app.state.intake = Intake()
    app.state.grammar_checker = GrammarChecker()
    for module in _ROUTE_MODULES:
        app.include_router(module.routes)
    app.include_router(status.routes)
    app.add_exception_handler(ApiError, _on_api_error)
    app.add_exception_handler(HTTPException, _on_http_error)
    _add_middleware(app, router.options, app.state.drain)
    _document_bodies(app)
    return app


async def run_router(options: ServerOptions, listener: socket.socket) -> int:
    """Serves until a signal stops the server, and returns the exit status."""
    router = Router(options)
    app = make_app(router)
    limit = ConnectionLimit(on_refusal=router.metrics.requests["unavailable"].inc)
    server = HttpServer(app, app.state.drain, limit, options.timeout_keep_alive)
    gc.freeze()  # so that a full collection does not walk all that was imported
    host, port, *_ = listener.getsockname()
    log.info("listening on http://%s", join_address(host, port))
    tasks = [asyncio.create_task(router.run()), asyncio.create_task(server.serve([listener]))]
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    await app.state.grammar_checker.close()
    done.pop().result()
    return 128 + signal.SIGINT if server.was_interrupted else 0
