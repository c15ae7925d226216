"""Renders the prompts of Kimi K3, which ships a Python encoder. Its GGUF files have a Jinja port of that encoder.

The layout is written here. The prose is Moonshot's own and must match byte for byte, so it is read from the encoder.
"""

import json
import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kvbaton.refusals import InputError
from kvbaton.text.control_tokens import BREAK
from kvbaton.text.formats.chat_format import Prompt, Template
from kvbaton.text.formats.conversation import INSTRUCTION_ROLES, Conversation, Message, ToolCall, as_openai_tool
from kvbaton.text.formats.efforts import THREE_EFFORTS, is_thinking, nearest_effort
from kvbaton.text.formats.encoder_source import HOLE, read_texts
from kvbaton.text.formats.xtml import OPEN, SEP, XtmlCalls, close_tag, open_tag

log = logging.getLogger(__name__)

END_OF_MESSAGE = "<|end_of_msg|>"
_OPEN_TAG = re.compile(f"{re.escape(OPEN)}.*?{re.escape(SEP)}", re.DOTALL)
_ATTRIBUTE_VALUE = re.compile('="([^"]*)"')

# The encoder has no names for its paragraphs, so each is known by a piece of its text.
_TOOLS = "# Tools\n"
_MORE_TOOLS = "## New Tools"
_EFFORT = f"`thinking_effort={HOLE}`"


class KimiK3Requests:
    """Does for either of K3's templates, the built-in one or a Jinja one, what surrounds the encoder."""

    def __init__(self, template: Template) -> None:
        self._template = template

    def render(self, conversation: Conversation) -> Prompt:
        given = conversation.variables
        effort = nearest_effort(given.get("thinking_effort") or given.get("reasoning_effort") or "max")
        if effort not in THREE_EFFORTS:
            raise InputError(f"this model's reasoning_effort is one of {', '.join(THREE_EFFORTS)}")
        from_request = {"tool_choice": conversation.tool_choice, "response_format": conversation.response_format}
        variables = from_request | given | {"thinking": is_thinking(given), "thinking_effort": effort}
        # Given a string, the Jinja template would write one block of JSON, and not a tag for each argument.
        messages = [
            replace(message, calls=[call._replace(arguments_text=None) for call in message.calls])
            for message in conversation.messages
        ]
        prompt = self._template.render(replace(conversation, messages=messages, variables=variables))
        return prompt._replace(text=_OPEN_TAG.sub(_with_values_apart, prompt.text))


def _with_values_apart(tag: re.Match[str]) -> str:
    """The encoder tokenises an attribute's value alone, so a name such as `_id` does not merge with its quote."""
    return _ATTRIBUTE_VALUE.sub(lambda value: f'="{BREAK}{value[1]}{BREAK}"', tag[0])


class KimiK3Template:
    """Writes the encoder's prompt, and keeps the content of a system message that has tools, which that drops."""

    encoder_file = "encoding_k3.py"
    known_token = END_OF_MESSAGE
    calls = XtmlCalls()

    def __init__(self, files: dict[str, bytes]) -> None:
        self._texts = read_texts(files, self.encoder_file)
        try:
            self._paragraph(_TOOLS)
        except InputError as error:
            log.warning("%s; chat without tools still works, at no set effort", error)

    def render(self, conversation: Conversation) -> Prompt:
        variables = conversation.variables
        thinks = variables["thinking"]
        pieces = []
        if conversation.tools:
            pieces.append(self._declaration(_TOOLS, conversation.tools))
        if thinks:
            pieces.append(self._note("thinking-effort", _EFFORT, variables["thinking_effort"]))
        pieces += self._write_messages(conversation.messages, thinks)
        tags = self.calls.tags
        if conversation.continue_final_message:
            final = conversation.messages[-1]
            content_close = tags.content_close if final.role == "assistant" and not final.calls else ""
            return Prompt("".join(pieces).removesuffix(content_close + tags.answer_close + END_OF_MESSAGE), False)
        if (choice := variables["tool_choice"]) in ("required", "none"):
            pieces.append(self._note("tool-choice", f"`tool_choice={choice}`"))
        pieces.append(self._format_note(variables["response_format"]))
        if conversation.add_generation_prompt:
            pieces += [open_tag("message", role="assistant"), tags.think_open if thinks else tags.content_open]
        return Prompt("".join(pieces), in_reasoning=thinks and conversation.add_generation_prompt)

    def _write_messages(self, messages: list[Message], thinks: bool) -> list[str]:
        pieces = []
        calls: Sequence[ToolCall] = ()  # of the latest answer
        num_results = 0  # since that answer
        for message in messages:
            text = message.text(BREAK)
            name = {"name": message.name} if message.name else {}
            if message.role == "assistant":
                calls = message.calls
                num_results = 0
                pieces.append(_message(self._write_answer(message, thinks), role="assistant", **name))
            elif message.role == "tool":
                tool = _answered_tool(message, calls, num_results)
                num_results += 1
                pieces.append(_message(text, role="tool", tool=tool, index=num_results))
            elif text or not message.tools:
                role = "system" if message.role in INSTRUCTION_ROLES else "user"
                pieces.append(_message(text, role=role, **name))
            if message.tools:
                pieces.append(self._declaration(_MORE_TOOLS, message.tools))
            pieces.append(self._format_note(message.response_format))
        return pieces

    def _write_answer(self, message: Message, thinks: bool) -> str:
        tags = self.calls.tags
        reasoning = message.reasoning if message.reasoning and message.reasoning.strip() else ""
        thought = tags.think_open + reasoning + tags.think_close if thinks else ""
        calls = self.calls.write_calls(message.calls) if message.calls else ""
        return thought + tags.content_open + message.text(BREAK) + tags.content_close + calls

    def _declaration(self, marker: str, tools: list[dict[str, Any]]) -> str:
        listed = _sorted_json([as_openai_tool(tool) for tool in tools])
        return _message(self._paragraph(marker).replace(HOLE, listed), role="system", type="tool-declare")

    def _format_note(self, wanted: Any) -> str:
        if not isinstance(wanted, dict):
            return ""
        described = wanted.get("json_schema")
        schema = described.get("schema", described) if isinstance(described, dict) else None
        return self._note("response-format", f"`response_format={wanted.get('type')}`", _sorted_json(schema))

    def _note(self, kind: str, marker: str, value: str = "") -> str:
        """Writes a system message about the request's settings. A checkpoint without its encoder goes without."""
        try:
            return _message(self._paragraph(marker).replace(HOLE, value).strip(), role="system", type=kind)
        except InputError:
            return ""

    def _paragraph(self, marker: str) -> str:
        for text in self._texts:
            if marker in text:
                return text
        raise InputError(f"tools need their paragraph from {self.encoder_file}, which this checkpoint lacks")


def _message(body: str, **attributes: object) -> str:
    return open_tag("message", **attributes) + body + close_tag("message") + END_OF_MESSAGE


def _sorted_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=True)


def _answered_tool(result: Message, calls: Sequence[ToolCall], position: int) -> str:
    """Finds the tool that a result is from: by the call's id, by the message's name, or else by its position."""
    by_id = next((call.name for call in calls if call.id and call.id == result.call_id), None)
    by_position = calls[position].name if position < len(calls) else None
    tool = by_id or result.name or by_position
    if not tool:
        raise InputError("a tool's message must follow the assistant's call that it answers, or have a name")
    return tool
