"""Represents a chat in a form that depends on no API dialect and no model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Role = Literal["system", "developer", "latest_reminder", "user", "assistant", "tool"]
INSTRUCTION_ROLES = ("system", "developer", "latest_reminder")  # a format that lacks one writes it as a system message
ToolMode = Literal["none", "auto", "required"]

# A tool as the client wrote it: a function's name, description and parameters, with or without OpenAI's
# {"type": "function", "function": ...} around them. Prompts keep its keys and their order.
ToolJson = dict[str, Any]


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: dict[str, Any]
    arguments_text: str | None = None  # the same JSON in the client's spelling, if it came as a string


@dataclass(frozen=True)
class Message:
    role: Role
    content: str | list[str] = ""  # a list holds the texts of its parts
    name: str | None = None
    reasoning: str | None = None
    calls: Sequence[ToolCall] = ()
    call_id: str | None = None  # of the call that a tool's message answers
    tools: list[ToolJson] = field(default_factory=list)  # those that a system or developer message brings
    response_format: dict[str, Any] | None = None

    def text(self, separator: str = "\n") -> str:
        """Returns the content for a format that has no way to write parts."""
        return self.content if isinstance(self.content, str) else separator.join(self.content)


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[ToolJson] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)  # for the template, such as `enable_thinking`
    add_generation_prompt: bool = True
    continue_final_message: bool = False  # then there is no generation prompt
    response_format: dict[str, Any] | None = None  # as the client wrote it, for a format that shows it to the model
    tool_choice: ToolMode = "auto"  # likewise


def function_of(tool: ToolJson) -> Any:
    """Returns a tool's name, description and parameters, without what OpenAI puts around them."""
    return tool.get("function", tool)


def as_openai_tool(tool: ToolJson) -> ToolJson:
    if "function" not in tool:
        return {"type": "function", "function": tool}
    return tool if "type" in tool else {"type": "function", **tool}


def with_system_first(messages: list[Message]) -> list[Message]:
    """Adds an empty system message if there is none to put the tools in."""
    return messages if messages and messages[0].role == "system" else [Message("system"), *messages]
