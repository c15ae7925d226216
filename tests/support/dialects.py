"""One conversation in each API, through its maker's SDK, whose own types validate every reply and event.

Each class puts the SDK's reply back into its history as that SDK's manual says to.
"""

import json
from dataclasses import dataclass, field
from typing import NamedTuple

import anthropic
import openai


class Call(NamedTuple):
    name: str
    arguments: str


@dataclass
class Answer:
    """Two are equal if the model wrote the same."""

    reasoning: str
    text: str
    calls: list[Call]
    finish: str  # in chat's words
    prompt_tokens: int
    completion_tokens: int
    reasoning_tokens: int
    cached_tokens: int = field(compare=False)
    stats: dict = field(compare=False)


def openai_sdk(url, api_key="none"):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=api_key, max_retries=0, _strict_response_validation=True)


def anthropic_sdk(url, api_key="none"):
    return anthropic.Anthropic(base_url=url, api_key=api_key, max_retries=0, _strict_response_validation=True)


class Conversation:
    """`tools` has a schema for each name. `on_arguments` is called with each streamed piece of them.

    `ask(must_call=True)` forces exactly one call.
    """

    def __init__(self, server, question, system="Be brief.", tools=(), thinking=False):
        self.url, self.system, self.tools, self.thinking = server.url, system, dict(tools), thinking
        self.history = [{"role": "user", "content": question}]
        self.call_ids, self.events = [], []
        self.on_arguments = lambda piece: None


class Chat(Conversation):
    def ask(self, stream, max_tokens=2000, must_call=False, **extra):
        options = {
            "model": "any",
            "messages": [{"role": "system", "content": self.system}, *self.history],
            "tools": [{"type": "function", "function": {"name": n, "parameters": s}} for n, s in self.tools.items()],
            "tool_choice": "required" if must_call else "auto",
            "parallel_tool_calls": not must_call,
            "max_completion_tokens": max_tokens,
            "extra_body": {"enable_thinking": self.thinking, **extra},
        }
        completions = openai_sdk(self.url).chat.completions
        reply, stats = self._stream(completions, options) if stream else (completions.create(**options), None)
        (choice,), usage = reply.choices, reply.usage
        calls = choice.message.tool_calls or []
        self.history.append(choice.message.to_dict())
        self.call_ids = [call.id for call in calls]
        return Answer(
            reasoning=getattr(choice.message, "reasoning", ""),
            text=choice.message.content or "",
            calls=[Call(call.function.name, call.function.arguments) for call in calls],
            finish=choice.finish_reason,
            prompt_tokens=usage.prompt_tokens,
            completion_tokens=usage.completion_tokens,
            reasoning_tokens=usage.completion_tokens_details.reasoning_tokens,
            cached_tokens=usage.prompt_tokens_details.cached_tokens,
            stats=stats or reply.stats,
        )

    def _stream(self, completions, options):
        with completions.stream(**options, stream_options={"include_usage": True}) as stream:
            for event in stream:
                if event.type == "chunk":
                    self.events.append(event.chunk)
                elif event.type == "tool_calls.function.arguments.delta":
                    self.on_arguments(event.arguments_delta)
            return stream.current_completion_snapshot, self.events[-1].stats

    def give(self, *results):
        for id, result in zip(self.call_ids, results, strict=True):
            self.history.append({"role": "tool", "tool_call_id": id, "content": result})


