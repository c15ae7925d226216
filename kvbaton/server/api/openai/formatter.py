"""Deltas as OpenAI's JSON."""

import time
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain
from typing import Literal

from msgspec.json import encode

from kvbaton.server.api.generation.choice import Delta
from kvbaton.server.api.generation.conversation import offered_tools
from kvbaton.server.api.generation.generation import Generation
from kvbaton.server.api.generation.logprobs import TokenLogprob, by_token_id, whole_prompt
from kvbaton.server.api.generation.routed_experts import encode_experts
from kvbaton.server.api.generation.schema import ChatRequest, GenerationBody
from kvbaton.server.api.http.errors import ApiError
from kvbaton.server.api.http.json_object import Json
from kvbaton.server.api.http.lazy_json import encode_lazily
from kvbaton.server.api.http.sse import END_OF_STREAM, KEEP_ALIVE_COMMENT, data_event, end_with_error
from kvbaton.server.api.openai.tool_calls import ToolCallWriter
from kvbaton.text.chat_parser import Part

_TEXT_MARK = "\0"


class OpenAIFormatter:
    def __init__(self, generation: Generation, body: GenerationBody) -> None:
        self._generation = generation
        self._request = generation.request
        self._tokenizer = generation.request.tokenizer
        self._stream_options = body.stream_options
        self._body = body
        self._begun: set[int] = set()  # the choices whose prompt's fields have been written
        self._streaming: set[int] = set()  # those that have had their first event
        self._uses_functions = isinstance(body, ChatRequest) and body.uses_functions
        tools = offered_tools(body) if isinstance(body, ChatRequest) else []
        self._custom_names = {tool.name for tool in tools if tool.type == "custom"}
        self._call_writers: dict[int, ToolCallWriter] = {}  # by choice, from its first delta on
        self._templates: dict[tuple[int, str], list[bytes]] = {}  # an event's bytes around its text, by choice and kind
        self._has_only_text = not (
            body.return_token_ids
            or body.return_draft_marks
            or body.return_routed_experts
            or body.stream_options.continuous_usage_stats
            or any(choice.params.logprobs is not None for choice in self._request.choices)
        )
        chat_object = "chat.completion.chunk" if body.stream else "chat.completion"
        self._fixed_header = {
            "id": generation.id,
            "object": chat_object if self._request.chat else "text_completion",
            "created": int(time.time()),
            "model": self._tokenizer.model_name,
        }

    @cached_property
    def _header(self) -> Json:
        """The weights are known only from the first delta on."""
        return self._fixed_header | {"system_fingerprint": self._generation.weights.system_fingerprint}

    def _chat_prompt_fields(self, first: Delta) -> Json:
        """A chat has one prompt, so they stand once, beside the choices."""
        return self._prompt_fields(0, first) if self._request.chat else {}

    def _choice(self, index: int, total: Delta) -> Json:
        request = self._request
        choice: Json = {"index": index, "seed": request.choices[index].params.seed}
        if request.chat:
            choice["delta" if request.stream else "message"] = self._message(index, total)
        else:
            choice["text"] = "".join(part.text for part in total.parts)
        choice["logprobs"] = None
        if request.choices[index].params.logprobs is not None:
            format_logprobs = self._chat_logprobs if request.chat else self._completion_logprobs
            choice["logprobs"] = format_logprobs(index, total)
        called_function = self._uses_functions and total.finish_reason == "tool_calls"
        choice["finish_reason"] = "function_call" if called_function else total.finish_reason
        if self._body.return_token_ids:
            choice["token_ids"] = total.tokens.tolist()
        if self._body.return_draft_marks:
            choice["draft_marks"] = total.draft_marks
        if self._body.return_routed_experts:
            choice["routed_experts"] = encode_experts(total.routed_experts)
        return choice if request.chat else choice | self._prompt_fields(index, total)

    def whole(self, totals: list[Delta]) -> Iterator[bytes]:
        """The choices are encoded one by one, between the header's fields and the figures."""
        yield encode(self._header).removesuffix(b"}") + b',"choices":['
        for index, total in enumerate(totals):
            if index:
                yield b","
            yield from encode_lazily(self._choice(index, total))
        figures = {"usage": self._usage(), "stats": self._generation.stats()}
        rest = encode_lazily(self._chat_prompt_fields(totals[0]) | figures)
        yield b"]," + next(rest).removeprefix(b"{")
        yield from rest

    def events(self, index: int, delta: Delta) -> Iterable[bytes]:
        """Most events differ from the last only in their text, so they are made from a template."""
        if self._has_only_text and index in self._streaming and len(delta.parts) == 1 and not delta.finish_reason:
            kind, text = delta.parts[0]
            if kind in ("content", "reasoning"):
                return [encode(text).join(self._templates.get((index, kind)) or self._make_template(index, kind))]
        return self._any_events(index, delta)

    def _make_template(self, index: int, kind: Literal["content", "reasoning"]) -> list[bytes]:
        event = b"".join(data_event(self._chunk(index, Delta([Part(kind, _TEXT_MARK)]))))
        self._templates[index, kind] = event.split(encode(_TEXT_MARK))
        return self._templates[index, kind]

    def _chunk(self, index: int, delta: Delta) -> Json:
        chunk: Json = self._header | {"choices": [self._choice(index, delta)]} | self._chat_prompt_fields(delta)
        if self._stream_options.continuous_usage_stats:
            chunk["usage"] = self._usage()
        elif self._stream_options.include_usage:
            chunk["usage"] = None
        return chunk

    def _any_events(self, index: int, delta: Delta) -> Iterator[bytes]:
        chunk = self._chunk(index, delta)
        self._streaming.add(index)
        if not self._generation.finished:
            yield from data_event(chunk)
            return
        chunks = [chunk]
        if self._stream_options.include_usage:
            chunks.append(self._header | {"choices": [], "usage": self._usage()})
        chunks[-1]["stats"] = self._generation.stats()
        for chunk in chunks:
            yield from data_event(chunk)
        yield END_OF_STREAM

    def keep_alive(self) -> bytes:
        return KEEP_ALIVE_COMMENT

    def error_events(self, error: ApiError) -> bytes:
        return end_with_error(error)

    def _usage(self) -> Json:
        usage = self._generation.usage()
        figures: Json = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }
        if self._request.chat:
            figures["completion_tokens_details"] = {"reasoning_tokens": usage.reasoning_tokens}
        return figures

    def _message(self, index: int, delta: Delta) -> Json:
        message: Json = {}
        if index not in self._call_writers:
            self._call_writers[index] = ToolCallWriter(self._custom_names, self._request.stream)
            message = {"role": "assistant", "content": ""}
        for kind, text in delta.parts:
            if kind in ("content", "reasoning"):
                message[kind] = message.get(kind, "") + text
        if "reasoning" in message:  # vLLM's name for it, and SGLang's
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

    def _label(self, token: int) -> str:
        return f"token_id:{token}" if self._body.return_tokens_as_token_ids else self._tokenizer.token_label(token)

    def _chat_logprobs(self, index: int, total: Delta) -> Json:
        def entry(token: int, value: float) -> Json:
            return {"token": self._label(token), "logprob": value, "bytes": list(self._tokenizer.token_bytes(token))}

        content = (
            entry(token, logprob.value) | {"top_logprobs": [entry(*pair) for pair in logprob.top]}
            for token, logprob, _ in total.logprobs
            if logprob
        )
        return {"content": content, "refusal": None}

    def _completion_logprobs(self, index: int, total: Delta) -> Json:
        choice, label = self._request.choices[index], self._label

        def entries() -> Iterator[TokenLogprob]:
            return chain(whole_prompt(choice, total.prompt_logprobs) if choice.echo else (), total.logprobs)

        def top(entry: TokenLogprob) -> dict[str, float] | None:
            """The token itself is always among them."""
            if entry.logprob is None:
                return None
            alternatives = entry.logprob.top[: choice.params.logprobs]
            return {label(token): value for token, value in [*alternatives, (entry.token, entry.logprob.value)]}

        return {
            "tokens": (label(entry.token) for entry in entries()),
            "token_logprobs": (entry.logprob.value if entry.logprob else None for entry in entries()),
            "top_logprobs": (top(entry) for entry in entries()),
            "text_offset": (entry.text_offset for entry in entries()),
        }

    def _prompt_fields(self, index: int, total: Delta) -> Json:
        """vLLM's, which a stream has in a choice's first event."""
        choice, fields = self._request.choices[index], Json()
        if index in self._begun:
            return fields
        self._begun.add(index)
        if self._body.return_token_ids:
            fields["prompt_token_ids"] = iter(choice.prompt)
        if (count := self._body.prompt_logprobs) is not None:
            entries = whole_prompt(choice, total.prompt_logprobs)
            fields["prompt_logprobs"] = (by_token_id(entry, count, self._tokenizer) for entry in entries)
        return fields
