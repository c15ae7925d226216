"""Does what the routes with a body share: reads it, prepares it off the event loop, and starts the reply."""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar

from fastapi import Request

from kvbaton.server.api.generation.generation import Generation
from kvbaton.server.api.generation.grammar_checker import GrammarChecker
from kvbaton.server.api.generation.priority import priority_in, queue_full_error
from kvbaton.server.api.generation.reply import Formatter, Reply
from kvbaton.server.api.generation.request import GenerationRequest
from kvbaton.server.api.generation.salts import narrow_salt
from kvbaton.server.api.generation.schema import CheckedBody
from kvbaton.server.api.http.body import Body, list_fields
from kvbaton.server.api.http.dependencies import ready_model
from kvbaton.server.api.http.intake import Intake
from kvbaton.server.api.http.json_object import Json
from kvbaton.server.router.process import Router, ServedModel
from kvbaton.server.router.sequence import WeightsPin
from kvbaton.text.tokenizer import ModelTokenizer

B = TypeVar("B", bound=Body)
C = TypeVar("C", bound=CheckedBody)
T = TypeVar("T")


class _Prepared(NamedTuple, Generic[B]):
    body: B
    request: GenerationRequest
    pin: WeightsPin  # starts at the weights whose tokenizer read the body


def openapi_body(kind: type[Body], **example: Any) -> Json:
    """Describes a route's body for the OpenAPI document. FastAPI cannot, since we parse the body."""
    content: Json = {"schema": {"$ref": f"#/components/schemas/{kind.__name__}"}}
    if example:
        content["example"] = example
    return {"requestBody": {"required": True, "content": {"application/json": content}}}


@asynccontextmanager
async def parsed(
    request: Request,
    router: Router,
    kind: type[B],
    handle: Callable[[B, ServedModel, int], T],
) -> AsyncIterator[T]:
    """Calls `handle` on a thread with the body, the model and the context length, and gives its result.

    The body counts against the budget for pending bytes until the block ends.
    """
    intake: Intake = request.app.state.intake
    async with intake.body_of(request) as content:
        model = await ready_model(router)
        context_length = router.context_length
        yield await intake.parse(content, kind, lambda body: handle(body, model, context_length))


async def generate(
    request: Request,
    router: Router,
    *,
    kind: type[C],
    prepare: Callable[[C, ModelTokenizer, int], GenerationRequest],
    make_formatter: Callable[[Generation, C], Formatter],
    id_prefix: str,
) -> Reply:
    """Serves a request for an answer. The keywords are all that a dialect has to supply."""
    request.scope["asks_for_answer"] = True  # so that a refusal is counted and logged
    arrived = time.monotonic()
    has_tenants = len(set(router.options.api_key)) > 1
    header_priority = priority_in(request.headers)
    priority_to_beat = router.queue.priority_to_beat(router.max_running)

    def handle(body: C, model: ServedModel, context_length: int) -> _Prepared[C]:
        rules = model.tokenizer.request_rules
        given_priority = body.priority if header_priority is None else header_priority
        body.priority = given_priority if rules.honours_priority(has_tenants) else None
        if priority_to_beat is not None and rules.scheduled_priority(body.priority) >= priority_to_beat:
            raise queue_full_error()  # before any time is spent on its prompt
        prepared = prepare(body, model.tokenizer, context_length)
        if body.priority != given_priority:
            prepared = replace(prepared, ignored_fields=list_fields(["priority", *prepared.ignored_fields]))
        return _Prepared(body, prepared, WeightsPin(model.generation))

    async with parsed(request, router, kind, handle) as (body, prepared, pin):
        if prepared.grammar:
            checker: GrammarChecker = request.app.state.grammar_checker
            await checker.check(prepared.tokenizer, prepared.grammar, prepared.grammar_field)
    if has_tenants:
        # With a shared cache, `cached_tokens` would tell one key's holder what another has sent.
        salt = narrow_salt(prepared.cache_salt, "api_key", request.scope["api_key"])
        prepared = replace(prepared, cache_salt=salt)
    generation = Generation(
        router,
        prepared,
        pin,
        request_id=request.scope["request_id"],
        headers=request.headers,
        arrived=arrived,
        id_prefix=id_prefix,
    )
    return Reply(generation, make_formatter(generation, body))
