"""Has the routes that show the deployment: health, workers, metrics, and the web page."""

from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, HTTPException
from starlette.responses import JSONResponse, Response

from kvbaton.server.api.http.dependencies import RouterDependency, ready_model
from kvbaton.server.api.http.json_object import Json
from kvbaton.server.protocol.addresses import split_address
from kvbaton.server.protocol.generations import WeightGeneration
from kvbaton.server.router.dispatcher import Dispatcher
from kvbaton.server.router.gateway_metrics import count_requests
from kvbaton.server.router.links import Link, known_links
from kvbaton.server.router.placement import RemoteWorker

_WORKER_METRICS = (
    "num_requests_waiting",
    "kv_pages",
    "kv_pages_held",
    "kv_transfer_bytes_total",
    "kv_sent_bytes_total",
    "kv_fetched_tokens_total",
    "kv_fetch_failures_total",
    "prefill_tokens_total",
    "generation_tokens_total",
)
_PAGE_FILES = {file.name: file for file in (files(__package__) / "page").iterdir()}
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:",
    "Cache-Control": "no-cache",  # so that an upgrade never mixes old scripts with new ones
}

routes = APIRouter()


@routes.get("/health")
@routes.head("/health", include_in_schema=False)
async def health(router: RouterDependency) -> Response:
    await ready_model(router)
    return JSONResponse({"status": "ok"})


def _describe(worker: RemoteWorker, current: WeightGeneration, dead_links: list[Link]) -> Json:
    host, port = split_address(worker.info.address)
    failure = worker.report.load_failure
    load_error = failure.reason if failure and failure.weights_id == current.weights_id else None
    return {
        "id": worker.info.id,
        "role": worker.info.role,
        "pid": worker.info.pid,
        "state": worker.state,
        "running": len(worker.loads),
        "host": host,
        "port": port,
        **{name: worker.report.metrics.get(name, 0) for name in _WORKER_METRICS},
        "speculation": worker.info.speculation,
        "max_model_len": worker.info.context_length,
        "dead_links": [link.prefill for link in dead_links if link.decode == worker.info.id],
        "has_current_weights": worker.runs(current),
        "load_error": load_error,
    }


def _locate(dispatcher: Dispatcher, reply_id: str) -> Json | None:
    """Returns where a reply in progress runs. Of several choices, it describes the first."""
    for seq in dispatcher.sequences:
        if seq.group == reply_id:
            worker_id = seq.worker.info.id if seq.worker else None
            return {"decode_worker": worker_id, "migrations": seq.num_migrations}
    return None


@routes.get("/workers")
async def workers(router: RouterDependency, reply: str = "", refresh: bool = False) -> Response:
    """Lists the workers. Their figures are up to half a second old, unless `refresh` is set."""
    if refresh:
        await router.refresh_reports()
    dispatcher = router.dispatcher
    links = known_links(dispatcher.workers.values())
    dead_links = [link for link in links if link.state == "dead"]
    current = dispatcher.ledger.current if dispatcher.ledger else WeightGeneration()
    content: Json = {
        "workers": [_describe(worker, current, dead_links) for worker in dispatcher.workers.values()],
        "links": [link._asdict() for link in links],
        "fingerprint": current.fingerprint,
        "weight_version": current.name,
        "num_migrations_total": dispatcher.counters["num_migrations_total"],
    }
    if reply:
        content["reply"] = _locate(dispatcher, reply)
    return JSONResponse(content)


@routes.get("/metrics")
@routes.head("/metrics", include_in_schema=False)
async def metrics(router: RouterDependency, refresh: bool = False) -> Response:
    """Gives the workers' latest figures. Only with `refresh` are the workers asked for them."""
    if refresh:
        await router.refresh_reports()
    else:
        await router.settle_reports()
    return Response(router.metrics.render(), media_type="text/plain; version=0.0.4; charset=utf-8")


@routes.get("/get_load")
async def get_load(router: RouterDependency) -> Response:
    """Counts the deployment's running and waiting sequences, in the form that vllm-router reads."""
    return JSONResponse({"load": sum(count_requests(router.dispatcher))})


@routes.get("/", include_in_schema=False)
async def page() -> Response:
    return await page_file("index.html")


@routes.get("/page/{name}", include_in_schema=False)
async def page_file(name: str) -> Response:
    if name not in _PAGE_FILES:
        raise HTTPException(404)
    media_type = _MEDIA_TYPES.get(PurePath(name).suffix)
    return Response(_PAGE_FILES[name].read_bytes(), headers=_PAGE_HEADERS, media_type=media_type)
