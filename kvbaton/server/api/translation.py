"""What the Responses and Messages APIs share on the way in. Each writes the chat request that means the same."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from pydantic import Field

from kvbaton.server.api.body import MAX_LISTED_FIELDS, Body, validate_body
from kvbaton.server.api.errors import ApiError
from kvbaton.server.api.openai.prepare import prepare_chat, render_chat
from kvbaton.server.api.openai.schema import ChatRequest, SamplingBody
from kvbaton.server.api.request import GenerationRequest
from kvbaton.text.tokenizer import ModelTokenizer

Json = dict[str, Any]


class ResultPart(Body):
    """Of what a tool returned."""

    type: str = Field(max_length=64)
    text: str | None = None


class Translation:
    """A chat request in the making. `field_names` maps chat's names to the dialect's, where they differ."""

    def __init__(self, body: Body, field_names: dict[str, str]) -> None:
        self.messages: list[Json] = []
        self.fields = body.model_dump(include={*SamplingBody.model_fields, "chat_template_kwargs"}, exclude_unset=True)
        self.ignored_fields = body.ignored_fields()
        self._field_names = field_names

    def add_text(self, role: str, texts: list[str]) -> None:
        if texts:
            self.messages.append({"role": role, "content": [{"type": "text", "text": text} for text in texts]})

    def add_result(self, call_id: str, result: list[ResultPart] | str, path: str) -> None:
        """An image becomes a note. Agents send their whole history, so refusing it would fail every later turn."""
        texts = [result] if isinstance(result, str) else []
        for index, part in enumerate([] if isinstance(result, str) else result):
            if part.text is None:
                self.ignored_fields.append(f"{path}[{index}]")
            texts.append(f"[{part.type} left out: this model reads only text]" if part.text is None else part.text)
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": "\n".join(texts)})

    def prepare(self, tokenizer: ModelTokenizer, context_length: int) -> GenerationRequest:
        with self._errors_in_own_names():
            request = prepare_chat(self._chat_request(), tokenizer, context_length)
        grammar_field = self._own_name(request.grammar_field)
        return replace(request, grammar_field=grammar_field, ignored_fields=self.ignored_fields[:MAX_LISTED_FIELDS])

    def count_tokens(self, tokenizer: ModelTokenizer, max_tokens: int) -> int:
        with self._errors_in_own_names():
            _, tokens = render_chat(self._chat_request(), tokenizer, max_tokens)
        return len(tokens)

    def _chat_request(self) -> ChatRequest:
        return validate_body(ChatRequest, self.fields | {"messages": self.messages})

    def _own_name(self, path: str) -> str:
        """Only the top of the path is kept, since the client's messages and tools are not numbered as chat's are."""
        name = path.partition(".")[0].partition("[")[0]
        return self._field_names.get(name, name)

    @contextmanager
    def _errors_in_own_names(self) -> Iterator[None]:
        try:
            yield
        except ApiError as error:
            error.param = error.param and self._own_name(error.param)
            raise
