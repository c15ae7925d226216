"""What every route with a body does: take it in, prepare it off the event loop, and start the reply."""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any, TypeVar

from fastapi import Request

from kvbaton.server.api.generation.generation import Generation
from kvbaton.server.api.generation.grammar_checker import GrammarChecker
from kvbaton.server.api.generation.reply import Formatter, Reply
from kvbaton.server.api.generation.request import GenerationRequest
from kvbaton.server.api.generation.salts import narrow_salt
from kvbaton.server.api.http.body import Body
from kvbaton.server.api.http.dependencies import check_room, ready_model
from kvbaton.server.api.http.intake import Intake
from kvbaton.server.router.process import Router, ServedModel
from kvbaton.server.router.sequence import WeightsPin
from kvbaton.text.tokenizer import ModelTokenizer

B = TypeVar("B", bound=Body)
T = TypeVar("T")


def openapi_body(kind: type[Body], **example: Any) -> dict[str, Any]:
    """Routes parse their own bodies, off the event loop, so the OpenAPI document has to be told."""
    content = {"schema": {"$ref": f"#/components/schemas/{kind.__name__}"}} | ({"example": example} if example else {})
    return {"requestBody": {"required": True, "content": {"application/json": content}}}


@asynccontextmanager
async def parsed(
    request: Request, router: Router, kind: type[B], handle: Callable[[B, ServedModel, int], T]
) -> AsyncIterator[T]:
    """`handle` runs on a thread. It gets the body, the model and the context length."""
    intake: Intake = request.app.state.intake
    async with intake.body_of(request) as content:
        model, context_length = await ready_model(router), router.context_length
        yield await intake.parse(content, kind, lambda body: handle(body, model, context_length))


async def generate(
    request: Request,
    router: Router,
    kind: type[B],
    prepare: Callable[[B, ModelTokenizer, int], GenerationRequest],
    make_formatter: Callable[[Generation, B], Formatter],
    id_prefix: str,
) -> Reply:
    def handle(body: B, model: ServedModel, context_length: int) -> tuple[B, GenerationRequest, WeightsPin]:
        return body, prepare(body, model.tokenizer, context_length), WeightsPin(model.generation)

    request.scope["asks_for_answer"] = True  # so a refusal is counted and logged
    arrived = time.monotonic()
    check_room(router, 1)  # before any work is spent on it
    async with parsed(request, router, kind, handle) as (body, prepared, pin):
        if prepared.grammar:
            checker: GrammarChecker = request.app.state.grammar_checker
            await checker.check(prepared.tokenizer, prepared.grammar, prepared.grammar_field)
    if len(set(router.options.api_key)) > 1:  # or `cached_tokens` would tell one key's holder what another has sent
        prepared = replace(prepared, cache_salt=narrow_salt(prepared.cache_salt, "api_key", request.scope["api_key"]))
    generation = Generation(router, prepared, pin, request.scope["request_id"], request.headers, arrived, id_prefix)
    return Reply(generation, make_formatter(generation, body))
