"""Writes deltas as the JSON of OpenAI's completions and chat completions."""

import time
from collections.abc import Iterable, Iterator
from functools import cached_property

from msgspec.json import encode

from kvbaton.server.api.generation.choice import Delta
from kvbaton.server.api.generation.conversation import offered_tools
from kvbaton.server.api.generation.generation import Generation
from kvbaton.server.api.generation.logprobs import by_token_id, num_alternatives, whole_prompt
from kvbaton.server.api.generation.routed_experts import encode_experts
from kvbaton.server.api.generation.schema import ChatRequest, GenerationBody
from kvbaton.server.api.http.errors import ApiError
from kvbaton.server.api.http.json_object import Json
from kvbaton.server.api.http.lazy_json import encode_lazily
from kvbaton.server.api.http.sse import END_OF_STREAM, KEEP_ALIVE_COMMENT, data_event, end_with_error
from kvbaton.server.api.openai.logprobs import LogprobWriter
from kvbaton.server.api.openai.tool_calls import ToolCallWriter
from kvbaton.text.chat_parser import Part, PartKind

_TEXT_PLACEHOLDER = "\0"


class OpenAIFormatter:
    def __init__(self, generation: Generation, body: GenerationBody) -> None:
        self._generation = generation
        self._request = generation.request
        self._tokenizer = generation.request.tokenizer
        self._body = body
        self._created = int(time.time())
        self._logprobs = LogprobWriter(self._tokenizer, body.return_tokens_as_token_ids)
        self._uses_functions = isinstance(body, ChatRequest) and body.uses_functions
        tools = offered_tools(body) if isinstance(body, ChatRequest) else []
        self._custom_names = {tool.name for tool in tools if tool.type == "custom"}
        self._events_have_only_text = not (
            body.return_token_ids
            or body.return_draft_marks
            or body.return_routed_experts
            or body.stream_options.continuous_usage_stats
            or any(choice.params.logprobs is not None for choice in self._request.choices)
        )
        # The rest is kept by a choice's index.
        self._has_prompt_fields: set[int] = set()
        self._has_first_event: set[int] = set()
        self._call_writers: dict[int, ToolCallWriter] = {}  # from a choice's first delta on
        # A template is an event's bytes before and after its text.
        self._templates: dict[tuple[int, PartKind], list[bytes]] = {}

    def whole(self, totals: list[Delta]) -> Iterator[bytes]:
        """Encodes the choices one by one, between the header's fields and the closing fields."""
        yield encode(self._header).removesuffix(b"}") + b',"choices":['
        for index, total in enumerate(totals):
            if index:
                yield b","
            yield from encode_lazily(self._choice(index, total))
        closing_fields = self._chat_prompt_fields(totals[0])
        closing_fields["usage"] = self._usage()
        closing_fields["stats"] = self._generation.stats()
        closing_pieces = encode_lazily(closing_fields)
        yield b"]," + next(closing_pieces).removeprefix(b"{")
        yield from closing_pieces

    def events(self, index: int, delta: Delta) -> Iterable[bytes]:
        """Uses a template for an event that differs from the last only in its text, as most do."""
        is_in_the_middle = index in self._has_first_event and not delta.finish_reason
        if self._events_have_only_text and is_in_the_middle and len(delta.parts) == 1:
            kind, text = delta.parts[0]
            if kind in ("content", "reasoning"):
                template = self._templates.get((index, kind)) or self._make_template(index, kind)
                return [encode(text).join(template)]
        return self._full_events(index, delta)

    def keep_alive(self) -> bytes:
        return KEEP_ALIVE_COMMENT

    def error_events(self, error: ApiError) -> bytes:
        return end_with_error(error)

    @cached_property
    def _header(self) -> Json:
        """Is made at the first delta, since only then are the weights known."""
        object_type = "text_completion"
        if self._request.chat:
            object_type = "chat.completion.chunk" if self._body.stream else "chat.completion"
        return {
            "id": self._generation.id,
            "object": object_type,
            "created": self._created,
            "model": self._tokenizer.model_name,
            "system_fingerprint": self._generation.weights.system_fingerprint,
        }

    def _make_template(self, index: int, kind: PartKind) -> list[bytes]:
        chunk = self._chunk(index, Delta([Part(kind, _TEXT_PLACEHOLDER)]))
        event = b"".join(data_event(chunk))
        self._templates[index, kind] = event.split(encode(_TEXT_PLACEHOLDER))
        return self._templates[index, kind]

    def _full_events(self, index: int, delta: Delta) -> Iterator[bytes]:
        chunk = self._chunk(index, delta)
        self._has_first_event.add(index)
        if not self._generation.finished:
            yield from data_event(chunk)
            return
        chunks = [chunk]
        if self._body.stream_options.include_usage:
            chunks.append(self._header | {"choices": [], "usage": self._usage()})
        chunks[-1]["stats"] = self._generation.stats()
        for chunk in chunks:
            yield from data_event(chunk)
        yield END_OF_STREAM

    def _chunk(self, index: int, delta: Delta) -> Json:
        chunk = self._header | {"choices": [self._choice(index, delta)]}
        chunk |= self._chat_prompt_fields(delta)
        if self._body.stream_options.continuous_usage_stats:
            chunk["usage"] = self._usage()
        elif self._body.stream_options.include_usage:
            chunk["usage"] = None
        return chunk

    def _choice(self, index: int, delta: Delta) -> Json:
        request = self._request
        asked = request.choices[index]
        choice: Json = {"index": index, "seed": asked.params.seed}
        if request.chat:
            choice["delta" if request.stream else "message"] = self._message(index, delta)
        else:
            choice["text"] = "".join(part.text for part in delta.parts)
        if asked.params.logprobs is None:
            choice["logprobs"] = None
        elif request.chat:
            choice["logprobs"] = self._logprobs.for_chat(delta)
        else:
            choice["logprobs"] = self._logprobs.for_completion(asked, delta)
        called_function = self._uses_functions and delta.finish_reason == "tool_calls"
        choice["finish_reason"] = "function_call" if called_function else delta.finish_reason
        if self._body.return_token_ids:
            choice["token_ids"] = delta.tokens.tolist()
        if self._body.return_draft_marks:
            choice["draft_marks"] = delta.draft_marks
        if self._body.return_routed_experts:
            choice["routed_experts"] = encode_experts(delta.routed_experts)
        if not request.chat:
            choice |= self._prompt_fields(index, delta)
        return choice

    def _message(self, index: int, delta: Delta) -> Json:
        message: Json = {}
        if index not in self._call_writers:
            self._call_writers[index] = ToolCallWriter(self._custom_names, self._request.stream)
            message = {"role": "assistant", "content": ""}
        for kind, text in delta.parts:
            if kind in ("content", "reasoning"):
                message[kind] = message.get(kind, "") + text
        if "reasoning" in message:
            # vLLM's clients read `reasoning`, and SGLang's read `reasoning_content`.
            message["reasoning_content"] = message["reasoning"]
        calls = self._call_writers[index].add(delta.parts, is_last=delta.finish_reason is not None)
        if calls and self._uses_functions:
            message["function_call"] = calls[0]["function"]
        elif calls:
            message["tool_calls"] = calls
        if not self._request.stream:
            if calls and not message["content"]:
                message["content"] = None
            message["refusal"] = None
        return message

    def _chat_prompt_fields(self, delta: Delta) -> Json:
        """Returns the prompt's fields for the top level, where a chat has them. It has only one prompt."""
        return self._prompt_fields(0, delta) if self._request.chat else {}

    def _prompt_fields(self, index: int, delta: Delta) -> Json:
        """Returns vLLM's fields about the prompt, once for each choice: in a stream, in its first event."""
        fields: Json = {}
        if index in self._has_prompt_fields:
            return fields
        self._has_prompt_fields.add(index)
        choice = self._request.choices[index]
        if self._body.return_token_ids:
            fields["prompt_token_ids"] = iter(choice.prompt)
        if self._body.prompt_logprobs is not None:
            # With `echo`, the entries may have more alternatives than this field asks for.
            num_top = num_alternatives(self._body.prompt_logprobs, self._tokenizer, "prompt_logprobs")
            entries = whole_prompt(choice, delta.prompt_logprobs)
            fields["prompt_logprobs"] = (by_token_id(each, num_top, self._tokenizer) for each in entries)
        return fields

    def _usage(self) -> Json:
        usage = self._generation.usage()
        fields: Json = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }
        if self._request.chat:
            fields["completion_tokens_details"] = {"reasoning_tokens": usage.reasoning_tokens}
        return fields
