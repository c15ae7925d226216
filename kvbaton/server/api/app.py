"""The routes, and the process that serves them."""

import asyncio
import logging
import signal
import socket
import time
from collections.abc import Callable
from importlib.metadata import version
from importlib.resources import files
from typing import Annotated, Any, TypeVar

import uvicorn
from fastapi import APIRouter, Depends, FastAPI, Request
from prometheus_client import disable_created_metrics
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.responses import HTMLResponse, JSONResponse, Response

from kvbaton.cli.flags import Options
from kvbaton.server.api.errors import ApiError, blame
from kvbaton.server.api.middleware import Guard, read_body
from kvbaton.server.api.openai import prepare, schema
from kvbaton.server.api.reply import Reply
from kvbaton.server.protocol.addresses import join_address, split_address
from kvbaton.server.router.process import Router
from kvbaton.text.tokenizer import ModelText

log = logging.getLogger(__name__)

B = TypeVar("B", bound=schema.Body)
T = TypeVar("T")
_BODIES = (schema.CompletionRequest, schema.ChatRequest, schema.TokenizeRequest, schema.DetokenizeRequest)
_SMALL_BODY = 64 << 10
_SHOWN = (
    "num_requests_waiting",
    "kv_pages",
    "kv_pages_held",
    "kv_transfer_bytes_total",
    "kv_sent_bytes_total",
    "generation_tokens_total",
)
_PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; img-src data:"
)

routes = APIRouter()


async def _router(request: Request) -> Router:
    router: Router = request.app.state.router
    return router


Cluster = Annotated[Router, Depends(_router)]


def _takes(body: type[schema.Body]) -> dict[str, Any]:
    """Routes parse their own bodies, off the event loop, so the OpenAPI document has to be told."""
    content = {"application/json": {"schema": {"$ref": f"#/components/schemas/{body.__name__}"}}}
    return {"openapi_extra": {"requestBody": {"required": True, "content": content}}}


def _model(router: Router) -> ModelText:
    if not router.healthy or router.text is None:
        raise ApiError(503, "no decode worker is ready")
    return router.text


async def _handle(request: Request, router: Router, kind: type[B], work: Callable[[B, ModelText, int], T]) -> T:
    """Large bodies take turns on one thread, so they cannot crowd out the ordinary ones."""
    body = await read_body(request)
    model, context = _model(router), router.context
    async with request.app.state.lanes[len(body) > _SMALL_BODY]:
        return await asyncio.to_thread(lambda: work(schema.parse_body(kind, body), model, context))


@routes.post("/v1/completions", **_takes(schema.CompletionRequest))
async def completions(request: Request, router: Cluster) -> Response:
    arrived = time.monotonic()
    order = await _handle(request, router, schema.CompletionRequest, prepare.prepare_completion)
    return Reply(router, order, request.scope["request_id"], arrived)


@routes.post("/v1/chat/completions", **_takes(schema.ChatRequest))
async def chat_completions(request: Request, router: Cluster) -> Response:
    arrived = time.monotonic()
    order = await _handle(request, router, schema.ChatRequest, prepare.prepare_chat)
    return Reply(router, order, request.scope["request_id"], arrived)


@routes.post("/tokenize", **_takes(schema.TokenizeRequest))
async def tokenize(request: Request, router: Cluster) -> Response:
    def work(body: schema.TokenizeRequest, model: ModelText, context: int) -> Response:
        if body.prompt is not None:
            with blame("prompt"):
                tokens = model.encode(body.prompt, context, body.add_special_tokens)
        elif body.messages:
            tokens = prepare.render_chat(body, model, context)[1]
        else:
            raise ApiError(400, "is required, unless messages are given", "prompt")
        return JSONResponse({"tokens": tokens, "count": len(tokens), "max_model_len": context})

    return await _handle(request, router, schema.TokenizeRequest, work)


