"""Has the Responses API's one route. Nothing is stored, so there is nothing to fetch or cancel."""

from fastapi import APIRouter, Request
from starlette.responses import Response

from kvbaton.server.api.generation.endpoints import generate, openapi_body
from kvbaton.server.api.http.dependencies import RouterDependency
from kvbaton.server.api.responses.formatter import ResponsesFormatter
from kvbaton.server.api.responses.schema import ResponsesRequest
from kvbaton.server.api.responses.translate import prepare_response

BODIES = (ResponsesRequest,)
routes = APIRouter()


@routes.post(
    "/v1/responses",
    openapi_extra=openapi_body(ResponsesRequest, input="Hi", max_output_tokens=16),
)
async def responses(request: Request, router: RouterDependency) -> Response:
    return await generate(
        request,
        router,
        kind=ResponsesRequest,
        prepare=prepare_response,
        make_formatter=ResponsesFormatter,
        id_prefix="resp_",
    )
