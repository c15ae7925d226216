"""A checkpoint's Jinja template, rendered in transformers' sandbox."""

import inspect
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2
from transformers import PreTrainedTokenizerFast

from kvbaton.text.control_tokens import ESCAPE
from kvbaton.text.formats.conversation import Conversation, Message, ToolCall
from kvbaton.text.parsing.json_values import to_json

_RESERVED_KWARGS = set(inspect.signature(PreTrainedTokenizerFast.apply_chat_template).parameters) - {"documents"}

_TRIAL_TOOL = {
    "name": "trial_tool",
    "description": "Tried once.",
    "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "Any."}}, "required": []},
}
_TRIAL_MESSAGES = [
    Message("user", "Hello"),
    Message("assistant", calls=[ToolCall("trial0001", "trial_tool", {"key": "trial_value"})]),
    Message("tool", "trial_result", call_id="trial0001"),
]


def read_template(path: str | None) -> str | None:
    if path is None:
        return None
    template = Path(path).expanduser().read_text(encoding="utf-8-sig")
    plain_jinja = re.sub(r"{%-? (end)?generation -?%}", "", template)  # a tag that transformers adds
    try:
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain_jinja)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"{path}, line {error.lineno}: {error.message}") from None
    return template


class JinjaTemplate:
    """Nothing declares what a template does with tools, so it is tried on a short conversation."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.source = str(tokenizer.chat_template or "")
        self._takes_arguments_as_text = False
        self.shows_tools = self._shows(Conversation(_TRIAL_MESSAGES[:1], [_TRIAL_TOOL]), "trial_tool")
        loop = Conversation(_TRIAL_MESSAGES, [_TRIAL_TOOL])
        if not self._shows(loop, "trial_value"):
            self._takes_arguments_as_text = True  # DeepSeek's join them to other strings
        self.shows_calls = self._shows(loop, "trial_value") and self._shows(loop, "trial_result")

    def render(self, conversation: Conversation) -> str:
        if not self.source:
            raise ValueError("this checkpoint has no chat template; start the server with --chat-template")
        if reserved := _RESERVED_KWARGS & set(conversation.variables):
            raise ValueError(f"chat_template_kwargs cannot set {min(reserved)}")
        try:
            text = self._tokenizer.apply_chat_template(
                [self._as_dict(message) for message in conversation.messages],
                tools=[{"type": "function", "function": tool} for tool in conversation.tools] or None,
                add_generation_prompt=conversation.add_generation_prompt,
                continue_final_message=conversation.continue_final_message,
                tokenize=False,
                **conversation.variables,
            )
        except Exception as error:  # a template can raise anything
            raise ValueError(f"the chat template refused them: {error}".replace(ESCAPE, "")) from None
        return str(text)

    def _shows(self, conversation: Conversation, text: str) -> bool:
        with suppress(ValueError):
            return text in self.render(conversation)
        return False

    def _as_dict(self, message: Message) -> dict[str, Any]:
        """In OpenAI's shape, as templates expect."""
        fields = {
            "role": message.role,
            "content": message.content,
            "name": message.name,
            "reasoning_content": message.reasoning,
            "tool_calls": [self._call_as_dict(call) for call in message.calls] or None,
            "tool_call_id": message.call_id,
        }
        return {key: value for key, value in fields.items() if value is not None}

    def _call_as_dict(self, call: ToolCall) -> dict[str, Any]:
        arguments = to_json(call.arguments) if self._takes_arguments_as_text else call.arguments
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
