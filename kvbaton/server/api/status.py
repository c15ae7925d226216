"""The routes that show the deployment: health, workers, metrics, and the page."""

from importlib.resources import files
from typing import Any

from fastapi import APIRouter
from starlette.responses import HTMLResponse, JSONResponse, Response

from kvbaton.server.api.dependencies import RouterDependency, ready_tokenizer
from kvbaton.server.protocol.addresses import split_address
from kvbaton.server.router.placement import RemoteWorker

_WORKER_METRICS = (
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


@routes.get("/health")
@routes.head("/health", include_in_schema=False)
async def health(router: RouterDependency) -> Response:
    ready_tokenizer(router)
    return JSONResponse({"status": "ok"})


def _describe(worker: RemoteWorker) -> dict[str, Any]:
    host, port = split_address(worker.info.address)
    return {
        "id": worker.info.id,
        "role": worker.info.role,
        "pid": worker.info.pid,
        "state": worker.state,
        "running": len(worker.loads),
        "host": host,
        "port": port,
        **{name: worker.metrics.get(name, 0) for name in _WORKER_METRICS},
        "speculation": worker.info.speculation,
    }


@routes.get("/workers")
async def workers(router: RouterDependency) -> Response:
    described = [_describe(worker) for worker in router.dispatcher.workers.values()]
    return JSONResponse({"workers": described, "fingerprint": router.dispatcher.fingerprint})


@routes.get("/metrics")
@routes.head("/metrics", include_in_schema=False)
async def metrics(router: RouterDependency) -> Response:
    await router.refresh_metrics()
    return Response(router.metrics.render(), media_type="text/plain; version=0.0.4; charset=utf-8")


@routes.get("/", include_in_schema=False)
async def page() -> Response:
    content = (files(__package__) / "page.html").read_bytes()
    return HTMLResponse(content, headers={"Content-Security-Policy": _PAGE_POLICY})
