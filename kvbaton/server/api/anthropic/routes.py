"""Has the Messages API's routes."""

from fastapi import APIRouter, Request
from starlette.responses import JSONResponse, Response

from kvbaton.server.api.anthropic.errors import MESSAGES_PATH
from kvbaton.server.api.anthropic.formatter import MessagesFormatter
from kvbaton.server.api.anthropic.schema import CountTokensRequest, MessagesRequest
from kvbaton.server.api.anthropic.translate import prepare_message, translate
from kvbaton.server.api.generation.endpoints import generate, openapi_body, parsed
from kvbaton.server.api.http.dependencies import RouterDependency
from kvbaton.server.router.process import ServedModel

BODIES = (MessagesRequest, CountTokensRequest)
routes = APIRouter()


@routes.post(
    MESSAGES_PATH,
    openapi_extra=openapi_body(MessagesRequest, messages=[{"role": "user", "content": "Hi"}], max_tokens=8),
)
async def messages(request: Request, router: RouterDependency) -> Response:
    return await generate(
        request,
        router,
        kind=MessagesRequest,
        prepare=prepare_message,
        make_formatter=MessagesFormatter,
        id_prefix="msg_",
    )


@routes.post(f"{MESSAGES_PATH}/count_tokens", openapi_extra=openapi_body(CountTokensRequest))
async def count_tokens(request: Request, router: RouterDependency) -> Response:
    def handle(body: CountTokensRequest, model: ServedModel, context_length: int) -> Response:
        count = translate(body).count_tokens(model.tokenizer, context_length)
        return JSONResponse({"input_tokens": count})

    async with parsed(request, router, CountTokensRequest, handle) as response:
        return response
