"""A chat, in no API's terms and no model's."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

Role = Literal["system", "user", "assistant", "tool"]


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Message:
    role: Role
    content: str = ""
    name: str | None = None
    reasoning: str | None = None
    calls: Sequence[ToolCall] = ()
    call_id: str | None = None  # of the call that a tool's message answers


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)  # each one's name, description and parameters
    variables: dict[str, Any] = field(default_factory=dict)  # for the template, such as `enable_thinking`
    add_generation_prompt: bool = True
    continue_final_message: bool = False  # then there is no generation prompt


class Template(Protocol):
    def render(self, conversation: Conversation) -> str:
        """Raises ValueError for a conversation that the model cannot take."""


def with_system_first(messages: list[Message]) -> list[Message]:
    """For a template that puts the tools in the first system message."""
    return messages if messages and messages[0].role == "system" else [Message("system"), *messages]
