"""Writes deltas as the Responses API's JSON. Each block of the answer is an output item."""

import itertools
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec import Raw
from msgspec.json import encode

from kvbaton.server.api.generation.blocks import AnswerBlock, BlockBuilder, blocks_of
from kvbaton.server.api.generation.choice import Delta
from kvbaton.server.api.generation.custom_tools import custom_input
from kvbaton.server.api.generation.generation import Generation
from kvbaton.server.api.http.errors import ApiError
from kvbaton.server.api.http.json_object import Json, json_object
from kvbaton.server.api.http.sse import named_event
from kvbaton.server.api.responses import builtin_tools
from kvbaton.server.api.responses.schema import ResponsesRequest
from kvbaton.server.api.responses.tool_schema import BuiltinTool, CustomTool
from kvbaton.server.api.responses.tools import is_hosted, offered_tools

_ECHOED_FIELDS = {
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "reasoning",
    "text",
    "tool_choice",
}


class _ItemNames(NamedTuple):
    id_prefix: str
    text_event: str  # is followed by `.delta` or `.done`
    done_field: str  # of the `.done` event, which has the whole text


_NAMES_BY_ITEM_TYPE = {
    "reasoning": _ItemNames("rs", "response.reasoning_text", "text"),
    "message": _ItemNames("msg", "response.output_text", "text"),
    "function_call": _ItemNames("fc", "response.function_call_arguments", "arguments"),
    "custom_tool_call": _ItemNames("ctc", "response.custom_tool_call_input", "input"),
}


def _content_part(block: AnswerBlock) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _builtin_call(tool: BuiltinTool, block: AnswerBlock) -> Json:
    """Returns the fields of the call's item.

    A call that is cut short or malformed stays an incomplete `function_call`, so no client runs it.
    """
    arguments = json_object(block.text) if block.status == "completed" else None
    fields = None if arguments is None else builtin_tools.call_fields(tool.type, arguments)
    return fields or {"status": "incomplete", "name": tool.type, "arguments": block.text}


def _echoed_fields(body: ResponsesRequest) -> Json:
    """Returns the settings that a response repeats, without the hosted tools that the model never saw."""
    tools = [tool.model_dump(exclude_none=True) for tool in body.tools if not is_hosted(tool)]
    return body.model_dump(include=_ECHOED_FIELDS, by_alias=True) | {"tools": Raw(encode(tools))}


