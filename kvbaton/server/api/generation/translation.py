"""Builds the chat request that means the same as a request of the Responses or Messages API."""

from dataclasses import dataclass, field, replace
from typing import Any

from kvbaton.server.api.generation.field_names import FieldNames
from kvbaton.server.api.generation.media import media_error
from kvbaton.server.api.generation.prepare import prepare_chat
from kvbaton.server.api.generation.prompts import max_tokenized, render_chat
from kvbaton.server.api.generation.records import Record, as_text
from kvbaton.server.api.generation.request import GenerationRequest
from kvbaton.server.api.generation.schema import ChatRequest, SamplingBody
from kvbaton.server.api.http.body import Body, list_fields, validate_body, without_nulls
from kvbaton.server.api.http.json_object import Json
from kvbaton.text.tokenizer import ModelTokenizer

_COPIED_FIELDS = {*SamplingBody.model_fields, "chat_template_kwargs"}


def function_json(
    name: str,
    description: str | None,
    parameters: Json | None,
    strict: bool | None,
) -> Json:
    """Returns a function in chat's form. The model sees every key, so unset ones are left out."""
    function = {
        "name": name,
        "description": description,
        "parameters": parameters,
        "strict": strict or None,
    }
    return without_nulls(function)


def named_tool_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


@dataclass
class PartialMessage:
    """Holds a chat message whose content and reasoning may still grow. They are joined once, at the end."""

    role: str
    content: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    call_id: str | None = None

    def as_json(self) -> Json:
        message = {
            "role": self.role,
            "content": "".join(self.content),
            "reasoning_content": "".join(self.reasoning) or None,
            "tool_calls": self.calls or None,
            "tool_call_id": self.call_id,
        }
        return without_nulls(message)


class Translation:
    """Collects a chat request's messages and fields, as a dialect reads its own request.

    `field_names` maps chat's names to the dialect's, where they differ. `is_first_turn` says that
    the client has had no answer yet in this conversation.
    """

    def __init__(self, body: Body, field_names: dict[str, str], is_first_turn: bool) -> None:
        self.messages: list[PartialMessage] = []
        self.fields = body.model_dump(include=_COPIED_FIELDS, exclude_unset=True)
        self.ignored_fields = body.ignored_fields()
        self._is_first_turn = is_first_turn
        self._field_names = FieldNames(field_names, values_are_copied=False)

    @property
    def answer(self) -> PartialMessage | None:
        """Is the assistant's message, if the conversation so far ends with one."""
        if self.messages and self.messages[-1].role == "assistant":
            return self.messages[-1]
        return None

    def start_answer(self) -> PartialMessage:
        self.messages.append(PartialMessage("assistant"))
        return self.messages[-1]

    def continue_answer(self) -> PartialMessage:
        """Returns the assistant's message that ends the conversation, which is started if need be."""
        return self.answer or self.start_answer()

    def add_text(self, role: str, texts: list[str]) -> None:
        """Joins the texts, since some templates put nothing between two parts or two system messages."""
        if not texts:
            return
        text = "\n".join(texts)
        if role == "system" and self.messages and self.messages[-1].role == "system":
            self.messages[-1].content += ["\n\n", text]
        else:
            self.messages.append(PartialMessage(role, [text]))

    def add_call(self, call_id: str, name: str, arguments: Json | str) -> None:
        call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
        self.continue_answer().calls.append(call)

    def add_result(self, call_id: str, text: str) -> None:
        self.messages.append(PartialMessage("tool", [text], call_id=call_id))

    def offer(self, functions: list[Json]) -> None:
        self.fields["tools"] = [{"type": "function", "function": each} for each in functions]

    def text_of(self, value: Any, path: str) -> str:
        """Returns what the model sees of a value, and lists as ignored each part that is not text."""
        if isinstance(value, list):
            texts = [self.text_of(part, f"{path}[{index}]") for index, part in enumerate(value)]
            return "\n".join(texts)
        shown = as_text(value)
        if not shown.is_whole:
            self.ignored_fields.append(path)
        return shown.text

    def text_of_attachment(self, attachment: Record, path: str) -> str:
        """Refuses an image or a file in a first turn, where the client has no history to lose yet."""
        if self._is_first_turn and not as_text(attachment).is_whole:
            raise media_error(attachment.type, path)
        return self.text_of(attachment, path)

    def prepare(
        self,
        tokenizer: ModelTokenizer,
        context_length: int,
        allow_prefill_only: bool,
    ) -> GenerationRequest:
        with self._field_names.in_errors():
            body = self._chat_request()
            request = prepare_chat(body, tokenizer, context_length, allow_prefill_only)
        return replace(
            request,
            grammar_field=self._field_names.in_dialect(request.grammar_field),
            ignored_fields=list_fields(self.ignored_fields),
        )

    def count_tokens(self, tokenizer: ModelTokenizer, context_length: int) -> int:
        with self._field_names.in_errors():
            rendered = render_chat(self._chat_request(), tokenizer, max_tokenized(context_length))
        return len(rendered.tokens)

    def _chat_request(self) -> ChatRequest:
        messages = [message.as_json() for message in self.messages]
        return validate_body(ChatRequest, self.fields | {"messages": messages})
