"""Turns a body's sampling fields into the engine's parameters."""

from kvbaton.engine.scheduler.sequence import SequenceParams, ThinkingBudget
from kvbaton.server.api.generation.schema import GenerationBody
from kvbaton.server.api.http.errors import ApiError, bad_request_on_error
from kvbaton.text.chat_parser import ChatParserConfig
from kvbaton.text.markup import END_THINK, THINK
from kvbaton.text.tokenizer import ModelTokenizer

_MAX_BAD_WORD_TOKENS = 1024  # more than the longest word that a body may have can take


def check_token_ids(tokenizer: ModelTokenizer, tokens: list[int], field: str) -> None:
    if tokens and max(tokens) >= tokenizer.vocab_size:
        raise ApiError(400, f"token id {max(tokens)} is not below the vocabulary size, {tokenizer.vocab_size}", field)


def sampling_params(
    body: GenerationBody, tokenizer: ModelTokenizer, grammar: str | None, logprobs: int | None
) -> SequenceParams:
    """Returns what all the choices share, which leaves out `max_tokens`, `first_scored` and `seed`."""
    left_out = {key: value for key, value in tokenizer.sampling_defaults.items() if key not in body.model_fields_set}
    body = body.model_copy(update=left_out)
    check_token_ids(tokenizer, list(body.logit_bias), "logit_bias")
    check_token_ids(tokenizer, body.stop_token_ids, "stop_token_ids")
    check_token_ids(tokenizer, body.allowed_token_ids or [], "allowed_token_ids")
    _check_one_mask(body, grammar)
    ignore_eos = body.ignore_eos and not grammar  # a grammar that has ended allows nothing else
    eos_token_ids = () if ignore_eos else tokenizer.eos_token_ids
    return SequenceParams(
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
        bad_words=_bad_word_tokens(body.bad_words, tokenizer),
        stop_token_ids=(*eos_token_ids, *body.stop_token_ids),
        grammar=grammar,
        logprobs=logprobs,
        processed_logprobs=body.logprobs_mode == "processed_logprobs",
        prompt_logprobs=body.prompt_logprobs,
        routed_experts=body.return_routed_experts,
    )


def thinking_budget(num_tokens: int, tokenizer: ModelTokenizer, chat: ChatParserConfig) -> ThinkingBudget | None:
    """Returns None if this answer cannot have a reasoning to limit."""
    ids = tokenizer.added_ids
    if END_THINK not in ids and chat.in_reasoning:
        message = f"cannot be enforced, since this model has no token for {END_THINK}"
        raise ApiError(400, message, "thinking_token_budget")
    if END_THINK not in ids or not (chat.in_reasoning or THINK in ids):
        return None
    # Some models begin a call without closing their reasoning. No tag may be forced into the middle of that.
    call_tokens = [ids[token] for token in chat.call_format.tokens if chat.tools and token in ids]
    return ThinkingBudget(
        num_tokens,
        start_token=None if chat.in_reasoning else ids[THINK],
        end_tokens=(ids[END_THINK], *call_tokens),
    )


def _check_one_mask(body: GenerationBody, grammar: str | None) -> None:
    """Any two of these together might allow no token at all."""
    with_grammar = "cannot be used with structured output, or with forced or strict tools"
    if body.allowed_token_ids and grammar:
        raise ApiError(400, with_grammar, "allowed_token_ids")
    if body.bad_words and grammar:
        raise ApiError(400, with_grammar, "bad_words")
    if body.bad_words and body.allowed_token_ids:
        raise ApiError(400, "cannot be used with allowed_token_ids", "bad_words")


def _bad_word_tokens(words: list[str], tokenizer: ModelTokenizer) -> tuple[tuple[int, ...], ...]:
    """A word has other tokens after a space than at the start of a line, so both spellings are banned."""
    bare = [word.lstrip() or word for word in words]
    with bad_request_on_error("bad_words"):
        spellings = [
            tuple(tokenizer.encode(text, _MAX_BAD_WORD_TOKENS, add_special_tokens=False))
            for word in bare
            for text in (word, f" {word}")
        ]
    return tuple(dict.fromkeys(filter(None, spellings)))