class Responses(Conversation):
    def ask(self, stream, max_tokens=2000, must_call=False, **extra):
        options = {
            "model": "any",
            "instructions": self.system,
            "input": self.history,
            "tools": [{"type": "function", "name": name, "parameters": schema} for name, schema in self.tools.items()],
            "tool_choice": "required" if must_call else "auto",
            "parallel_tool_calls": not must_call,
            "max_output_tokens": max_tokens,
            "extra_body": {"chat_template_kwargs": {"enable_thinking": self.thinking}, **extra},
        }
        responses = openai_sdk(self.url).responses
        reply = self._stream(responses, options) if stream else responses.create(**options)
        calls, usage = [item for item in reply.output if item.type == "function_call"], reply.usage
        self.history += reply.output
        self.call_ids = [call.call_id for call in calls]
        all_whole = calls and all(call.status == "completed" for call in calls)
        return Answer(
            reasoning="".join(item.content[0].text for item in reply.output if item.type == "reasoning"),
            text=reply.output_text,
            calls=[Call(call.name, call.arguments) for call in calls],
            finish="length" if reply.status == "incomplete" else "tool_calls" if all_whole else "stop",
            prompt_tokens=usage.input_tokens,
            completion_tokens=usage.output_tokens,
            reasoning_tokens=usage.output_tokens_details.reasoning_tokens,
            cached_tokens=usage.input_tokens_details.cached_tokens,
            stats=reply.stats,
        )

    def _stream(self, responses, options):
        """The last event repeats the whole answer, so the deltas are checked against it."""
        self.events, texts = [], {}
        with responses.stream(**options) as stream:
            for event in stream:
                self.events.append(event)
                if event.type.endswith(".delta"):
                    texts[event.item_id] = texts.get(event.item_id, "") + event.delta
                if event.type == "response.function_call_arguments.delta":
                    self.on_arguments(event.delta)
        reply = self.events[-1].response
        done = [event.item for event in self.events if event.type == "response.output_item.done"]
        assert [event.sequence_number for event in self.events] == list(range(len(self.events)))
        for items in (done, reply.output):
            whole = [item.arguments if item.type == "function_call" else item.content[0].text for item in items]
            assert whole == [texts.get(item.id, "") for item in done]
        return reply

    def give(self, *results):
        for id, result in zip(self.call_ids, results, strict=True):
            self.history.append({"type": "function_call_output", "call_id": id, "output": result})


class Messages(Conversation):
    _FINISHES = (("end_turn", "stop"), ("stop_sequence", "stop"), ("max_tokens", "length"), ("tool_use", "tool_calls"))

    def ask(self, stream, max_tokens=2000, must_call=False, **extra):
        options = {
            "model": "any",
            "system": self.system,
            "messages": self.history,
            "tools": [{"name": name, "input_schema": schema} for name, schema in self.tools.items()],
            "tool_choice": {"type": "any" if must_call else "auto", "disable_parallel_tool_use": must_call},
            "thinking": {"type": "adaptive" if self.thinking else "disabled"},
            "max_tokens": max_tokens,
            "extra_body": extra,
        }
        messages = anthropic_sdk(self.url).messages
        reply, figures, arguments = (self._stream if stream else self._whole)(messages, options)
        calls, usage = [block for block in reply.content if block.type == "tool_use"], reply.usage
        self.history.append({"role": "assistant", "content": reply.content})
        self.call_ids = [call.id for call in calls]
        return Answer(
            reasoning="".join(block.thinking for block in reply.content if block.type == "thinking"),
            text="".join(block.text for block in reply.content if block.type == "text"),
            calls=[Call(call.name, text) for call, text in zip(calls, arguments, strict=True)],
            finish=dict(self._FINISHES)[reply.stop_reason],
            prompt_tokens=usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens,
            completion_tokens=usage.output_tokens,
            reasoning_tokens=figures.usage.output_tokens_details.thinking_tokens,
            cached_tokens=usage.cache_read_input_tokens,
            stats=figures.stats,
        )

    def _whole(self, messages, options):
        """The arguments are read from the reply's own text, so that they can be compared byte for byte."""
        response = messages.with_raw_response.create(**options)
        text, key, arguments = response.http_response.text, '"input":', []
        while (start := text.find(key)) >= 0:
            text = text[start + len(key) :]
            _, end = json.JSONDecoder().raw_decode(text)
            arguments.append(text[:end])
            text = text[end:]
        return response.parse(), response.parse(), arguments

    def _stream(self, messages, options):
        self.events, arguments = [], []
        with messages.stream(**options) as stream:
            for event in stream:
                self.events.append(event)
                if event.type == "content_block_start" and event.content_block.type == "tool_use":
                    arguments.append("")
                elif event.type == "input_json":
                    arguments[-1] += event.partial_json
                    self.on_arguments(event.partial_json)
            assert [event.type for event in self.events[-2:]] == ["message_delta", "message_stop"]
            return stream.get_final_message(), self.events[-2], arguments

    def give(self, *results):
        pairs = zip(self.call_ids, results, strict=True)
        blocks = [{"type": "tool_result", "tool_use_id": id, "content": result} for id, result in pairs]
        self.history.append({"role": "user", "content": blocks})


DIALECTS = (Chat, Responses, Messages)
