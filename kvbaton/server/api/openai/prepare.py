"""Turns a body into token ids and sampling parameters. Whatever a worker would refuse is refused here.

Grammars are the exception: they are only written here, and `GrammarChecker` has them compiled.
"""

import secrets
from dataclasses import replace
from typing import NamedTuple, cast

from kvbaton.engine.sequence import SamplingParams
from kvbaton.server.api.errors import ApiError, bad_request_on_error
from kvbaton.server.api.logprobs import check_kept_logprobs
from kvbaton.server.api.openai.constraints import answer_rules, content_constraint
from kvbaton.server.api.openai.conversation import to_conversation
from kvbaton.server.api.openai.conversation_schema import Conversation
from kvbaton.server.api.openai.schema import MAX_CHOICES, ChatRequest, CompletionRequest, GenerationBody
from kvbaton.server.api.request import ChoiceRequest, GenerationRequest
from kvbaton.server.api.routed_experts import check_experts_fit
from kvbaton.text.detokenizer import PromptText, detokenize_prompt
from kvbaton.text.formats.chat_format import AnswerRules, Prompt
from kvbaton.text.tokenizer import ModelTokenizer, TextTooLongError

_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's


class _Prompt(NamedTuple):
    tokens: list[int]
    max_tokens: int
    echo: PromptText | None = None


def prepare_completion(
    body: CompletionRequest,
    tokenizer: ModelTokenizer,
    context_length: int,
    default_max_tokens: int = _DEFAULT_COMPLETION_TOKENS,
) -> GenerationRequest:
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
            tokens = (
                tokenizer.encode(prompt, context_length, body.add_special_tokens) if isinstance(prompt, str) else prompt
            )
        check_token_ids(tokenizer, tokens, "prompt")
        room = _check_fits(tokens, body.max_tokens, context_length, prompt_field="prompt")
        max_tokens = min(default_max_tokens, room) if body.max_tokens is None else body.max_tokens
        prompts.append(_Prompt(tokens, max_tokens))
    grammar_field, content_rule = content_constraint(body)
    with bad_request_on_error(grammar_field):
        grammar = tokenizer.chat_format.grammar(AnswerRules(content_rule=content_rule)) if content_rule else None
    params = _sampling_params(body, tokenizer, grammar, body.logprobs)
    if body.echo and body.logprobs is not None:
        params = replace(params, prompt_logprobs=max(body.logprobs, body.prompt_logprobs or 0))
    _check_logprobs_fit(body, prompts, params)
    if body.echo:
        prompts = [prompt._replace(echo=detokenize_prompt(tokenizer, prompt.tokens)) for prompt in prompts]
    return replace(_generation_request(body, tokenizer, prompts, params), grammar_field=grammar_field)


def prepare_chat(body: ChatRequest, tokenizer: ModelTokenizer, context_length: int) -> GenerationRequest:
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "needs logprobs to be true", "top_logprobs")
    prompt, tokens = render_chat(body, tokenizer, context_length)
    limit_field = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
    max_tokens: int | None = getattr(body, limit_field)
    if max_tokens == 0:
        raise ApiError(400, "must be at least 1", limit_field)
    room = _check_fits(tokens, None, context_length, prompt_field="messages")
    prompts = [_Prompt(tokens, min(max_tokens or room, room))]  # agents send one large limit, whatever the context
    grammar_field, rules = answer_rules(body, prompt.in_reasoning)
    with bad_request_on_error(grammar_field):
        grammar = tokenizer.chat_format.grammar(rules)
    params = _sampling_params(body, tokenizer, grammar, body.top_logprobs if body.logprobs else None)
    # Few answers come near the rest of the context, so without a limit their logprobs are counted as they grow.
    _check_logprobs_fit(body, prompts if max_tokens else [_Prompt(tokens, 0)], params)
    request = _generation_request(body, tokenizer, prompts, params)
    return replace(request, chat=tokenizer.chat_format.parser_config(rules), grammar_field=grammar_field)


def render_chat(body: Conversation, tokenizer: ModelTokenizer, context_length: int) -> tuple[Prompt, list[int]]:
    with bad_request_on_error("messages"):
        prompt = tokenizer.chat_format.render(to_conversation(body))
        tokens = tokenizer.encode(prompt.text, context_length, add_special_tokens=False)
    check_token_ids(tokenizer, tokens, "messages")
    return prompt, tokens


def check_token_ids(tokenizer: ModelTokenizer, tokens: list[int], field: str) -> None:
    if tokens and max(tokens) >= tokenizer.vocab_size:
        raise ApiError(400, f"token id {max(tokens)} is not below the vocabulary size, {tokenizer.vocab_size}", field)


