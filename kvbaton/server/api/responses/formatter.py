"""Deltas as the Responses API's JSON. Each block is an output item."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

from msgspec import Raw
from msgspec.json import encode

from kvbaton.server.api.generation.blocks import Block, Blocks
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

_ID_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc", "custom_tool_call": "ctc"}
# For each type of item, how its `.delta` and `.done` events are named, and the field of the second that has the text.
_TEXT_EVENTS = {
    "reasoning": ("response.reasoning_text", "text"),
    "message": ("response.output_text", "text"),
    "function_call": ("response.function_call_arguments", "arguments"),
    "custom_tool_call": ("response.custom_tool_call_input", "input"),
}


def _content_part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _builtin_call(tool: BuiltinTool, block: Block) -> Json:
    """A call that is cut or malformed stays an incomplete `function_call`, so that no client runs a part of it."""
    arguments = json_object(block.text) if block.status == "completed" else None
    fields = None if arguments is None else builtin_tools.call_fields(tool.type, arguments)
    return fields or {"status": "incomplete", "name": tool.type, "arguments": block.text}


def _echoed_fields(body: ResponsesRequest) -> Json:
    """A response repeats its request's settings. Hosted tools are missing, since the model never saw them."""
    names = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning", "text", "tool_choice"}
    tools = [tool.model_dump(exclude_none=True) for tool in body.tools if not is_hosted(tool)]
    return body.model_dump(include=names, by_alias=True) | {"tools": Raw(encode(tools))}


class ResponsesFormatter:
    def __init__(self, generation: Generation, body: ResponsesRequest) -> None:
        self._generation = generation
        self._tools = offered_tools(body)
        self._only_warms_cache = body.prompt_cache_options.prewarm
        self._blocks = Blocks()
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
        yield encode(self._finished_response(Blocks.of(total), total.finish_reason))

    def events(self, index: int, delta: Delta) -> Iterator[bytes]:
        yield from self._start()
        for change, block, text in self._blocks.add(delta):
            if self._calls_builtin_tool(block):
                if change == "closed":
                    yield from self._at_once(block)
            elif change == "opened":
                yield from self._opened(block)
            elif change == "closed":
                yield from self._closed(block)
            elif self._item_type(block) != "custom_tool_call":  # whose input is known only once its JSON is whole
                yield self._text_event(block, "delta", text)
        if delta.finish_reason:
            response = self._finished_response(self._blocks.all, delta.finish_reason)
            yield self._event(f"response.{response['status']}", response=response)

    def keep_alive(self) -> bytes:
        """Codex times the gaps between events, and a comment is not one."""
        return b"".join(self._start()) or self._event("response.in_progress", response=self._response("in_progress"))

    def error_events(self, error: ApiError) -> bytes:
        """The openai SDK raises at an event that has `error`, and Codex reads `response.failed`."""
        details = error.openai_body()["error"]
        failure = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": details["message"]}
        events = [
            *self._start(),
            self._event("error", **failure, param=error.param, error=details),
            self._event("response.failed", response=self._response("failed") | {"error": failure}),
        ]
        return b"".join(events)

    def _response(self, status: str) -> Json:
        unset = {"error": None, "incomplete_details": None, "usage": None}
        return self._header | {"status": status, "output": [], **unset}

    def _finished_response(self, blocks: list[Block], finish_reason: str | None) -> Json:
        is_at_limit = finish_reason == "length" and not self._only_warms_cache
        usage = self._generation.usage()
        return self._response("incomplete" if is_at_limit or finish_reason == "abort" else "completed") | {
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

    def _calls_builtin_tool(self, block: Block) -> bool:
        return block.kind == "call" and isinstance(self._tools[block.tool_name].tool, BuiltinTool)

    def _item_type(self, block: Block) -> str:
        if block.kind != "call":
            return "reasoning" if block.kind == "reasoning" else "message"
        return "custom_tool_call" if isinstance(self._tools[block.tool_name].tool, CustomTool) else "function_call"

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[self._item_type(block)]}_{block.id}"

    def _item(self, block: Block) -> Json:
        item: Json = {"id": self._item_id(block), "type": self._item_type(block), "status": block.status}
        if block.kind != "call":
            item["content"] = [] if block.status == "in_progress" else [_content_part(block)]
            return (item | {"summary": []}) if block.kind == "reasoning" else (item | {"role": "assistant"})
        tool, namespace, _ = self._tools[block.tool_name]
        item["call_id"] = f"call_{block.id}"
        if isinstance(tool, BuiltinTool):
            return item | _builtin_call(tool, block)
        item["name"] = tool.name
        if namespace:
            item["namespace"] = namespace
        return item | (
            {"input": custom_input(block.text)} if isinstance(tool, CustomTool) else {"arguments": block.text}
        )

    def _event(self, name: str, **fields: Any) -> bytes:
        return named_event(name, sequence_number=next(self._sequence_numbers), **fields)

    def _item_event(self, name: str, block: Block, **fields: Any) -> bytes:
        if block.kind != "call":
            fields["content_index"] = 0
        return self._event(name, item_id=self._item_id(block), output_index=block.index, **fields)

    def _text_event(self, block: Block, stage: str, text: str) -> bytes:
        name, whole_field = _TEXT_EVENTS[self._item_type(block)]
        fields: Json = {"delta" if stage == "delta" else whole_field: text}
        if block.kind == "content":
            fields["logprobs"] = []
        return self._item_event(f"{name}.{stage}", block, **fields)

    def _start(self) -> Iterator[bytes]:
        if not self._has_started:
            self._has_started = True
            for name in ("response.created", "response.in_progress"):
                yield self._event(name, response=self._response("in_progress"))

    def _at_once(self, block: Block) -> Iterator[bytes]:
        """A built-in tool's call is announced only when it has ended, since the item's type depends on all of it."""
        item = self._item(block)
        yield self._event("response.output_item.added", output_index=block.index, item=item | {"status": "in_progress"})
        yield self._event("response.output_item.done", output_index=block.index, item=item)

    def _opened(self, block: Block) -> Iterator[bytes]:
        yield self._event("response.output_item.added", output_index=block.index, item=self._item(block))
        if block.kind != "call":
            yield self._item_event("response.content_part.added", block, part=_content_part(block))

    def _closed(self, block: Block) -> Iterator[bytes]:
        item = self._item(block)
        if "input" in item:
            yield self._text_event(block, "delta", item["input"])
        yield self._text_event(block, "done", item.get("input", block.text))
        if block.kind != "call":
            yield self._item_event("response.content_part.done", block, part=_content_part(block))
        yield self._event("response.output_item.done", output_index=block.index, item=item)
