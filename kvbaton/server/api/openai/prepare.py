"""Turns a body into token ids and sampling parameters. Whatever a worker would refuse is refused here.

Grammars are the exception: they are only written here, and `GrammarChecker` has them compiled.
"""

import secrets
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, cast

from pydantic_core import from_json

from kvbaton.engine.sequence import SamplingParams
from kvbaton.server.api.body import MAX_CONTAINERS, count_containers
from kvbaton.server.api.errors import ApiError, bad_request_on_error
from kvbaton.server.api.logprobs import check_kept_logprobs
from kvbaton.server.api.openai.schema import (
    MAX_CHOICES,
    ChatRequest,
    CompletionRequest,
    Conversation,
    GenerationBody,
    Message,
    Tool,
)
from kvbaton.server.api.request import ChoiceRequest, GenerationRequest
from kvbaton.text import grammars
from kvbaton.text.chat_parser import THINK, ChatParserConfig
from kvbaton.text.detokenizer import PromptText, detokenize_prompt
from kvbaton.text.tokenizer import ModelTokenizer
from kvbaton.text.tool_parsers import TOOL_FORMATS

_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's


class _Prompt(NamedTuple):
    tokens: list[int]
    max_tokens: int
    echo: PromptText | None = None


def prepare_completion(body: CompletionRequest, tokenizer: ModelTokenizer, context_length: int) -> GenerationRequest:
    if body.suffix:
        raise ApiError(400, "is not supported", "suffix")
    if body.best_of not in (None, body.n):
        raise ApiError(400, "is not supported", "best_of")
    is_batch = isinstance(body.prompt, list) and body.prompt and not isinstance(body.prompt[0], int)
    given = cast(list[str | list[int]], body.prompt if is_batch else [body.prompt])
    if len(given) * body.n > MAX_CHOICES:
        raise ApiError(400, f"prompts times n may be at most {MAX_CHOICES}", "prompt")
    prompts = []
    for prompt in given:
        with bad_request_on_error("prompt"):
            tokens = tokenizer.encode(prompt, context_length) if isinstance(prompt, str) else prompt
        check_token_ids(tokenizer, tokens, "prompt")
        room = _check_fits(tokens, body.max_tokens, context_length, prompt_field="prompt", limit_field="max_tokens")
        max_tokens = min(_DEFAULT_COMPLETION_TOKENS, room) if body.max_tokens is None else body.max_tokens
        prompts.append(_Prompt(tokens, max_tokens))
    grammar = _response_format_grammar(body, tokenizer, in_reasoning=False)
    params = _sampling_params(body, tokenizer, grammar, body.logprobs)
    params = replace(params, prompt_logprobs=body.echo and body.logprobs is not None)
    _check_logprobs_fit(body, prompts, params)
    if body.echo:
        prompts = [prompt._replace(echo=detokenize_prompt(tokenizer, prompt.tokens)) for prompt in prompts]
    return _generation_request(body, tokenizer, prompts, params)


def prepare_chat(body: ChatRequest, tokenizer: ModelTokenizer, context_length: int) -> GenerationRequest:
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "needs logprobs to be true", "top_logprobs")
    text, tokens = render_chat(body, tokenizer, context_length)
    limit_field = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
    max_tokens: int | None = getattr(body, limit_field)
    if max_tokens == 0:
        raise ApiError(400, "must be at least 1", limit_field)
    room = _check_fits(tokens, max_tokens, context_length, prompt_field="messages", limit_field=limit_field)
    chat, grammar = _chat_output_rules(body, tokenizer, in_reasoning=text.rstrip().endswith(THINK))
    params = _sampling_params(body, tokenizer, grammar, body.top_logprobs if body.logprobs else None)
    prompts = [_Prompt(tokens, max_tokens or room)]
    if max_tokens:  # few answers come near the rest of the context, so those are counted as they grow
        _check_logprobs_fit(body, prompts, params)
    request = replace(_generation_request(body, tokenizer, prompts, params), chat=chat)
    return request if body.tool_choice in ("none", "auto") else replace(request, grammar_field="tools")


def render_chat(body: Conversation, tokenizer: ModelTokenizer, context_length: int) -> tuple[str, list[int]]:
    _check_arguments(body.messages)
    with bad_request_on_error("messages"):
        text = tokenizer.render_chat(
            [_for_template(message) for message in body.messages],
            body.chat_template_kwargs,
            tools=[tool.model_dump(exclude_none=True) for tool in body.tools] or None,
            add_generation_prompt=body.add_generation_prompt and not body.continue_final_message,
            continue_final_message=body.continue_final_message,
        )
        tokens = tokenizer.encode(text, context_length, add_special_tokens=False)
    check_token_ids(tokenizer, tokens, "messages")
    return text, tokens


def check_token_ids(tokenizer: ModelTokenizer, tokens: list[int], field: str) -> None:
    if tokens and max(tokens) >= tokenizer.vocab_size:
        raise ApiError(400, f"token id {max(tokens)} is not below the vocabulary size, {tokenizer.vocab_size}", field)


def _check_arguments(messages: list[Message]) -> None:
    """Arguments are JSON inside strings, so the body's own limit has not seen them, and they are parsed too."""
    arguments = [call.function.arguments for message in messages for call in message.tool_calls or ()]
    if sum(count_containers(text.encode()) for text in arguments if isinstance(text, str)) > MAX_CONTAINERS:
        raise ApiError(400, f"tool calls' arguments may have at most {MAX_CONTAINERS} arrays and objects", "messages")


def _check_logprobs_fit(body: GenerationBody, prompts: list[_Prompt], params: SamplingParams) -> None:
    """A stream keeps none of its answer's, but an echoed prompt's are all in one event."""
    if params.logprobs is None:
        return
    num_tokens = 0
    if params.prompt_logprobs:
        num_tokens += sum(len(prompt.tokens) for prompt in prompts)
    if not body.stream:
        num_tokens += sum(prompt.max_tokens for prompt in prompts)
    check_kept_logprobs(body.n * num_tokens * (1 + params.logprobs))


def _check_fits(
    prompt: list[int], max_tokens: int | None, context_length: int, *, prompt_field: str, limit_field: str
) -> int:
    """Returns how many tokens the context has room for after the prompt."""
    if not prompt:
        raise ApiError(400, "has no tokens", prompt_field)
    room = context_length - len(prompt)
    needed = 1 if max_tokens is None else max_tokens
    if room < needed:
        message = f"the maximum context length is {context_length} tokens; "
        message += f"this is {len(prompt)} of prompt and {needed} to generate"
        raise ApiError(400, message, limit_field if room > 0 else prompt_field, "context_length_exceeded")
    return room


def _sampling_params(
    body: GenerationBody, tokenizer: ModelTokenizer, grammar: str | None, logprobs: int | None
) -> SamplingParams:
    """All but `max_tokens` and `seed`, which each choice has for itself."""
    check_token_ids(tokenizer, list(body.logit_bias), "logit_bias")
    check_token_ids(tokenizer, body.stop_token_ids, "stop_token_ids")
    ignore_eos = body.ignore_eos and not grammar  # a grammar that has ended allows nothing else
    eos_token_ids = () if ignore_eos else tokenizer.eos_token_ids
    return SamplingParams(
        min_tokens=body.min_tokens,
        temperature=body.temperature if body.temperature > 1e-5 else 0.0,
        top_k=body.top_k if 0 < body.top_k < tokenizer.vocab_size else 0,
        top_p=max(body.top_p, 1e-9),
        min_p=body.min_p,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        repetition_penalty=body.repetition_penalty,
        logit_bias=tuple(body.logit_bias.items()),
        stop_token_ids=(*eos_token_ids, *body.stop_token_ids),
        grammar=grammar,
        logprobs=logprobs,
    )


def _generation_request(
    body: GenerationBody, tokenizer: ModelTokenizer, prompts: list[_Prompt], params: SamplingParams
) -> GenerationRequest:
    if any(body.min_tokens > prompt.max_tokens for prompt in prompts):
        raise ApiError(400, "is more than max_tokens", "min_tokens")
    first_seed = secrets.randbits(48) if body.seed is None else body.seed
    seeds = [_wrap_int64(first_seed + index) for index in range(body.n)]  # so that each choice can be asked for alone
    stop_strings = [body.stop] if isinstance(body.stop, str) else body.stop
    return GenerationRequest(
        tokenizer=tokenizer,
        choices=[
            ChoiceRequest(prompt.tokens, replace(params, max_tokens=prompt.max_tokens, seed=seed), prompt.echo)
            for prompt in prompts
            for seed in seeds
        ],
        choices_per_prompt=body.n,
        seed=first_seed,
        cache_salt=body.cache_salt,
        stream=body.stream,
        stop_strings=[text for text in stop_strings if text],
        skip_special_tokens=body.skip_special_tokens,
    )


def _wrap_int64(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def _for_template(message: Message) -> dict[str, Any]:
    """As templates expect it: content as one string, and arguments as objects."""
    plain = message.model_dump(exclude_none=True)
    plain["role"] = "system" if message.role == "developer" else message.role
    if not isinstance(message.content, str):
        plain["content"] = "\n".join(part.text for part in message.content)
    for call in plain.get("tool_calls", ()):
        with suppress(ValueError, TypeError):
            call["function"]["arguments"] = from_json(call["function"]["arguments"] or "{}")
    return plain


def _response_format_grammar(body: GenerationBody, tokenizer: ModelTokenizer, in_reasoning: bool) -> str | None:
    wanted = body.response_format
    if wanted is None or wanted.type == "text":
        return None
    if wanted.type == "json_object":
        schema = {"type": "object"}
    elif wanted.json_schema:
        schema = wanted.json_schema.schema_
    else:
        raise ApiError(400, "is required when the type is json_schema", "response_format.json_schema")
    with bad_request_on_error("response_format"):
        return grammars.build(tokenizer, grammars.json_rules(schema), in_reasoning)


def _chat_output_rules(
    body: ChatRequest, tokenizer: ModelTokenizer, in_reasoning: bool
) -> tuple[ChatParserConfig, str | None]:
    """How to parse the answer, and the grammar that it must follow, if any."""
    tools = {tool.function.name: tool.function.parameters or {"additionalProperties": False} for tool in body.tools}
    if body.tool_choice in ("none", "auto"):
        grammar = _response_format_grammar(body, tokenizer, in_reasoning)
        if body.tool_choice == "none" or grammar or not tools:
            return ChatParserConfig(in_reasoning), grammar
        max_calls = None if body.parallel_tool_calls else 1
        return ChatParserConfig(in_reasoning, tools, TOOL_FORMATS[tokenizer.tool_format], max_calls), None

    allow_several = body.parallel_tool_calls
    if isinstance(body.tool_choice, Tool):
        name = body.tool_choice.function.name
        tools = {name: tools[name]} if name in tools else {}
        allow_several = False
    if not tools:
        raise ApiError(400, "asks for a function that is not in tools", "tool_choice")
    with bad_request_on_error("tools"):
        grammar = grammars.build(tokenizer, grammars.call_rules(tools, allow_several), in_reasoning)
    return ChatParserConfig(in_reasoning, tools), grammar