def _check_logprobs_fit(body: GenerationBody, prompts: list[_Prompt], params: SamplingParams) -> None:
    """A stream keeps none of its answer's, but a prompt's are all in one event."""
    count = 0
    if params.prompt_logprobs is not None:
        count += sum(len(prompt.tokens) for prompt in prompts) * (1 + params.prompt_logprobs)
    if params.logprobs is not None and not body.stream:
        count += sum(prompt.max_tokens for prompt in prompts) * (1 + params.logprobs)
    check_kept_logprobs(body.n * count)


def _first_scored(body: GenerationBody, prompts: list[_Prompt]) -> list[int]:
    """For each prompt."""
    given = body.logprob_start_len
    starts = given if isinstance(given, list) else [given] * len(prompts)
    if len(starts) != len(prompts):
        raise ApiError(400, f"has {len(starts)} positions for {len(prompts)} prompts", "logprob_start_len")
    lengths = [len(prompt.tokens) for prompt in prompts]
    for start, length in zip(starts, lengths, strict=True):
        if start > length:
            raise ApiError(400, f"{start} is past the prompt's {length} tokens", "logprob_start_len")
    return [length if start < 0 else min(start + 1, length) for start, length in zip(starts, lengths, strict=True)]


def _check_fits(prompt: list[int], max_tokens: int | None, context_length: int, prompt_field: str) -> int:
    """Returns how many tokens the context has room for after the prompt."""
    if not prompt:
        raise ApiError(400, "has no tokens", prompt_field)
    room = context_length - len(prompt)
    needed = 1 if max_tokens is None else max_tokens
    if room < needed:
        with bad_request_on_error("max_tokens" if room > 0 else prompt_field):
            raise TextTooLongError(context_length, f"this is {len(prompt)} of prompt and {needed} to generate")
    return room


def _sampling_params(
    body: GenerationBody, tokenizer: ModelTokenizer, grammar: str | None, logprobs: int | None
) -> SamplingParams:
    """All but `max_tokens` and `seed`, which each choice has for itself."""
    left_out = {key: value for key, value in tokenizer.sampling_defaults.items() if key not in body.model_fields_set}
    body = body.model_copy(update=left_out)
    check_token_ids(tokenizer, list(body.logit_bias), "logit_bias")
    check_token_ids(tokenizer, body.stop_token_ids, "stop_token_ids")
    check_token_ids(tokenizer, body.allowed_token_ids or [], "allowed_token_ids")
    if body.allowed_token_ids and grammar:  # together they might allow no token at all
        raise ApiError(
            400, "cannot be used with structured output, or with forced or strict tools", "allowed_token_ids"
        )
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
        allowed_token_ids=tuple(body.allowed_token_ids or ()),
        stop_token_ids=(*eos_token_ids, *body.stop_token_ids),
        grammar=grammar,
        logprobs=logprobs,
        processed_logprobs=body.logprobs_mode == "processed_logprobs",
        prompt_logprobs=body.prompt_logprobs,
        routed_experts=body.return_routed_experts,
    )


def _generation_request(
    body: GenerationBody, tokenizer: ModelTokenizer, prompts: list[_Prompt], params: SamplingParams
) -> GenerationRequest:
    if any(body.min_tokens > prompt.max_tokens for prompt in prompts):
        raise ApiError(400, "is more than max_tokens", "min_tokens")
    if body.return_routed_experts:
        if any(prompt.max_tokens == 0 for prompt in prompts):
            raise ApiError(400, "needs at least one new token", "return_routed_experts")
        num_tokens = body.n * sum(len(prompt.tokens) + prompt.max_tokens for prompt in prompts)
        check_experts_fit(tokenizer.experts_shape, num_tokens)
    first_seed = secrets.randbits(48) if body.seed is None else body.seed
    seeds = [_wrap_int64(first_seed + index) for index in range(body.n)]  # so that each choice can be asked for alone
    stop_strings = [body.stop] if isinstance(body.stop, str) else body.stop
    return GenerationRequest(
        tokenizer=tokenizer,
        choices=[
            ChoiceRequest(
                prompt.tokens, replace(params, max_tokens=prompt.max_tokens, seed=seed, first_scored=first), prompt.echo
            )
            for prompt, first in zip(prompts, _first_scored(body, prompts), strict=True)
            for seed in seeds
        ],
        choices_per_prompt=body.n,
        seed=first_seed,
        cache_salt=body.cache_salt,
        stream=body.stream,
        stop_strings=[text for text in stop_strings if text],
        include_stop=body.include_stop_str_in_output or body.no_stop_trim,
        skip_special_tokens=body.skip_special_tokens,
        ignored_fields=body.ignored_fields(),
    )


def _wrap_int64(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63
