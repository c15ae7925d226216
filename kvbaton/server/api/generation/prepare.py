"""Turns a body into token ids and sampling parameters. Whatever a worker would refuse is refused here.

Grammars are the exception: they are only written here, and `GrammarChecker` has them compiled.
"""

from dataclasses import replace
from typing import NamedTuple, cast

from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.server.api.generation.constraints import answer_rules, content_constraint
from kvbaton.server.api.generation.conversation import to_conversation
from kvbaton.server.api.generation.conversation_schema import ConversationBody
from kvbaton.server.api.generation.logprobs import check_kept_logprobs
from kvbaton.server.api.generation.request import ChoiceRequest, GenerationRequest
from kvbaton.server.api.generation.routed_experts import check_experts_fit
from kvbaton.server.api.generation.salts import narrow_salt
from kvbaton.server.api.generation.sampling_params import check_token_ids, sampling_params, thinking_budget
from kvbaton.server.api.generation.schema import MAX_CHOICES, ChatRequest, CompletionRequest, GenerationBody
from kvbaton.server.api.generation.seeds import choice_seeds
from kvbaton.server.api.http.errors import ApiError, bad_request_on_error
from kvbaton.text.detokenizer import PromptText, detokenize_prompt
from kvbaton.text.formats.chat_format import AnswerRules, Prompt
from kvbaton.text.tokenizer import ModelTokenizer, TextTooLongError

_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's
_MAX_TOKENIZED = 1 << 19


class _Prompt(NamedTuple):
    tokens: list[int]
    max_tokens: int
    echo: PromptText | None = None


def prepare_completion(
    body: CompletionRequest,
    tokenizer: ModelTokenizer,
    context_length: int,
    default_max_tokens: int | None = _DEFAULT_COMPLETION_TOKENS,
) -> GenerationRequest:
    """A `default_max_tokens` of None stands for the rest of the context."""
    if body.suffix:
        raise ApiError(400, "is not supported", "suffix")
    if body.best_of not in (None, body.n):
        raise ApiError(400, "is not supported", "best_of")
    is_batch = isinstance(body.prompt, list) and body.prompt and not isinstance(body.prompt[0], int)
    given = cast(list[str | list[int]], body.prompt if is_batch else [body.prompt])
    if len(given) * body.n > MAX_CHOICES:
        raise ApiError(400, f"prompts times n may be at most {MAX_CHOICES}", "prompt")
    limit = default_max_tokens if body.max_tokens is None else body.max_tokens
    most_tokens = _most_tokenized(body, context_length)
    prompts = []
    for prompt in given:
        with bad_request_on_error("prompt"):
            tokens = (
                tokenizer.encode(prompt, most_tokens, body.add_special_tokens) if isinstance(prompt, str) else prompt
            )
        check_token_ids(tokenizer, tokens, "prompt")
        tokens = _truncate(body, tokens, context_length, limit)
        room = _check_fits(tokens, body.max_tokens, context_length, prompt_field="prompt")
        prompts.append(_Prompt(tokens, room if limit is None else min(limit, room)))
    grammar_field, content_rule = content_constraint(body)
    with bad_request_on_error(grammar_field):
        grammar = tokenizer.chat_format.grammar(AnswerRules(content_rule=content_rule)) if content_rule else None
    params = sampling_params(body, tokenizer, grammar, body.logprobs)
    if body.echo and body.logprobs is not None:
        params = replace(params, prompt_logprobs=max(body.logprobs, body.prompt_logprobs or 0))
    _check_logprobs_fit(body, prompts, params, has_limit=limit is not None)
    if body.echo:
        prompts = [prompt._replace(echo=detokenize_prompt(tokenizer, prompt.tokens)) for prompt in prompts]
    return replace(_generation_request(body, tokenizer, prompts, params), grammar_field=grammar_field)


def prepare_chat(
    body: ChatRequest, tokenizer: ModelTokenizer, context_length: int, allow_prefill_only: bool = False
) -> GenerationRequest:
    """With `allow_prefill_only`, a limit of 0 tokens computes the prompt's pages, which warms the cache."""
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "needs logprobs to be true", "top_logprobs")
    limit_field = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
    limit: int | None = getattr(body, limit_field)
    if limit == 0 and not allow_prefill_only:
        raise ApiError(400, "must be at least 1", limit_field)
    prompt, all_tokens = render_chat(body, tokenizer, _most_tokenized(body, context_length))
    tokens = _truncate(body, all_tokens, context_length, limit)
    has_lost_its_end = len(tokens) < len(all_tokens) and body.truncation_side == "right"
    room = _check_fits(tokens, None, context_length, prompt_field="messages")
    max_tokens = room if limit is None else min(limit, room)  # agents send one large limit, whatever the context
    grammar_field, rules = answer_rules(body, prompt.in_reasoning and not has_lost_its_end)
    with bad_request_on_error(grammar_field):
        grammar = tokenizer.chat_format.grammar(rules)
    parser_config = tokenizer.chat_format.parser_config(rules)
    params = sampling_params(body, tokenizer, grammar, body.top_logprobs if body.logprobs else None)
    if body.max_reasoning_tokens is not None and body.max_reasoning_tokens < max_tokens:
        params = replace(params, thinking_budget=thinking_budget(body.max_reasoning_tokens, tokenizer, parser_config))
    prompts = [_Prompt(tokens, max_tokens)]
    _check_logprobs_fit(body, prompts, params, has_limit=limit is not None)
    if max_tokens == 0:
        # A sequence that wants nothing is never run. Scoring its last token needs every page before that.
        params = replace(params, prompt_logprobs=0)
        body = body.model_copy(update={"logprob_start_len": max(len(tokens) - 2, 0)})
    request = _generation_request(body, tokenizer, prompts, params)
    return replace(request, chat=parser_config, grammar_field=grammar_field)


