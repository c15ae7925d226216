"""Renders a checkpoint's Jinja template, in transformers' sandbox."""

import inspect
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2
from transformers import PreTrainedTokenizerFast

from kvbaton.refusals import InputError
from kvbaton.text.control_tokens import ESCAPE
from kvbaton.text.formats.chat_format import Prompt
from kvbaton.text.formats.conversation import INSTRUCTION_ROLES, Conversation, Message, ToolCall, as_openai_tool
from kvbaton.text.parsing.json_values import to_json

_RESERVED_KWARGS = set(inspect.signature(PreTrainedTokenizerFast.apply_chat_template).parameters) - {"documents"}

_TRIAL_TOOL = {
    "name": "trial_tool",
    "description": "Tried once.",
    "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "Any."}}, "required": []},
}
_TRIAL_QUESTION = {"role": "user", "content": "Hello"}
_TRIAL_ARGUMENTS = '{"key":"trial_value"}'
_TRIAL_TEXT = "trial\npart"  # a template that prints a list of parts as it is would escape the line break


def read_template(path: str | None) -> str | None:
    """Reads the file that `--chat-template` names, and checks its syntax."""
    if path is None:
        return None
    template = Path(path).expanduser().read_text(encoding="utf-8-sig")
    plain_jinja = re.sub(r"{%-? (end)?generation -?%}", "", template)  # a tag that transformers adds
    try:
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain_jinja)
    except jinja2.TemplateSyntaxError as error:
        raise InputError(f"{path}, line {error.lineno}: {error.message}") from None
    return template


class JinjaTemplate:
    """Gives the template a client's messages as they came, so that the prompt is `apply_chat_template`'s.

    A message can come in several forms: its content as a string or as parts, and a call's arguments as an object or as
    text. A template that would fail on one form, or garble it, gets the other. Nothing declares which forms a template
    takes, so each form is tried once on a short conversation.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.source = str(tokenizer.chat_template or "")
        self._unknown_roles = {role for role in INSTRUCTION_ROLES if not re.search(f"['\"]{role}['\"]", self.source)}
        with_object = _trial_chat({"key": "trial_value"})
        with_text = _trial_chat(_TRIAL_ARGUMENTS)
        self.shows_tools = self._shows([_TRIAL_QUESTION], "trial_tool")
        self._takes_arguments_as_object = self._shows(with_object, "trial_value")
        self._takes_arguments_as_text = self._shows(with_text, _TRIAL_ARGUMENTS)
        chat = with_object if self._takes_arguments_as_object else with_text
        self.shows_calls = self._shows(chat, "trial_value") and self._shows(chat, "trial_result")
        self._roles_with_parts = self._find_roles_with_parts(chat)

    def _find_roles_with_parts(self, trial_chat: list[dict[str, Any]]) -> set[str]:
        """Returns the roles whose content the template can take as a list of parts."""
        question, call, result = trial_chat
        parts = [{"type": "text", "text": _TRIAL_TEXT}]
        trials = {role: [{"role": role, "content": parts}, question] for role in INSTRUCTION_ROLES}
        trials["user"] = [question | {"content": parts}]
        trials["assistant"] = [question, {"role": "assistant", "content": parts}, question]
        trials["tool"] = [question, call, result | {"content": parts}]
        return {role for role, messages in trials.items() if self._shows(messages, _TRIAL_TEXT)}

    def in_known_terms(self, conversation: Conversation) -> Conversation:
        """Gathers all the tools in one list, and turns each role that the template does not name into "system".

        Templates read only one list of tools, and most drop a message whose role they do not name.
        """
        tools = list(conversation.tools)
        messages = []
        for message in conversation.messages:
            tools += message.tools
            messages.append(replace(message, role="system") if message.role in self._unknown_roles else message)
        return replace(conversation, messages=messages, tools=tools)

    def render(self, conversation: Conversation, think_open: str) -> Prompt:
        reserved = _RESERVED_KWARGS & set(conversation.variables)
        if reserved:
            raise InputError(f"chat_template_kwargs cannot set {min(reserved)}")
        if "response_format" not in self.source and any(message.response_format for message in conversation.messages):
            raise InputError("this chat template ignores a message's response_format; give it as the request's")
        text = self._apply(
            [self._as_dict(message) for message in conversation.messages],
            tools=[as_openai_tool(tool) for tool in conversation.tools] or None,
            add_generation_prompt=conversation.add_generation_prompt,
            continue_final_message=conversation.continue_final_message,
            **conversation.variables,
        )
        return Prompt(text, in_reasoning=text.rstrip().endswith(think_open))

    def _apply(self, messages: list[dict[str, Any]], /, **options: Any) -> str:
        if not self.source:
            raise InputError("this checkpoint has no chat template; start the server with --chat-template")
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except Exception as error:  # a template can raise anything
            raise InputError(f"the chat template refused them: {error}".replace(ESCAPE, "")) from None

    def _shows(self, messages: list[dict[str, Any]], text: str) -> bool:
        """Says whether the template renders these messages, with the trial tool, as a prompt that has `text`."""
        with suppress(ValueError):
            return text in self._apply(messages, tools=[as_openai_tool(_TRIAL_TOOL)], add_generation_prompt=True)
        return False

    def _as_dict(self, message: Message) -> dict[str, Any]:
        """Returns the message in OpenAI's shape, as templates expect."""
        content: Any = message.text()
        if isinstance(message.content, list) and message.role in self._roles_with_parts:
            content = [{"type": "text", "text": text} for text in message.content]
        calls = [_as_openai_call(call.id, call.name, self._arguments(call)) for call in message.calls]
        fields = {
            "role": message.role,
            "content": content,
            "name": message.name,
            "reasoning_content": message.reasoning,
            "tool_calls": calls or None,
            "tool_call_id": message.call_id,
            "response_format": message.response_format,
        }
        return {key: value for key, value in fields.items() if value is not None}

    def _arguments(self, call: ToolCall) -> dict[str, Any] | str:
        """GLM's templates need an object, DeepSeek's need a string, and Kimi's take either."""
        if self._takes_arguments_as_text and call.arguments_text is not None:
            return call.arguments_text
        return call.arguments if self._takes_arguments_as_object else to_json(call.arguments)


def _as_openai_call(call_id: str, name: str, arguments: dict[str, Any] | str) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _trial_chat(arguments: dict[str, Any] | str) -> list[dict[str, Any]]:
    """Returns a question, a call with these arguments, and the call's result."""
    call = _as_openai_call("trial0001", "trial_tool", arguments)
    return [
        _TRIAL_QUESTION,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "trial_result", "tool_call_id": "trial0001"},
    ]
