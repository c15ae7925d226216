"""Builds the prompts of a completion that has a `suffix`, whose answer is the text in between."""

from array import array
from typing import NamedTuple

from kvbaton.server.api.generation.prompts import check_token_ids, token_limit, truncate
from kvbaton.server.api.generation.schema import CompletionRequest
from kvbaton.server.api.http.errors import ApiError, bad_request_on_error
from kvbaton.text.detokenizer import PromptText, detokenize_prompt
from kvbaton.text.fill_in_the_middle import FillInTheMiddle
from kvbaton.text.tokenizer import ModelTokenizer

_MAX_REPEATED_TOKENS = 1 << 22  # of the suffix, over all the prompts


class FilledPrompt(NamedTuple):
    tokens: list[int]
    echo: PromptText | None


class SuffixPrompts:
    """Puts each of a request's prompts before its suffix: opening, prompt, marker, suffix, marker."""

    def __init__(
        self,
        body: CompletionRequest,
        tokenizer: ModelTokenizer,
        context_length: int,
        num_prompts: int,
    ) -> None:
        self._body = body
        self._tokenizer = tokenizer
        self._context_length = context_length
        self._token_limit = token_limit(body, context_length)
        with bad_request_on_error("suffix"):
            self._format = FillInTheMiddle(tokenizer)
            self._opening = self._format.opening(body.add_special_tokens)
            self._suffix = self._format.encode(body.suffix, self._token_limit)
        if body.echo and body.logprobs is not None:
            message = "cannot be used with both suffix and logprobs; prompt_logprobs scores all that the model reads"
            raise ApiError(400, message, "echo")
        if num_prompts * len(self._suffix) > _MAX_REPEATED_TOKENS:
            raise ApiError(400, f"may have at most {_MAX_REPEATED_TOKENS} tokens over all the prompts", "suffix")
        self.stop_token_ids = () if body.ignore_eos else self._format.stop_token_ids

    def build(self, prompt: str | list[int], max_new_tokens: int | None) -> FilledPrompt:
        if isinstance(prompt, str):
            with bad_request_on_error("prompt"):
                prompt = self._format.encode(prompt, self._token_limit)
        # Token ids come from /tokenize with the BOS that the opening has too.
        added = self._opening[:-1]
        prefix = prompt[len(added) :] if prompt[: len(added)] == added else prompt
        tokens = self._join(prefix, self._suffix)
        num_too_many = len(tokens) - len(truncate(self._body, tokens, self._context_length, max_new_tokens))
        if num_too_many:
            # Only the text that is furthest from the hole is cut, and never a marker.
            if self._body.truncation_side == "left":
                num_off_prefix = min(num_too_many, len(prefix))
            else:
                num_off_prefix = max(0, num_too_many - len(self._suffix))
            num_suffix_kept = max(0, len(self._suffix) - (num_too_many - num_off_prefix))
            prefix = prefix[num_off_prefix:]
            tokens = self._join(prefix, self._suffix[:num_suffix_kept])
        check_token_ids(self._tokenizer, tokens, "prompt")
        return FilledPrompt(tokens, self._echo(prefix, len(tokens)) if self._body.echo else None)

    def _join(self, prefix: list[int], suffix: list[int]) -> list[int]:
        return [*self._opening, *prefix, self._format.suffix_id, *suffix, self._format.middle_id]

    def _echo(self, prefix: list[int], num_tokens: int) -> PromptText:
        """Echoes only the prefix, which the answer continues. The other tokens take up no text."""
        echoed = detokenize_prompt(self._tokenizer, prefix)
        offsets = array("Q", [0] * len(self._opening))
        offsets.extend(echoed.offsets)
        offsets.extend([len(echoed.text)] * (num_tokens - len(offsets)))
        return PromptText(echoed.text, offsets)
