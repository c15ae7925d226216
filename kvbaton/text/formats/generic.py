"""Puts tools and their calls into the messages' own text, for a Jinja template that would leave them out."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from kvbaton.text.formats.calls import CallFormat
from kvbaton.text.formats.chat_format import Prompt
from kvbaton.text.formats.conversation import Conversation, Message, ToolCall, ToolJson, function_of, with_system_first
from kvbaton.text.formats.jinja import JinjaTemplate
from kvbaton.text.parsing.json_values import to_json

log = logging.getLogger(__name__)

_INSTRUCTIONS = """You can call these tools. Each line has a tool's name and the JSON schema of its arguments.
<tools>
{tools}
</tools>

When a tool would help, call it exactly like this, and then wait for its result:
{example}"""


class GenericTools:
    def __init__(self, template: JinjaTemplate, calls: CallFormat) -> None:
        self._template = template
        self._calls = calls
        self._has_logged = False

    def render(self, conversation: Conversation) -> Prompt:
        conversation = self._template.in_known_terms(conversation)
        messages = conversation.messages
        if not self._template.shows_calls:
            messages = list(self._with_calls_as_text(messages))
        if conversation.tools and not self._template.shows_tools:
            system, *others = with_system_first(messages)
            content = _paragraphs(system.text(), self._instructions(conversation.tools))
            messages = [replace(system, content=content), *others]
        if not self._has_logged and messages != conversation.messages:
            self._has_logged = True
            log.warning("the chat template ignores tools or their calls, so they are put in the messages' text")
        return self._template.render(replace(conversation, messages=messages), self._calls.tags.think_open)

    def _instructions(self, tools: list[ToolJson]) -> str:
        call = ToolCall("", "TOOL_NAME", {"ARGUMENT_NAME": "VALUE"})
        call = call._replace(id=self._calls.call_id(call, 0))
        example = self._calls.write_calls([call])
        functions = "\n".join(to_json(function_of(tool)) for tool in tools)
        return _INSTRUCTIONS.format(tools=functions, example=example)

    def _with_calls_as_text(self, messages: list[Message]) -> Iterator[Message]:
        for are_results, run in groupby(messages, key=lambda message: message.role == "tool"):
            if are_results:
                results = [f"<tool_response>\n{message.text()}\n</tool_response>" for message in run]
                yield Message("user", "\n".join(results))
                continue
            for message in run:
                if message.calls:
                    content = _paragraphs(message.text(), self._calls.write_calls(message.calls))
                    yield replace(message, content=content, calls=())
                else:
                    yield message


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
