"""Writes a choice's logprobs in the two forms that chat and completions have."""

from collections.abc import Iterator

from kvbaton.server.api.generation.choice import Delta
from kvbaton.server.api.generation.logprobs import TokenLogprob, whole_prompt
from kvbaton.server.api.generation.request import ChoiceRequest
from kvbaton.server.api.http.json_object import Json
from kvbaton.text.tokenizer import ModelTokenizer


class LogprobWriter:
    """Gives each array as a generator, which `encode_lazily` reads a piece at a time."""

    def __init__(self, tokenizer: ModelTokenizer, labels_with_ids: bool) -> None:
        self._tokenizer = tokenizer
        self._labels_with_ids = labels_with_ids

    def for_chat(self, delta: Delta) -> Json:
        return {"content": self._chat_entries(delta), "refusal": None}

    def for_completion(self, choice: ChoiceRequest, delta: Delta) -> Json:
        def entries() -> Iterator[TokenLogprob]:
            if choice.echo:
                yield from whole_prompt(choice, delta.prompt_logprobs)
            yield from delta.logprobs

        return {
            "tokens": (self._label(entry.token) for entry in entries()),
            "token_logprobs": (entry.logprob.value if entry.logprob else None for entry in entries()),
            "top_logprobs": (self._top_by_label(entry, choice.params.logprobs) for entry in entries()),
            "text_offset": (entry.text_offset for entry in entries()),
        }

    def _label(self, token: int) -> str:
        return f"token_id:{token}" if self._labels_with_ids else self._tokenizer.token_label(token)

    def _chat_entries(self, delta: Delta) -> Iterator[Json]:
        for token, logprob, _ in delta.logprobs:
            if logprob:
                entry = self._chat_entry(token, logprob.value)
                entry["top_logprobs"] = [self._chat_entry(other, value) for other, value in logprob.top]
                yield entry

    def _chat_entry(self, token: int, value: float) -> Json:
        token_bytes = list(self._tokenizer.token_bytes(token))
        return {"token": self._label(token), "logprob": value, "bytes": token_bytes}

    def _top_by_label(self, entry: TokenLogprob, count: int | None) -> dict[str, float] | None:
        """Returns the `count` likeliest tokens, and always the entry's own token too."""
        if entry.logprob is None:
            return None
        top = {self._label(token): value for token, value in entry.logprob.top[:count]}
        top[self._label(entry.token)] = entry.logprob.value
        return top