class ResponsesFormatter:
    def __init__(self, generation: Generation, body: ResponsesRequest) -> None:
        self._generation = generation
        self._tools = offered_tools(body)
        self._only_warms_cache = body.prompt_cache_options.prewarm
        self._builder = BlockBuilder()
        self._sequence_numbers = itertools.count()
        self._has_started = False
        params = generation.request.choices[0].params
        self._header = {
            "id": generation.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": generation.request.tokenizer.model_name,
            "store": False,
            "temperature": params.temperature,
            "top_p": params.top_p,
            **_echoed_fields(body),
        }

    def whole(self, totals: list[Delta]) -> Iterator[bytes]:
        (total,) = totals
        yield encode(self._finished_response(blocks_of(total), total.finish_reason))

    def events(self, index: int, delta: Delta) -> Iterator[bytes]:
        yield from self._start()
        for change, block, text in self._builder.add(delta):
            if self._calls_builtin_tool(block):
                if change == "closed":
                    yield from self._opened_and_closed(block)
            elif change == "opened":
                yield from self._opened(block)
            elif change == "closed":
                yield from self._closed(block)
            elif self._item_type(block) != "custom_tool_call":
                # A custom tool's input has to wait until its JSON is whole.
                yield self._text_event(block, "delta", text)
        if delta.finish_reason:
            response = self._finished_response(self._builder.blocks, delta.finish_reason)
            yield self._event(f"response.{response['status']}", response=response)

    def keep_alive(self) -> bytes:
        """Returns a real event, since Codex times the gaps between events and a comment is not one."""
        if not self._has_started:
            return b"".join(self._start())
        return self._event("response.in_progress", response=self._response("in_progress"))

    def error_events(self, error: ApiError) -> bytes:
        """Reports the error twice: the openai SDK raises at `error`, and Codex reads `response.failed`."""
        details = error.openai_body()["error"]
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        if error.status == 429:  # a client retries after this code
            code = "rate_limit_exceeded"
        failure = {"code": code, "message": details["message"]}
        events = [
            *self._start(),
            self._event("error", **failure, param=error.param, error=details),
            self._event("response.failed", response=self._response("failed") | {"error": failure}),
        ]
        return b"".join(events)

    def _response(self, status: str) -> Json:
        unset = {"error": None, "incomplete_details": None, "usage": None}
        return self._header | {"status": status, "output": [], **unset}

    def _finished_response(self, blocks: list[AnswerBlock], finish_reason: str | None) -> Json:
        is_at_limit = finish_reason == "length" and not self._only_warms_cache
        usage = self._generation.usage()
        status = "incomplete" if is_at_limit or finish_reason == "abort" else "completed"
        return self._response(status) | {
            "output": [self._item(block) for block in blocks],
            "incomplete_details": {"reason": "max_output_tokens"} if is_at_limit else None,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
            "system_fingerprint": self._generation.weights.system_fingerprint,
            "stats": self._generation.stats(),
        }

    def _calls_builtin_tool(self, block: AnswerBlock) -> bool:
        return block.kind == "call" and isinstance(self._tools[block.tool_name].tool, BuiltinTool)

    def _item_type(self, block: AnswerBlock) -> str:
        if block.kind != "call":
            return "reasoning" if block.kind == "reasoning" else "message"
        is_custom = isinstance(self._tools[block.tool_name].tool, CustomTool)
        return "custom_tool_call" if is_custom else "function_call"

    def _item_id(self, block: AnswerBlock) -> str:
        names = _NAMES_BY_ITEM_TYPE[self._item_type(block)]
        return f"{names.id_prefix}_{block.id}"

    def _item(self, block: AnswerBlock) -> Json:
        item: Json = {
            "id": self._item_id(block),
            "type": self._item_type(block),
            "status": block.status,
        }
        if block.kind == "call":
            return item | self._call_fields(block)
        item["content"] = [] if block.status == "in_progress" else [_content_part(block)]
        if block.kind == "reasoning":
            item["summary"] = []
        else:
            item["role"] = "assistant"
        return item

    def _call_fields(self, block: AnswerBlock) -> Json:
        called = self._tools[block.tool_name]
        fields: Json = {"call_id": f"call_{block.id}"}
        if isinstance(called.tool, BuiltinTool):
            return fields | _builtin_call(called.tool, block)
        fields["name"] = called.tool.name
        if called.namespace:
            fields["namespace"] = called.namespace
        if isinstance(called.tool, CustomTool):
            fields["input"] = custom_input(block.text)
        else:
            fields["arguments"] = block.text
        return fields

    def _event(self, name: str, **fields: Any) -> bytes:
        return named_event(name, sequence_number=next(self._sequence_numbers), **fields)

    def _output_item_event(self, stage: str, block: AnswerBlock, item: Json) -> bytes:
        return self._event(f"response.output_item.{stage}", output_index=block.index, item=item)

    def _item_event(self, name: str, block: AnswerBlock, **fields: Any) -> bytes:
        if block.kind != "call":
            fields["content_index"] = 0
        return self._event(name, item_id=self._item_id(block), output_index=block.index, **fields)

    def _text_event(self, block: AnswerBlock, stage: str, text: str) -> bytes:
        names = _NAMES_BY_ITEM_TYPE[self._item_type(block)]
        fields: Json = {"delta" if stage == "delta" else names.done_field: text}
        if block.kind == "content":
            fields["logprobs"] = []
        return self._item_event(f"{names.text_event}.{stage}", block, **fields)

    def _start(self) -> Iterator[bytes]:
        if not self._has_started:
            self._has_started = True
            for name in ("response.created", "response.in_progress"):
                yield self._event(name, response=self._response("in_progress"))

    def _opened_and_closed(self, block: AnswerBlock) -> Iterator[bytes]:
        """Announces a built-in tool's call at its end, since the item's type depends on the whole call."""
        item = self._item(block)
        yield self._output_item_event("added", block, item | {"status": "in_progress"})
        yield self._output_item_event("done", block, item)

    def _opened(self, block: AnswerBlock) -> Iterator[bytes]:
        yield self._output_item_event("added", block, self._item(block))
        if block.kind != "call":
            yield self._item_event("response.content_part.added", block, part=_content_part(block))

    def _closed(self, block: AnswerBlock) -> Iterator[bytes]:
        item = self._item(block)
        if "input" in item:
            yield self._text_event(block, "delta", item["input"])
        yield self._text_event(block, "done", item.get("input", block.text))
        if block.kind != "call":
            yield self._item_event("response.content_part.done", block, part=_content_part(block))
        yield self._output_item_event("done", block, item)
