"""Tokenises a prompt or a conversation, and fits the tokens into the context."""

from typing import NamedTuple

from kvbaton.server.api.generation.conversation import to_conversation
from kvbaton.server.api.generation.conversation_schema import ConversationBody
from kvbaton.server.api.generation.schema import GenerationBody
from kvbaton.server.api.http.errors import ApiError, bad_request_on_error
from kvbaton.text.tokenizer import ModelTokenizer, TextTooLongError

_MAX_TOKENIZED = 1 << 19


class RenderedChat(NamedTuple):
    tokens: list[int]
    in_reasoning: bool  # the prompt ends inside an open reasoning


def max_tokenized(context_length: int) -> int:
    """Returns the limit for a text that may exceed the context, being only counted or truncated."""
    return max(context_length, _MAX_TOKENIZED)


def token_limit(body: GenerationBody, context_length: int) -> int:
    """Returns the length past which a prompt is refused without being tokenised whole."""
    if body.truncate_prompt_tokens is None:
        return context_length
    return max_tokenized(context_length)


def check_token_ids(tokenizer: ModelTokenizer, tokens: list[int], field: str) -> None:
    if tokens and max(tokens) >= tokenizer.vocab_size:
        message = f"token id {max(tokens)} is not below the vocabulary size, {tokenizer.vocab_size}"
        raise ApiError(400, message, field)


def encode_prompt(
    prompt: str | list[int],
    tokenizer: ModelTokenizer,
    max_tokens: int,
    add_special_tokens: bool,
) -> list[int]:
    if isinstance(prompt, str):
        with bad_request_on_error("prompt"):
            prompt = tokenizer.encode(prompt, max_tokens, add_special_tokens)
    check_token_ids(tokenizer, prompt, "prompt")
    return prompt


def render_chat(body: ConversationBody, tokenizer: ModelTokenizer, max_tokens: int) -> RenderedChat:
    with bad_request_on_error("messages"):
        prompt = tokenizer.chat_format.render(to_conversation(body))
        tokens = tokenizer.encode(prompt.text, max_tokens, add_special_tokens=False)
    check_token_ids(tokenizer, tokens, "messages")
    return RenderedChat(tokens, prompt.in_reasoning)


def truncate(
    body: GenerationBody,
    tokens: list[int],
    context_length: int,
    max_new_tokens: int | None,
) -> list[int]:
    """Applies the body's `truncate_prompt_tokens`, if it has any."""
    num_kept = body.truncate_prompt_tokens
    if num_kept == -1:
        num_kept = context_length - (1 if max_new_tokens is None else max_new_tokens)
        if num_kept < 1:
            message = (
                f"is -1, but {max_new_tokens} new tokens leave no room for a prompt in a context of {context_length}"
            )
            raise ApiError(400, message, "truncate_prompt_tokens")
    if num_kept is None or len(tokens) <= num_kept:
        return tokens
    if body.truncation_side == "right":
        return tokens[:num_kept]
    return tokens[len(tokens) - num_kept :]


def room_for_answer(
    prompt: list[int],
    max_new_tokens: int | None,
    context_length: int,
    prompt_field: str,
) -> int:
    """Returns how many tokens fit after the prompt, or refuses if `max_new_tokens` (or one) do not."""
    if not prompt:
        raise ApiError(400, "has no tokens", prompt_field)
    room = context_length - len(prompt)
    needed = 1 if max_new_tokens is None else max_new_tokens
    if room < needed:
        detail = f"this is {len(prompt)} of prompt and {needed} to generate"
        with bad_request_on_error("max_tokens" if room > 0 else prompt_field):
            raise TextTooLongError(context_length, detail)
    return room
