"""`/generate`, and the routes by which a trainer learns what it is talking to."""

import asyncio
import uuid
from importlib.metadata import version

from fastapi import APIRouter, Request
from starlette.responses import JSONResponse, Response

from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.server.api.generation.endpoints import generate, openapi_body
from kvbaton.server.api.http.dependencies import RouterDependency, ready_model
from kvbaton.server.api.http.errors import ApiError
from kvbaton.server.api.sglang.formatter import GenerateFormatter
from kvbaton.server.api.sglang.schema import GenerateRequest
from kvbaton.server.api.sglang.translate import prepare_generate
from kvbaton.server.protocol.messages import Output
from kvbaton.server.router.sequence import RoutedSequence

_VERSION = version("kvbaton")
_HEALTH_TIMEOUT_S = 20.0

BODIES = (GenerateRequest,)
routes = APIRouter()


@routes.post(
    "/generate", openapi_extra=openapi_body(GenerateRequest, text="Once upon", sampling_params={"max_new_tokens": 8})
)
async def generate_tokens(request: Request, router: RouterDependency) -> Response:
    return await generate(request, router, GenerateRequest, prepare_generate, GenerateFormatter, id_prefix="gen-")


@routes.get("/health_generate")
async def health_generate(router: RouterDependency) -> Response:
    """As `/health`, but a worker must also make a token, unless generation is paused."""
    await ready_model(router)
    if not router.dispatcher.is_paused:
        outputs: asyncio.Queue[Output] = asyncio.Queue()
        seq = RoutedSequence([0], SequenceParams(max_tokens=1), "", outputs.put_nowait, group=uuid.uuid4().hex)
        router.dispatcher.submit(seq)
        try:
            async with asyncio.timeout(_HEALTH_TIMEOUT_S):
                while not (output := await outputs.get()).finish_reason:
                    pass
        except TimeoutError:
            raise ApiError(503, f"no token came within {_HEALTH_TIMEOUT_S:g} s") from None
        finally:
            router.dispatcher.abort(seq)
        if output.error:
            raise ApiError(503, output.error)
    return JSONResponse({"status": "ok"})


@routes.get("/server_info")
async def server_info(router: RouterDependency) -> Response:
    model, dispatcher = await ready_model(router), router.dispatcher
    assert dispatcher.ledger is not None
    current, decodes = dispatcher.ledger.current, dispatcher.ready_workers("decode")
    info = {
        "version": _VERSION,
        "served_model_name": model.tokenizer.model_name,
        "weight_version": current.name,
        "system_fingerprint": current.system_fingerprint,
        "fingerprint": current.fingerprint,
        "context_length": router.context_length,
        "max_total_num_tokens": sum(worker.info.pool_tokens for worker in decodes),
        "max_running_requests": sum(worker.info.max_running for worker in decodes),
        "routed_experts_shape": model.tokenizer.experts_shape,
        "paused": dispatcher.is_paused,
    }
    return JSONResponse(info)


@routes.get("/version")
async def server_version() -> Response:
    return JSONResponse({"version": _VERSION})
