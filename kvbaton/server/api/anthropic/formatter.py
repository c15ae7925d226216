"""Deltas as the Messages API's JSON."""

from collections.abc import Iterator

from msgspec import Raw
from msgspec.json import encode

from kvbaton.server.api.anthropic.errors import error_body
from kvbaton.server.api.anthropic.schema import MessagesRequest
from kvbaton.server.api.generation.blocks import Block, Blocks
from kvbaton.server.api.generation.choice import Delta
from kvbaton.server.api.generation.generation import Generation
from kvbaton.server.api.http.errors import ApiError
from kvbaton.server.api.http.json_object import Json, json_object
from kvbaton.server.api.http.sse import named_event

_SIGNATURE = "unsigned"  # nothing checks it, but some clients drop a thinking block that has none
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use", "abort": "pause_turn"}
_DELTAS = {  # for each kind of block, its deltas' type and field
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def _content_block(block: Block) -> Json:
    if block.kind == "reasoning":
        signature = "" if block.status == "in_progress" else _SIGNATURE
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    if block.kind == "content":
        return {"type": "text", "text": block.text}
    # `input` must be an object. Of a cut call, that is the values that were finished, as the SDK makes of a stream.
    arguments = Raw(block.text) if block.status == "completed" else json_object(block.text, allow_partial=True) or {}
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.tool_name, "input": arguments}


def _delta_event(block: Block, kind: str, field: str, text: str) -> bytes:
    return named_event("content_block_delta", index=block.index, delta={"type": kind, field: text})


class MessagesFormatter:
    def __init__(self, generation: Generation, body: MessagesRequest) -> None:
        self._generation = generation
        self._max_tokens = body.max_tokens
        self._blocks = Blocks()
        self._has_started = False

    def whole(self, totals: list[Delta]) -> Iterator[bytes]:
        (total,) = totals
        content = [_content_block(block) for block in Blocks.of(total)]
        yield encode(self._message() | {"content": content, **self._stop_fields(total), **self._own_fields()})

    def events(self, index: int, delta: Delta) -> Iterator[bytes]:
        yield from self._start()
        for change, block, text in self._blocks.add(delta):
            if change == "opened":
                yield named_event("content_block_start", index=block.index, content_block=_content_block(block))
            elif change == "grew":
                yield _delta_event(block, *_DELTAS[block.kind], text)
            else:
                if block.kind == "reasoning":
                    yield _delta_event(block, "signature_delta", "signature", _SIGNATURE)
                yield named_event("content_block_stop", index=block.index)
        if delta.finish_reason:
            yield named_event(
                "message_delta", delta=self._stop_fields(delta), usage=self._usage(), **self._own_fields()
            )
            yield named_event("message_stop")

    def keep_alive(self) -> bytes:
        return b"".join(self._start()) + named_event("ping")

    def error_events(self, error: ApiError) -> bytes:
        return named_event("error", error=error_body(error)["error"])

    def _start(self) -> Iterator[bytes]:
        """It waits for the first token if that comes soon, since only then is the cached count known."""
        if not self._has_started:
            self._has_started = True
            yield named_event("message_start", message=self._message())

    def _message(self) -> Json:
        return {
            "id": self._generation.id,
            "type": "message",
            "role": "assistant",
            "model": self._generation.request.tokenizer.model_name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _stop_fields(self, last: Delta) -> Json:
        assert last.finish_reason is not None
        if last.finish_reason == "stop" and last.stop_string is not None:
            return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_string}
        if last.finish_reason == "length" and self._generation.usage().completion_tokens < self._max_tokens:
            return {"stop_reason": "model_context_window_exceeded", "stop_sequence": None}
        return {"stop_reason": _STOP_REASONS[last.finish_reason], "stop_sequence": None}

    def _own_fields(self) -> Json:
        return {"system_fingerprint": self._generation.weights.system_fingerprint, "stats": self._generation.stats()}

    def _usage(self) -> Json:
        """Here the prompt's length is the sum of the first three."""
        usage = self._generation.usage()
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }
