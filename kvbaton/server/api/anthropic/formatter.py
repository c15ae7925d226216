"""Writes deltas as the Messages API's JSON."""

from collections.abc import Iterator

from msgspec import Raw
from msgspec.json import encode

from kvbaton.server.api.anthropic.errors import error_body
from kvbaton.server.api.anthropic.schema import MessagesRequest
from kvbaton.server.api.generation.blocks import AnswerBlock, BlockBuilder, blocks_of
from kvbaton.server.api.generation.choice import Delta
from kvbaton.server.api.generation.generation import Generation
from kvbaton.server.api.http.errors import ApiError
from kvbaton.server.api.http.json_object import Json, json_object
from kvbaton.server.api.http.sse import named_event

_SIGNATURE = "unsigned"  # nothing checks it, but some clients drop a thinking block that has none
_STOP_REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "tool_calls": "tool_use",
    "abort": "pause_turn",
}
# For each kind of block, these are the type of its deltas and the field that has their text.
_DELTA_TYPES = {"reasoning": "thinking_delta", "content": "text_delta", "call": "input_json_delta"}
_DELTA_FIELDS = {"reasoning": "thinking", "content": "text", "call": "partial_json"}


def _call_input(block: AnswerBlock) -> Raw | Json:
    if block.status == "completed":
        return Raw(block.text)
    # The input must be an object. For a call that was cut short, it has the values that were
    # finished, which is also what the SDK makes of the stream.
    return json_object(block.text, allow_partial=True) or {}


def _content_block(block: AnswerBlock) -> Json:
    if block.kind == "reasoning":
        signature = "" if block.status == "in_progress" else _SIGNATURE
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    if block.kind == "content":
        return {"type": "text", "text": block.text}
    return {
        "type": "tool_use",
        "id": f"toolu_{block.id}",
        "name": block.tool_name,
        "input": _call_input(block),
    }


def _delta_event(block: AnswerBlock, kind: str, field: str, text: str) -> bytes:
    return named_event("content_block_delta", index=block.index, delta={"type": kind, field: text})


class MessagesFormatter:
    def __init__(self, generation: Generation, body: MessagesRequest) -> None:
        self._generation = generation
        self._max_tokens = body.max_tokens
        self._builder = BlockBuilder()
        self._has_started = False

    def whole(self, totals: list[Delta]) -> Iterator[bytes]:
        (total,) = totals
        message = self._message()
        message["content"] = [_content_block(block) for block in blocks_of(total)]
        yield encode(message | self._stop_fields(total) | self._own_fields())

    def events(self, index: int, delta: Delta) -> Iterator[bytes]:
        yield from self._start()
        for change, block, text in self._builder.add(delta):
            if change == "opened":
                empty = _content_block(block)
                yield named_event("content_block_start", index=block.index, content_block=empty)
            elif change == "grew":
                yield _delta_event(block, _DELTA_TYPES[block.kind], _DELTA_FIELDS[block.kind], text)
            else:
                if block.kind == "reasoning":
                    yield _delta_event(block, "signature_delta", "signature", _SIGNATURE)
                yield named_event("content_block_stop", index=block.index)
        if delta.finish_reason:
            yield named_event(
                "message_delta",
                delta=self._stop_fields(delta),
                usage=self._usage(),
                **self._own_fields(),
            )
            yield named_event("message_stop")

    def keep_alive(self) -> bytes:
        return b"".join(self._start()) + named_event("ping")

    def error_events(self, error: ApiError) -> bytes:
        return named_event("error", error=error_body(error)["error"])

    def _start(self) -> Iterator[bytes]:
        """Yields the opening event, once.

        That waits for the first token or keep-alive, since the cached count is known only with a token.
        """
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
        is_below_max_tokens = self._generation.usage().completion_tokens < self._max_tokens
        if last.finish_reason == "length" and is_below_max_tokens:
            return {"stop_reason": "model_context_window_exceeded", "stop_sequence": None}
        return {"stop_reason": _STOP_REASONS[last.finish_reason], "stop_sequence": None}

    def _own_fields(self) -> Json:
        """Returns the fields that we add to Anthropic's."""
        return {
            "system_fingerprint": self._generation.weights.system_fingerprint,
            "stats": self._generation.stats(),
        }

    def _usage(self) -> Json:
        """Returns the usage. In this API, the three counts of input add up to the prompt's length."""
        usage = self._generation.usage()
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }
