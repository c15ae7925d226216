"""Turns a body into token ids and sampling parameters. Whatever a worker would refuse is refused here.

Grammars are the exception: they are only written here, and `GrammarChecker` has them compiled.
"""

from dataclasses import replace
from typing import NamedTuple, TypeVar, cast

from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.server.api.generation.constraints import chat_constraint, content_constraint
from kvbaton.server.api.generation.logprobs import MAX_UNREAD_LOGPROBS, check_kept_logprobs, num_alternatives
from kvbaton.server.api.generation.prompts import (
    encode_prompt,
    render_chat,
    room_for_answer,
    token_limit,
    truncate,
)
from kvbaton.server.api.generation.request import ChoiceRequest, GenerationRequest
from kvbaton.server.api.generation.routed_experts import check_experts_fit
from kvbaton.server.api.generation.salts import narrow_salt
from kvbaton.server.api.generation.sampling_params import sequence_params, thinking_budget
from kvbaton.server.api.generation.schema import MAX_CHOICES, ChatRequest, CompletionRequest, GenerationBody
from kvbaton.server.api.generation.seeds import choice_seeds
from kvbaton.server.api.generation.suffix import SuffixPrompts
from kvbaton.server.api.http.errors import ApiError, bad_request_on_error
from kvbaton.text.detokenizer import PromptText, detokenize_prompt
from kvbaton.text.tokenizer import ModelTokenizer

_DEFAULT_COMPLETION_TOKENS = 16  # as in OpenAI's API

B = TypeVar("B", bound=GenerationBody)


class _SizedPrompt(NamedTuple):
    tokens: list[int]
    max_tokens: int  # of each answer to it
    echo: PromptText | None = None


def prepare_completion(
    body: CompletionRequest,
    tokenizer: ModelTokenizer,
    context_length: int,
    default_max_tokens: int | None = _DEFAULT_COMPLETION_TOKENS,
) -> GenerationRequest:
    """Prepares a completion. A `default_max_tokens` of None stands for the rest of the context."""
    body = _with_checked_alternatives(body, tokenizer, "logprobs")
    if body.best_of not in (None, body.n):
        raise ApiError(400, "is not supported", "best_of")
    limit = default_max_tokens if body.max_tokens is None else body.max_tokens
    max_prompt_tokens = token_limit(body, context_length)
    given_prompts = _given_prompts(body)
    with_suffix = SuffixPrompts(body, tokenizer, context_length, len(given_prompts)) if body.suffix else None
    prompts = []
    for given in given_prompts:
        echo = None
        if with_suffix:
            tokens, echo = with_suffix.build(given, limit)
        else:
            tokens = encode_prompt(given, tokenizer, max_prompt_tokens, body.add_special_tokens)
            tokens = truncate(body, tokens, context_length, limit)
        room = room_for_answer(tokens, body.max_tokens, context_length, prompt_field="prompt")
        prompts.append(_SizedPrompt(tokens, room if limit is None else min(limit, room), echo))

    constraint = content_constraint(body)
    grammar = None
    if constraint.rules.content_rule:
        with bad_request_on_error(constraint.field):
            grammar = tokenizer.chat_format.grammar(constraint.rules)

    params = sequence_params(body, tokenizer, grammar, body.logprobs)
    if with_suffix and not grammar:  # a grammar decides for itself where the answer may end
        params = replace(params, stop_token_ids=params.stop_token_ids + with_suffix.stop_token_ids)
    if body.echo and body.logprobs is not None:
        params = replace(params, prompt_logprobs=max(body.logprobs, body.prompt_logprobs or 0))
    _check_logprobs_fit(body, prompts, params, has_limit=limit is not None)
    if body.echo and not with_suffix:
        prompts = [each._replace(echo=detokenize_prompt(tokenizer, each.tokens)) for each in prompts]
    request = _generation_request(body, tokenizer, prompts, params)
    return replace(request, grammar_field=constraint.field)


def prepare_chat(
    body: ChatRequest,
    tokenizer: ModelTokenizer,
    context_length: int,
    allow_prefill_only: bool = False,
) -> GenerationRequest:
    """Prepares a chat. With `allow_prefill_only`, a limit of 0 tokens only warms the prefix cache."""
    body = _with_checked_alternatives(body, tokenizer, "top_logprobs")
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "needs logprobs to be true", "top_logprobs")
    limit_field = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
    limit: int | None = getattr(body, limit_field)
    if limit == 0 and not allow_prefill_only:
        raise ApiError(400, "must be at least 1", limit_field)

    rendered = render_chat(body, tokenizer, token_limit(body, context_length))
    tokens = truncate(body, rendered.tokens, context_length, limit)
    has_lost_its_end = len(tokens) < len(rendered.tokens) and body.truncation_side == "right"
    # Agents send one large limit whatever the context, so a limit that does not fit is lowered.
    room = room_for_answer(tokens, None, context_length, prompt_field="messages")
    max_tokens = room if limit is None else min(limit, room)

    constraint = chat_constraint(body, in_reasoning=rendered.in_reasoning and not has_lost_its_end)
    with bad_request_on_error(constraint.field):
        grammar = tokenizer.chat_format.grammar(constraint.rules)
    parser_config = tokenizer.chat_format.parser_config(constraint.rules)

    params = sequence_params(body, tokenizer, grammar, body.top_logprobs if body.logprobs else None)
    budget = body.max_reasoning_tokens
    if budget is not None and budget < max_tokens:
        params = replace(params, thinking_budget=thinking_budget(budget, tokenizer, parser_config))
    prompts = [_SizedPrompt(tokens, max_tokens)]
    _check_logprobs_fit(body, prompts, params, has_limit=limit is not None)
    if max_tokens == 0:
        # A sequence that asks for nothing is never run. So this one asks for its last token's
        # logprob, which needs every page before that token.
        params = replace(params, prompt_logprobs=0)
        body = body.model_copy(update={"logprob_start_len": max(len(tokens) - 2, 0)})
    request = _generation_request(body, tokenizer, prompts, params)
    return replace(request, chat=parser_config, grammar_field=constraint.field)


def _given_prompts(body: CompletionRequest) -> list[str | list[int]]:
    given = body.prompt
    is_batch = isinstance(given, list) and given and not isinstance(given[0], int)
    prompts = cast(list[str | list[int]], given if is_batch else [given])
    if len(prompts) * body.n > MAX_CHOICES:
        raise ApiError(400, f"prompts times n may be at most {MAX_CHOICES}", "prompt")
    return prompts


def _with_checked_alternatives(body: B, tokenizer: ModelTokenizer, answer_field: str) -> B:
    """Replaces a -1 by the vocabulary's size, for the answer's alternatives and for the prompt's."""
    counts = {}
    for field in answer_field, "prompt_logprobs":
        if asked := getattr(body, field):
            counts[field] = num_alternatives(asked, tokenizer, field)
    return body.model_copy(update=counts) if counts else body


def _check_logprobs_fit(
    body: GenerationBody,
    prompts: list[_SizedPrompt],
    params: SequenceParams,
    has_limit: bool,
) -> None:
    """Refuses a request whose reply would keep too many logprobs in memory.

    A stream keeps none of its answer's logprobs, but a prompt's are all in one event. Few answers
    come near the rest of the context, so those without a limit are only counted as they grow.
    """
    if len(prompts) * body.n * (params.logprobs or 0) > MAX_UNREAD_LOGPROBS:
        raise ApiError(400, f"alternatives times choices may be at most {MAX_UNREAD_LOGPROBS}", "logprobs")
    count = 0
    if params.prompt_logprobs is not None:
        count += sum(len(prompt.tokens) for prompt in prompts) * (1 + params.prompt_logprobs)
    if params.logprobs is not None and has_limit and not body.stream:
        count += sum(prompt.max_tokens for prompt in prompts) * (1 + params.logprobs)
    check_kept_logprobs(body.n * count)


def _check_routed_experts(
    body: GenerationBody,
    tokenizer: ModelTokenizer,
    prompts: list[_SizedPrompt],
) -> None:
    if any(prompt.max_tokens == 0 for prompt in prompts):
        raise ApiError(400, "needs at least one new token", "return_routed_experts")
    num_tokens = body.n * sum(len(prompt.tokens) + prompt.max_tokens for prompt in prompts)
    check_experts_fit(tokenizer.experts_shape, num_tokens)


def _first_scored(body: GenerationBody, prompts: list[_SizedPrompt]) -> list[int]:
    """Returns, for each prompt, the position of the first token that gets a logprob."""
    given = body.logprob_start_len
    starts = given if isinstance(given, list) else [given] * len(prompts)
    if len(starts) != len(prompts):
        message = f"has {len(starts)} positions for {len(prompts)} prompts"
        raise ApiError(400, message, "logprob_start_len")
    positions = []
    for start, prompt in zip(starts, prompts, strict=True):
        length = len(prompt.tokens)
        if start > length:
            message = f"{start} is past the prompt's {length} tokens"
            raise ApiError(400, message, "logprob_start_len")
        positions.append(length if start < 0 else min(start + 1, length))
    return positions


def _prompt_ids(body: GenerationBody, num_prompts: int) -> list[str]:
    given = body.rid or body.request_id or []
    ids = [given] * num_prompts if isinstance(given, str) else given
    if ids and len(ids) != num_prompts:
        raise ApiError(400, f"has {len(ids)} ids for {num_prompts} prompts", "rid")
    return ids


def _choice_requests(
    body: GenerationBody,
    prompts: list[_SizedPrompt],
    shared_params: SequenceParams,
) -> list[ChoiceRequest]:
    choices = []
    for prompt, first_scored in zip(prompts, _first_scored(body, prompts), strict=True):
        for seed in choice_seeds(body.seed, body.n):
            params = replace(
                shared_params,
                max_tokens=prompt.max_tokens,
                first_scored=first_scored,
                seed=seed,
            )
            choices.append(ChoiceRequest(prompt.tokens, params, prompt.echo))
    return choices


def _generation_request(
    body: GenerationBody,
    tokenizer: ModelTokenizer,
    prompts: list[_SizedPrompt],
    params: SequenceParams,
) -> GenerationRequest:
    if any(body.min_tokens > prompt.max_tokens for prompt in prompts):
        raise ApiError(400, "is more than max_tokens", "min_tokens")
    if body.return_routed_experts:
        _check_routed_experts(body, tokenizer, prompts)
    cache_salt = body.cache_salt
    if body.extra_key:
        cache_salt = narrow_salt(cache_salt, "extra_key", body.extra_key)
    stop_strings = [body.stop] if isinstance(body.stop, str) else body.stop
    return GenerationRequest(
        tokenizer=tokenizer,
        choices=_choice_requests(body, prompts, params),
        choices_per_prompt=body.n,
        cache_salt=cache_salt,
        stream=body.stream,
        stop_strings=[text for text in stop_strings if text],
        include_stop=body.include_stop_str_in_output or body.no_stop_trim,
        skip_special_tokens=body.skip_special_tokens,
        ignored_fields=body.ignored_fields(),
        prompt_ids=_prompt_ids(body, len(prompts)),
    )