@routes.post("/detokenize", **_takes(schema.DetokenizeRequest))
async def detokenize(request: Request, router: Cluster) -> Response:
    def work(body: schema.DetokenizeRequest, model: ModelText, context: int) -> Response:
        return JSONResponse({"prompt": model.decode(prepare.check_tokens(model, body.tokens, "tokens"))})

    return await _handle(request, router, schema.DetokenizeRequest, work)


def _card(request: Request, router: Router) -> dict[str, Any]:
    card = {"id": _model(router).name, "object": "model", "created": request.app.state.started, "owned_by": "kvbaton"}
    return card | {"max_model_len": router.context}


@routes.get("/v1/models")
async def models(request: Request, router: Cluster) -> Response:
    return JSONResponse({"object": "list", "data": [_card(request, router)]})


@routes.get("/v1/models/{name:path}")
async def model_card(name: str, request: Request, router: Cluster) -> Response:
    if name != _model(router).name:
        raise ApiError(404, f"only {_model(router).name} is served", "model", "model_not_found")
    return JSONResponse(_card(request, router))


@routes.get("/health")
@routes.head("/health", include_in_schema=False)
async def health(router: Cluster) -> Response:
    _model(router)
    return JSONResponse({"status": "ok"})


@routes.get("/workers")
async def workers(router: Cluster) -> Response:
    listed = [
        {
            "id": id,
            "role": worker.member.role,
            "pid": worker.member.pid,
            "state": worker.state,
            "running": len(worker.jobs),
        }
        | dict(zip(("host", "port"), split_address(worker.member.address), strict=True))
        | {name: worker.metrics.get(name, 0) for name in _SHOWN}
        | {"speculation": worker.member.speculation}
        for id, worker in router.dispatcher.workers.items()
    ]
    return JSONResponse({"workers": listed, "fingerprint": router.dispatcher.fingerprint})


@routes.get("/metrics")
@routes.head("/metrics", include_in_schema=False)
async def metrics(router: Cluster) -> Response:
    await router.refresh()
    return Response(router.metrics.render(), media_type="text/plain; version=0.0.4; charset=utf-8")


@routes.get("/", include_in_schema=False)
async def page() -> Response:
    return HTMLResponse(
        (files(__package__) / "page.html").read_bytes(), headers={"Content-Security-Policy": _PAGE_POLICY}
    )


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        response = ApiError(error.status_code, error.detail).response()
        response.headers.update(error.headers or {})
        return response
    assert isinstance(error, ApiError)
    if request.url.path.endswith("completions"):
        request.app.state.router.metrics.requests["rejected"].inc()
        field = (error.param or "").partition(".")[0]  # deeper names, and the message, may quote the user
        log.info("request %s rejected: %d %s", request.scope["request_id"], error.status, field)
    return error.response()


def make_app(router: Router) -> FastAPI:
    app = FastAPI(title="kvbaton", version=version("kvbaton"), docs_url=None, redoc_url=None)
    app.state.router, app.state.started = router, int(time.time())
    app.state.lanes = asyncio.Semaphore(4), asyncio.Semaphore(1)
    app.include_router(routes)
    app.add_exception_handler(ApiError, _refuse)
    app.add_exception_handler(HTTPException, _refuse)
    app.add_middleware(Guard, api_key=router.options.api_key)
    _, bodies = models_json_schema(
        [(body, "validation") for body in _BODIES], ref_template="#/components/schemas/{model}"
    )
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(bodies["$defs"])
    return app


async def run_router(options: Options, listener: socket.socket) -> None:
    disable_created_metrics()
    router = Router(options)
    config = uvicorn.Config(make_app(router), lifespan="off", ws="none", log_config=None, access_log=False)
    config.timeout_graceful_shutdown, config.timeout_keep_alive = int(options.drain_timeout), 75
    server = uvicorn.Server(config)
    signal.signal(signal.SIGTERM, lambda *_: None)  # uvicorn drains, then raises the signal again
    log.info("listening on http://%s", join_address(*listener.getsockname()[:2]))
    tasks = [asyncio.create_task(router.run()), asyncio.create_task(server.serve([listener]))]
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    done.pop().result()
