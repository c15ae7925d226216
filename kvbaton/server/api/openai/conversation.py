"""OpenAI's messages and tools as a `Conversation`, whichever of their spellings a client uses."""

from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from kvbaton.server.api.body import MAX_CONTAINERS, count_containers
from kvbaton.server.api.openai import conversation_schema as schema
from kvbaton.text.formats.conversation import Conversation, Message, Role, ToolCall

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}


def offered_functions(body: schema.Conversation) -> list[schema.Function]:
    return [tool.function for tool in body.tools] or body.functions


def to_conversation(body: schema.Conversation) -> Conversation:
    _check_arguments(body.messages)
    shown = {"name", "description", "parameters"}
    return Conversation(
        messages=[_message(message) for message in body.messages],
        tools=[function.model_dump(include=shown, exclude_none=True) for function in offered_functions(body)],
        variables=_variables(body),
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
    )


def _variables(body: schema.Conversation) -> dict[str, Any]:
    """`chat_template_kwargs` has the last word, then `enable_thinking`, then `reasoning_effort`."""
    variables: dict[str, Any] = {}
    if body.reasoning_effort is not None:
        variables = {"reasoning_effort": body.reasoning_effort, "enable_thinking": body.reasoning_effort != "none"}
    if body.enable_thinking is not None:
        variables["enable_thinking"] = body.enable_thinking
    if "thinking" in body.chat_template_kwargs:
        variables.pop("enable_thinking", None)
    return variables | body.chat_template_kwargs


def _message(message: schema.Message) -> Message:
    texts, thoughts = [], []
    for part in [message.content] if isinstance(message.content, str) else message.content:
        match part:
            case str(text) | schema.TextPart(text=text) | schema.RefusalPart(refusal=text):
                texts.append(text)
            case schema.ThinkingPart():
                thoughts.append(part.thinking)
    spellings = (message.reasoning_content, message.reasoning, "\n".join(thoughts) if thoughts else None)
    return Message(
        _ROLES[message.role],
        content="\n".join(texts),
        name=message.name,
        reasoning=next((text for text in spellings if isinstance(text, str)), None),
        calls=[ToolCall(call.id, call.function.name, _arguments(call.function)) for call in _calls(message)],
        call_id=message.tool_call_id,
    )


def _calls(message: schema.Message) -> list[schema.ToolCall]:
    if message.function_call and not message.tool_calls:
        return [schema.ToolCall(function=message.function_call)]
    return message.tool_calls or []


def _arguments(function: schema.CalledFunction) -> dict[str, Any]:
    """A call that was cut short comes back in the history, and must not fail every later turn."""
    arguments: Any = function.arguments
    with suppress(ValueError):
        arguments = from_json(arguments) if isinstance(arguments, str) else arguments
    return arguments if isinstance(arguments, dict) else {}


def _check_arguments(messages: list[schema.Message]) -> None:
    """Arguments are JSON inside strings, so the body's own limit has not seen them, and they are parsed too."""
    arguments = [call.function.arguments for message in messages for call in _calls(message)]
    if sum(count_containers(text.encode()) for text in arguments if isinstance(text, str)) > MAX_CONTAINERS:
        raise ValueError(f"tool calls' arguments may have at most {MAX_CONTAINERS} arrays and objects")
