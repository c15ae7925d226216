"""Turns a body's sampling fields into the engine's parameters."""

from kvbaton.engine.scheduler.sequence import SequenceParams, ThinkingBudget
from kvbaton.server.api.generation.prompts import check_token_ids
from kvbaton.server.api.generation.schema import GenerationBody
from kvbaton.server.api.http.errors import ApiError, bad_request_on_error
from kvbaton.text.chat_parser import ChatParserConfig
from kvbaton.text.tokenizer import ModelTokenizer

_MAX_BAD_WORD_TOKENS = 1024  # more than the longest word that a body may have can take
_GREEDY_TEMPERATURE = 1e-5  # and below
_MIN_TOP_P = 1e-9  # so that a top_p of 0 keeps the likeliest token


def sequence_params(
    body: GenerationBody,
    tokenizer: ModelTokenizer,
    grammar: str | None,
    logprobs: int | None,
) -> SequenceParams:
    """Returns what all the choices share, which leaves out `max_tokens`, `first_scored` and `seed`."""
    body = _with_model_defaults(body, tokenizer)
    check_token_ids(tokenizer, list(body.logit_bias), "logit_bias")
    check_token_ids(tokenizer, body.stop_token_ids, "stop_token_ids")
    check_token_ids(tokenizer, body.allowed_token_ids or [], "allowed_token_ids")
    _check_one_mask(body, grammar)
    ignore_eos = body.ignore_eos and not grammar  # a grammar that has ended allows nothing else
    eos_token_ids = () if ignore_eos else tokenizer.eos_token_ids
    top_k_keeps_all = body.top_k <= 0 or body.top_k >= tokenizer.vocab_size
    return SequenceParams(
        min_tokens=body.min_tokens,
        temperature=body.temperature if body.temperature > _GREEDY_TEMPERATURE else 0.0,
        top_k=0 if top_k_keeps_all else body.top_k,
        top_p=max(body.top_p, _MIN_TOP_P),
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
        priority=tokenizer.request_rules.scheduled_priority(body.priority),
    )


def thinking_budget(
    num_tokens: int,
    tokenizer: ModelTokenizer,
    chat: ChatParserConfig,
) -> ThinkingBudget | None:
    """Returns the budget for the engine, or None if this answer cannot have a reasoning."""
    ids = tokenizer.added_ids
    tags = chat.call_format.tags
    if tags.think_close in ids:
        closing = [ids[tags.think_close]]
    else:
        closing = tokenizer.encode(tags.think_close, len(tags.think_close), add_special_tokens=False)
    can_be_closed = closing[0] in chat.markup.symbol_by_id
    if not can_be_closed and chat.in_reasoning:
        message = f"cannot be enforced, since this model has no token for {tags.think_close}"
        raise ApiError(400, message, "thinking_token_budget")
    can_be_reasoning = chat.in_reasoning or tags.think_open in ids
    if not can_be_closed or not can_be_reasoning:
        return None
    # Some models begin a call without closing their reasoning. The closing tag must not be forced
    # into the middle of such a call, so a call's tokens end the reasoning too.
    call_tokens = [ids[token] for token in chat.call_format.tokens if chat.tools and token in ids]
    return ThinkingBudget(
        num_tokens,
        start_token=None if chat.in_reasoning else ids[tags.think_open],
        end_tokens=(closing[0], *call_tokens),
        rest_of_tag=tuple(closing[1:]),
    )


def _with_model_defaults(body: GenerationBody, tokenizer: ModelTokenizer) -> GenerationBody:
    """Fills the fields that the request leaves out with the checkpoint's recommended settings."""
    defaults = tokenizer.sampling_defaults
    left_out = {name: defaults[name] for name in defaults.keys() - body.model_fields_set}
    return body.model_copy(update=left_out)


def _check_one_mask(body: GenerationBody, grammar: str | None) -> None:
    """Refuses two masks on the vocabulary at once, since together they might allow no token."""
    with_grammar = "cannot be used with structured output, or with forced or strict tools"
    if body.allowed_token_ids and grammar:
        raise ApiError(400, with_grammar, "allowed_token_ids")
    if body.bad_words and grammar:
        raise ApiError(400, with_grammar, "bad_words")
    if body.bad_words and body.allowed_token_ids:
        raise ApiError(400, "cannot be used with allowed_token_ids", "bad_words")


def _bad_word_tokens(words: list[str], tokenizer: ModelTokenizer) -> tuple[tuple[int, ...], ...]:
    """Returns two spellings of each word, since its tokens differ after a space."""
    texts = []
    for word in words:
        bare = word.lstrip() or word
        texts += [bare, f" {bare}"]
    spellings = []
    with bad_request_on_error("bad_words"):
        for text in texts:
            tokens = tokenizer.encode(text, _MAX_BAD_WORD_TOKENS, add_special_tokens=False)
            if tokens:
                spellings.append(tuple(tokens))
    return tuple(dict.fromkeys(spellings))
