"""Turns a request into token ids and sampling parameters. Whatever a worker would refuse is refused here."""

import secrets
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, cast

from pydantic_core import from_json

from kvbaton.engine.sequence import SamplingParams
from kvbaton.server.api.errors import ApiError, blame
from kvbaton.server.api.openai.schema import (
    MOST_CHOICES,
    ChatRequest,
    CompletionRequest,
    Conversation,
    Generation,
    Message,
    Tool,
)
from kvbaton.text import grammars
from kvbaton.text.chat_parser import THINK, Expected
from kvbaton.text.tokenizer import ModelText
from kvbaton.text.tool_parsers import FORMATS

_COMPLETION_TOKENS = 16  # OpenAI's default


@dataclass
class Order:
    request: Generation
    model: ModelText
    seed: int
    choices: list[tuple[list[int], SamplingParams]]  # n for each prompt
    echo: bool = False
    expected: Expected | None = None  # for a chat

    @property
    def stops(self) -> list[str]:
        stop = self.request.stop
        return [text for text in ([stop] if isinstance(stop, str) else stop) if text]


def check_tokens(model: ModelText, tokens: list[int], param: str) -> list[int]:
    if tokens and max(tokens) >= model.vocab_size:
        raise ApiError(400, f"token id {max(tokens)} is not below the vocabulary size, {model.vocab_size}", param)
    return tokens


def _params(request: Generation, model: ModelText, grammar: str | None, logprobs: int | None) -> SamplingParams:
    check_tokens(model, list(request.logit_bias), "logit_bias")
    eos = () if request.ignore_eos and not grammar else model.eos_token_ids
    return SamplingParams(
        min_tokens=request.min_tokens,
        temperature=request.temperature if request.temperature > 1e-5 else 0.0,
        top_k=request.top_k if 0 < request.top_k < model.vocab_size else 0,
        top_p=max(request.top_p, 1e-9),
        min_p=request.min_p,
        presence_penalty=request.presence_penalty,
        frequency_penalty=request.frequency_penalty,
        repetition_penalty=request.repetition_penalty,
        logit_bias=tuple(request.logit_bias.items()),
        stop_token_ids=(*eos, *check_tokens(model, request.stop_token_ids, "stop_token_ids")),
        grammar=grammar,
        logprobs=logprobs,
    )


def _fit(prompt: list[int], wanted: int | None, default: int, context: int, params: tuple[str, str]) -> int:
    """How many tokens to generate. `params` names the prompt's field and the limit's."""
    if not prompt:
        raise ApiError(400, "has no tokens", params[0])
    room, least = context - len(prompt), 1 if wanted is None else wanted
    if room < least:
        message = (
            f"the maximum context length is {context} tokens; this is {len(prompt)} of prompt and {least} to generate"
        )
        raise ApiError(400, message, params[room > 0], "context_length_exceeded")
    return min(default, room) if wanted is None else wanted


def _order(
    request: Generation, model: ModelText, prompts: list[tuple[list[int], int]], params: SamplingParams
) -> Order:
    """Choice i of each prompt has the seed plus i, so it can be asked for alone."""
    seed = secrets.randbits(48) if request.seed is None else request.seed
    if any(request.min_tokens > limit for _, limit in prompts):
        raise ApiError(400, "is more than max_tokens", "min_tokens")
    seeds = [(seed + i + 2**63) % 2**64 - 2**63 for i in range(request.n)]
    choices = [(prompt, replace(params, max_tokens=limit, seed=s)) for prompt, limit in prompts for s in seeds]
    return Order(request, model, seed, choices)


def _format_grammar(request: Generation, model: ModelText, thinking: bool) -> str | None:
    wanted = request.response_format
    if wanted is None or wanted.type == "text":
        return None
    if wanted.type == "json_schema" and wanted.json_schema is None:
        raise ApiError(400, "is required when the type is json_schema", "response_format.json_schema")
    schema = wanted.json_schema.schema_ if wanted.json_schema and wanted.type == "json_schema" else {"type": "object"}
    with blame("response_format"):
        return grammars.build(model, grammars.json_rules(schema), thinking)


