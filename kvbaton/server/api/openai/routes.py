"""Has OpenAI's routes, and the two for tokens that vLLM and SGLang add to them."""

from fastapi import APIRouter, Request
from starlette.responses import JSONResponse, Response

from kvbaton.server.api.generation.endpoints import generate, openapi_body, parsed
from kvbaton.server.api.generation.prepare import prepare_chat, prepare_completion
from kvbaton.server.api.generation.prompts import check_token_ids, max_tokenized, render_chat
from kvbaton.server.api.generation.schema import ChatRequest, CompletionRequest
from kvbaton.server.api.http.dependencies import RouterDependency, ready_model
from kvbaton.server.api.http.errors import ApiError, bad_request_on_error
from kvbaton.server.api.http.json_object import Json
from kvbaton.server.api.openai.formatter import OpenAIFormatter
from kvbaton.server.api.openai.schema import DetokenizeRequest, TokenizeRequest
from kvbaton.server.router.process import Router, ServedModel

BODIES = (CompletionRequest, ChatRequest, TokenizeRequest, DetokenizeRequest)
routes = APIRouter()


@routes.post(
    "/v1/completions",
    openapi_extra=openapi_body(CompletionRequest, prompt="Once upon", max_tokens=8),
)
async def completions(request: Request, router: RouterDependency) -> Response:
    return await generate(
        request,
        router,
        kind=CompletionRequest,
        prepare=prepare_completion,
        make_formatter=OpenAIFormatter,
        id_prefix="cmpl-",
    )


@routes.post(
    "/v1/chat/completions",
    openapi_extra=openapi_body(ChatRequest, messages=[{"role": "user", "content": "Hi"}], max_tokens=8),
)
async def chat_completions(request: Request, router: RouterDependency) -> Response:
    return await generate(
        request,
        router,
        kind=ChatRequest,
        prepare=prepare_chat,
        make_formatter=OpenAIFormatter,
        id_prefix="chatcmpl-",
    )


@routes.post("/tokenize", openapi_extra=openapi_body(TokenizeRequest))
async def tokenize(request: Request, router: RouterDependency) -> Response:
    def handle(body: TokenizeRequest, model: ServedModel, context_length: int) -> Response:
        max_tokens = max_tokenized(context_length)
        if body.prompt is not None:
            with bad_request_on_error("prompt"):
                tokens = model.tokenizer.encode(body.prompt, max_tokens, body.add_special_tokens)
        elif body.messages:
            tokens = render_chat(body, model.tokenizer, max_tokens).tokens
        else:
            raise ApiError(400, "is required, unless messages are given", "prompt")
        return JSONResponse({"tokens": tokens, "count": len(tokens), "max_model_len": context_length})

    async with parsed(request, router, TokenizeRequest, handle) as response:
        return response


@routes.post("/detokenize", openapi_extra=openapi_body(DetokenizeRequest))
async def detokenize(request: Request, router: RouterDependency) -> Response:
    def handle(body: DetokenizeRequest, model: ServedModel, context_length: int) -> Response:
        max_tokens = max_tokenized(context_length)
        if len(body.tokens) > max_tokens:
            raise ApiError(400, f"may have at most {max_tokens} ids", "tokens")
        check_token_ids(model.tokenizer, body.tokens, "tokens")
        return JSONResponse({"prompt": model.tokenizer.decode(body.tokens)})

    async with parsed(request, router, DetokenizeRequest, handle) as response:
        return response


async def _model_card(request: Request, router: Router) -> Json:
    model = await ready_model(router)
    return {
        "id": model.tokenizer.model_name,
        "object": "model",
        "created": request.app.state.started,
        "owned_by": "kvbaton",
        "max_model_len": router.context_length,
    }


@routes.get("/v1/models")
async def models(request: Request, router: RouterDependency) -> Response:
    return JSONResponse({"object": "list", "data": [await _model_card(request, router)]})


@routes.get("/v1/models/{name:path}")
async def model_card(name: str, request: Request, router: RouterDependency) -> Response:
    card = await _model_card(request, router)
    if name != card["id"]:
        raise ApiError(404, f"only {card['id']} is served", "model", "model_not_found")
    return JSONResponse(card)
