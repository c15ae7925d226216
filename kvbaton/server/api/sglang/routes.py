"""Has `/generate`, and the routes by which a trainer learns what it is talking to."""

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
from kvbaton.server.router.dispatcher import Dispatcher
from kvbaton.server.router.sequence import RoutedSequence

_VERSION = version("kvbaton")
_HEALTH_TIMEOUT_S = 20.0

BODIES = (GenerateRequest,)
routes = APIRouter()


@routes.post(
    "/generate",
    openapi_extra=openapi_body(GenerateRequest, text="Once upon", sampling_params={"max_new_tokens": 8}),
)
async def generate_tokens(request: Request, router: RouterDependency) -> Response:
    return await generate(
        request,
        router,
        kind=GenerateRequest,
        prepare=prepare_generate,
        make_formatter=GenerateFormatter,
        id_prefix="gen-",
    )


@routes.get("/health_generate")
async def health_generate(router: RouterDependency) -> Response:
    """Checks what `/health` does, and that a worker makes a token, unless generation is paused."""
    await ready_model(router)
    if not router.dispatcher.is_paused:
        await _generate_one_token(router.dispatcher)
    return JSONResponse({"status": "ok"})


async def _generate_one_token(dispatcher: Dispatcher) -> None:
    outputs: asyncio.Queue[Output] = asyncio.Queue()
    seq = RoutedSequence(
        prompt=[0],
        params=SequenceParams(max_tokens=1),
        salt="",
        deliver=outputs.put_nowait,
        group=uuid.uuid4().hex,
    )
    dispatcher.submit(seq)
    try:
        async with asyncio.timeout(_HEALTH_TIMEOUT_S):
            output = await outputs.get()
            while not output.finish_reason:
                output = await outputs.get()
    except TimeoutError:
        raise ApiError(503, f"no token came within {_HEALTH_TIMEOUT_S:g} s") from None
    finally:
        dispatcher.abort(seq)
    if output.error:
        raise ApiError(503, output.error.message)


@routes.get("/server_info")
async def server_info(router: RouterDependency) -> Response:
    model = await ready_model(router)
    dispatcher = router.dispatcher
    assert dispatcher.ledger is not None
    current = dispatcher.ledger.current
    decode_workers = dispatcher.ready_workers("decode")
    info = {
        "version": _VERSION,
        "served_model_name": model.tokenizer.model_name,
        "weight_version": current.name,
        "system_fingerprint": current.system_fingerprint,
        "fingerprint": current.fingerprint,
        "context_length": router.context_length,
        "max_total_num_tokens": sum(worker.info.pool_tokens for worker in decode_workers),
        "max_running_requests": sum(worker.info.max_running for worker in decode_workers),
        "routed_experts_shape": model.tokenizer.experts_shape,
        "paused": dispatcher.is_paused,
    }
    return JSONResponse(info)


@routes.get("/version")
async def server_version() -> Response:
    return JSONResponse({"version": _VERSION})