def render_chat(body: ConversationBody, tokenizer: ModelTokenizer, context_length: int) -> tuple[Prompt, list[int]]:
    with bad_request_on_error("messages"):
        prompt = tokenizer.chat_format.render(to_conversation(body))
        tokens = tokenizer.encode(prompt.text, context_length, add_special_tokens=False)
    check_token_ids(tokenizer, tokens, "messages")
    return prompt, tokens


def max_tokenized(context_length: int) -> int:
    """Returns the token limit for a text that may exceed the context: one to count, or to truncate."""
    return max(context_length, _MAX_TOKENIZED)


def _most_tokenized(body: GenerationBody, context_length: int) -> int:
    """Returns the length past which a text is refused without being tokenised whole."""
    return context_length if body.truncate_prompt_tokens is None else max_tokenized(context_length)


def _truncate(body: GenerationBody, tokens: list[int], context_length: int, max_tokens: int | None) -> list[int]:
    num_kept = body.truncate_prompt_tokens
    if num_kept == -1:
        num_kept = context_length - (1 if max_tokens is None else max_tokens)
        if num_kept < 1:
            message = f"is -1, but {max_tokens} new tokens leave no room for a prompt in a context of {context_length}"
            raise ApiError(400, message, "truncate_prompt_tokens")
    if num_kept is None or len(tokens) <= num_kept:
        return tokens
    return tokens[:num_kept] if body.truncation_side == "right" else tokens[len(tokens) - num_kept :]


def _check_logprobs_fit(body: GenerationBody, prompts: list[_Prompt], params: SequenceParams, has_limit: bool) -> None:
    """A stream keeps none of its answer's logprobs, but a prompt's are all in one event.

    Few answers come near the rest of the context, so those without a limit are only counted as they grow.
    """
    count = 0
    if params.prompt_logprobs is not None:
        count += sum(len(prompt.tokens) for prompt in prompts) * (1 + params.prompt_logprobs)
    if params.logprobs is not None and has_limit and not body.stream:
        count += sum(prompt.max_tokens for prompt in prompts) * (1 + params.logprobs)
    check_kept_logprobs(body.n * count)


def _first_scored(body: GenerationBody, prompts: list[_Prompt]) -> list[int]:
    """Returns, for each prompt, the position of the first token that gets a logprob."""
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


def _prompt_ids(body: GenerationBody, num_prompts: int) -> list[str]:
    given = body.rid or body.request_id or []
    ids = [given] * num_prompts if isinstance(given, str) else given
    if ids and len(ids) != num_prompts:
        raise ApiError(400, f"has {len(ids)} ids for {num_prompts} prompts", "rid")
    return ids


def _generation_request(
    body: GenerationBody, tokenizer: ModelTokenizer, prompts: list[_Prompt], params: SequenceParams
) -> GenerationRequest:
    if any(body.min_tokens > prompt.max_tokens for prompt in prompts):
        raise ApiError(400, "is more than max_tokens", "min_tokens")
    if body.return_routed_experts:
        if any(prompt.max_tokens == 0 for prompt in prompts):
            raise ApiError(400, "needs at least one new token", "return_routed_experts")
        num_tokens = body.n * sum(len(prompt.tokens) + prompt.max_tokens for prompt in prompts)
        check_experts_fit(tokenizer.experts_shape, num_tokens)
    stop_strings = [body.stop] if isinstance(body.stop, str) else body.stop
    return GenerationRequest(
        tokenizer=tokenizer,
        choices=[
            ChoiceRequest(
                prompt.tokens, replace(params, max_tokens=prompt.max_tokens, seed=seed, first_scored=first), prompt.echo
            )
            for prompt, first in zip(prompts, _first_scored(body, prompts), strict=True)
            for seed in choice_seeds(body.seed, body.n)
        ],
        choices_per_prompt=body.n,
        cache_salt=narrow_salt(body.cache_salt, "extra_key", body.extra_key) if body.extra_key else body.cache_salt,
        stream=body.stream,
        stop_strings=[text for text in stop_strings if text],
        include_stop=body.include_stop_str_in_output or body.no_stop_trim,
        skip_special_tokens=body.skip_special_tokens,
        ignored_fields=body.ignored_fields(),
        prompt_ids=_prompt_ids(body, len(prompts)),
    )
