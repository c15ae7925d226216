"""OpenAI's routes, and the two for tokens that vLLM and SGLang add to them."""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from fastapi import APIRouter, Request
from starlette.responses import JSONResponse, Response

from kvbaton.server.api.body import Body
from kvbaton.server.api.dependencies import RouterDependency, check_room, ready_tokenizer
from kvbaton.server.api.errors import ApiError, bad_request_on_error
from kvbaton.server.api.generation import Generation
from kvbaton.server.api.grammar_checker import GrammarChecker
from kvbaton.server.api.intake import Intake
from kvbaton.server.api.openai import prepare, schema
from kvbaton.server.api.openai.formatter import OpenAIFormatter
from kvbaton.server.api.reply import Reply
from kvbaton.server.api.request import GenerationRequest
from kvbaton.server.router.process import Router
from kvbaton.text.tokenizer import ModelTokenizer

B = TypeVar("B", bound=Body)
G = TypeVar("G", bound=schema.GenerationBody)
T = TypeVar("T")

_MAX_TOKENIZED = 1 << 19  # clients count tokens to learn whether a text fits, so these routes go past the context

BODIES = (schema.CompletionRequest, schema.ChatRequest, schema.TokenizeRequest, schema.DetokenizeRequest)
routes = APIRouter()


def _openapi_body(kind: type[Body]) -> dict[str, Any]:
    """Routes parse their own bodies, off the event loop, so the OpenAPI document has to be told."""
    content = {"application/json": {"schema": {"$ref": f"#/components/schemas/{kind.__name__}"}}}
    return {"requestBody": {"required": True, "content": content}}


@asynccontextmanager
async def _parsed(
    request: Request, router: Router, kind: type[B], handle: Callable[[B, ModelTokenizer, int], T]
) -> AsyncIterator[T]:
    """`handle` runs on a thread. It gets the body, the tokenizer and the context length."""
    intake: Intake = request.app.state.intake
    async with intake.body_of(request) as content:
        tokenizer, context_length = ready_tokenizer(router), router.context_length
        yield await intake.parse(content, kind, lambda body: handle(body, tokenizer, context_length))


async def _generate(
    request: Request, router: Router, kind: type[G], translate: Callable[[G, ModelTokenizer, int], GenerationRequest]
) -> Reply:
    def handle(body: G, tokenizer: ModelTokenizer, context_length: int) -> tuple[G, GenerationRequest]:
        return body, translate(body, tokenizer, context_length)

    arrived = time.monotonic()
    check_room(router, 1)  # before any work is spent on it
    async with _parsed(request, router, kind, handle) as (body, translated):
        if translated.grammar:
            checker: GrammarChecker = request.app.state.grammar_checker
            await checker.check(translated.tokenizer, translated.grammar, translated.grammar_field)
    generation = Generation(router, translated, request.scope["request_id"], arrived)
    return Reply(generation, OpenAIFormatter(generation, body))


@routes.post("/v1/completions", openapi_extra=_openapi_body(schema.CompletionRequest))
async def completions(request: Request, router: RouterDependency) -> Response:
    return await _generate(request, router, schema.CompletionRequest, prepare.prepare_completion)


@routes.post("/v1/chat/completions", openapi_extra=_openapi_body(schema.ChatRequest))
async def chat_completions(request: Request, router: RouterDependency) -> Response:
    return await _generate(request, router, schema.ChatRequest, prepare.prepare_chat)


@routes.post("/tokenize", openapi_extra=_openapi_body(schema.TokenizeRequest))
async def tokenize(request: Request, router: RouterDependency) -> Response:
    def handle(body: schema.TokenizeRequest, tokenizer: ModelTokenizer, context_length: int) -> Response:
        max_tokens = max(context_length, _MAX_TOKENIZED)
        if body.prompt is not None:
            with bad_request_on_error("prompt"):
                tokens = tokenizer.encode(body.prompt, max_tokens, body.add_special_tokens)
        elif body.messages:
            _, tokens = prepare.render_chat(body, tokenizer, max_tokens)
        else:
            raise ApiError(400, "is required, unless messages are given", "prompt")
        return JSONResponse({"tokens": tokens, "count": len(tokens), "max_model_len": context_length})

    async with _parsed(request, router, schema.TokenizeRequest, handle) as response:
        return response


@routes.post("/detokenize", openapi_extra=_openapi_body(schema.DetokenizeRequest))
async def detokenize(request: Request, router: RouterDependency) -> Response:
    def handle(body: schema.DetokenizeRequest, tokenizer: ModelTokenizer, context_length: int) -> Response:
        max_tokens = max(context_length, _MAX_TOKENIZED)
        if len(body.tokens) > max_tokens:
            raise ApiError(400, f"may have at most {max_tokens} ids", "tokens")
        prepare.check_token_ids(tokenizer, body.tokens, "tokens")
        return JSONResponse({"prompt": tokenizer.decode(body.tokens)})

    async with _parsed(request, router, schema.DetokenizeRequest, handle) as response:
        return response


def _model_card(request: Request, router: Router) -> dict[str, Any]:
    return {
        "id": ready_tokenizer(router).model_name,
        "object": "model",
        "created": request.app.state.started,
        "owned_by": "kvbaton",
        "max_model_len": router.context_length,
    }


@routes.get("/v1/models")
async def models(request: Request, router: RouterDependency) -> Response:
    return JSONResponse({"object": "list", "data": [_model_card(request, router)]})


@routes.get("/v1/models/{name:path}")
async def model_card(name: str, request: Request, router: RouterDependency) -> Response:
    card = _model_card(request, router)
    if name != card["id"]:
        raise ApiError(404, f"only {card['id']} is served", "model", "model_not_found")
    return JSONResponse(card)
