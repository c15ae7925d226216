"""What the Responses and Messages APIs share on the way in. Each writes the chat request that means the same."""

from dataclasses import dataclass, field, replace
from typing import Any

from kvbaton.server.api.generation.field_names import FieldNames
from kvbaton.server.api.generation.media import media_error
from kvbaton.server.api.generation.prepare import prepare_chat, render_chat
from kvbaton.server.api.generation.records import Record, show
from kvbaton.server.api.generation.request import GenerationRequest
from kvbaton.server.api.generation.schema import ChatRequest, SamplingBody
from kvbaton.server.api.http.body import Body, list_fields, validate_body
from kvbaton.server.api.http.json_object import Json
from kvbaton.text.tokenizer import ModelTokenizer


@dataclass
class DraftMessage:
    """A chat message whose content and reasoning may still grow. Their pieces are joined once, at the end."""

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
        return {key: value for key, value in message.items() if value is not None}


class Translation:
    """A chat request in the making. `field_names` maps chat's names to the dialect's, where they differ."""

    def __init__(self, body: Body, field_names: dict[str, str], is_first_turn: bool) -> None:
        self.messages: list[DraftMessage] = []
        self.fields = body.model_dump(include={*SamplingBody.model_fields, "chat_template_kwargs"}, exclude_unset=True)
        self.ignored_fields = body.ignored_fields()
        self.is_first_turn = is_first_turn
        self._field_names = FieldNames(field_names, values_are_copied=False)

    @property
    def answer(self) -> DraftMessage | None:
        """The assistant's message, if the conversation so far ends with one."""
        return self.messages[-1] if self.messages and self.messages[-1].role == "assistant" else None

    def start_answer(self) -> DraftMessage:
        self.messages.append(DraftMessage("assistant"))
        return self.messages[-1]

    def add_text(self, role: str, texts: list[str]) -> None:
        """Joins the texts, since some templates put nothing between two parts, or between two system messages."""
        if not texts:
            return
        text = "\n".join(texts)
        if role == "system" and self.messages and self.messages[-1].role == "system":
            self.messages[-1].content += ["\n\n", text]
        else:
            self.messages.append(DraftMessage(role, [text]))

    def add_call(self, call_id: str, name: str, arguments: Json | str) -> None:
        answer = self.answer or self.start_answer()
        answer.calls.append({"id": call_id, "function": {"name": name, "arguments": arguments}})

    def add_result(self, call_id: str, text: str) -> None:
        self.messages.append(DraftMessage("tool", [text], call_id=call_id))

    def offer(self, functions: list[Json]) -> None:
        """A function is shown to the model as it is written, so what the client did not give is left out."""
        given = [{key: value for key, value in function.items() if value is not None} for function in functions]
        self.fields["tools"] = [{"type": "function", "function": function} for function in given]

    def text_of(self, value: Any, path: str) -> str:
        """Returns the text that the model sees of a value, and lists the path of each part that is not all text."""
        if isinstance(value, list):
            return "\n".join(self.text_of(part, f"{path}[{index}]") for index, part in enumerate(value))
        shown = show(value)
        if not shown.is_whole:
            self.ignored_fields.append(path)
        return shown.text

    def text_of_attachment(self, attachment: Record, path: str) -> str:
        """Refuses an image or a file that a conversation starts with, since its client has no history to lose yet."""
        if self.is_first_turn and not show(attachment).is_whole:
            raise media_error(attachment.type, path)
        return self.text_of(attachment, path)

    def prepare(self, tokenizer: ModelTokenizer, context_length: int, allow_prefill_only: bool) -> GenerationRequest:
        with self._field_names.in_errors():
            request = prepare_chat(
                self._chat_request(), tokenizer, context_length, allow_prefill_only=allow_prefill_only
            )
        grammar_field = self._field_names.in_dialect(request.grammar_field)
        return replace(request, grammar_field=grammar_field, ignored_fields=list_fields(self.ignored_fields))

    def count_tokens(self, tokenizer: ModelTokenizer, max_tokens: int) -> int:
        with self._field_names.in_errors():
            _, tokens = render_chat(self._chat_request(), tokenizer, max_tokens)
        return len(tokens)

    def _chat_request(self) -> ChatRequest:
        return validate_body(ChatRequest, self.fields | {"messages": [each.as_json() for each in self.messages]})