def prepare_completion(request: CompletionRequest, model: ModelText, context: int) -> Order:
    if request.suffix or request.best_of not in (None, request.n):
        raise ApiError(400, "is not supported", "suffix" if request.suffix else "best_of")
    given = request.prompt
    several = isinstance(given, list) and given and not isinstance(given[0], int)
    texts = cast(list[str | list[int]], given if several else [given])
    if len(texts) * request.n > MOST_CHOICES:
        raise ApiError(400, f"prompts times n may be at most {MOST_CHOICES}", "prompt")
    prompts = []
    for text in texts:
        with blame("prompt"):
            tokens = check_tokens(model, model.encode(text, context) if isinstance(text, str) else text, "prompt")
        prompts.append(
            (tokens, _fit(tokens, request.max_tokens, _COMPLETION_TOKENS, context, ("prompt", "max_tokens")))
        )
    params = _params(request, model, _format_grammar(request, model, False), request.logprobs)
    params = replace(params, prompt_logprobs=request.echo and request.logprobs is not None)
    return replace(_order(request, model, prompts, params), echo=request.echo)


def _plain(message: Message) -> dict[str, Any]:
    """As templates expect it: content as one string, and arguments as objects."""
    plain = message.model_dump(exclude_none=True)
    plain["role"] = "system" if message.role == "developer" else message.role
    if not isinstance(message.content, str):
        plain["content"] = "\n".join(part.text for part in message.content)
    for call in plain.get("tool_calls", ()):
        with suppress(ValueError, TypeError):
            call["function"]["arguments"] = from_json(call["function"]["arguments"] or "{}")
    return plain


def render_chat(request: Conversation, model: ModelText, context: int) -> tuple[str, list[int]]:
    with blame("messages"):
        text = model.render(
            [_plain(message) for message in request.messages],
            request.chat_template_kwargs,
            tools=[tool.model_dump(exclude_none=True) for tool in request.tools] or None,
            add_generation_prompt=request.add_generation_prompt and not request.continue_final_message,
            continue_final_message=request.continue_final_message,
        )
        return text, check_tokens(model, model.encode(text, context, special_tokens=False), "messages")


def _expect(request: ChatRequest, model: ModelText, thinking: bool) -> tuple[Expected, str | None]:
    tools = {tool.function.name: tool.function.parameters or {"additionalProperties": False} for tool in request.tools}
    choice, several = request.tool_choice, request.parallel_tool_calls
    if isinstance(choice, Tool):
        tools, several = {name: schema for name, schema in tools.items() if name == choice.function.name}, False
    if choice in ("none", "auto"):
        grammar = _format_grammar(request, model, thinking)
        if choice == "none" or grammar or not tools:
            return Expected(thinking), grammar
        return Expected(thinking, tools, FORMATS[model.tool_format], None if several else 1), None
    if not tools:
        raise ApiError(400, "asks for a function that is not in tools", "tool_choice")
    with blame("tools"):
        return Expected(thinking, tools), grammars.build(model, grammars.call_rules(tools, several), thinking)


def prepare_chat(request: ChatRequest, model: ModelText, context: int) -> Order:
    if request.top_logprobs and not request.logprobs:
        raise ApiError(400, "needs logprobs to be true", "top_logprobs")
    text, tokens = render_chat(request, model, context)
    name = "max_tokens" if request.max_completion_tokens is None else "max_completion_tokens"
    if getattr(request, name) == 0:
        raise ApiError(400, "must be at least 1", name)
    limit = _fit(tokens, getattr(request, name), context, context, ("messages", name))
    expected, grammar = _expect(request, model, text.rstrip().endswith(THINK))
    params = _params(request, model, grammar, request.top_logprobs if request.logprobs else None)
    return replace(_order(request, model, [(tokens, limit)], params), expected=expected)
