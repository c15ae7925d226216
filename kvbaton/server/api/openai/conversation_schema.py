"""The messages and tools of OpenAI's chat request, with their limits."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from kvbaton.server.api.body import Body, List

ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]


class TextPart(Body):
    type: Literal["text"]
    text: str


class ThinkingPart(Body):
    type: Literal["thinking"]
    thinking: str


class RefusalPart(Body):
    type: Literal["refusal"]
    refusal: str


class CalledFunction(Body):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Body):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: List[TextPart | ThinkingPart | RefusalPart] | str = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None  # the same, in vLLM's name. Other servers have objects here.
    tool_calls: List[ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: CalledFunction | None = None

    @model_validator(mode="after")
    def _has_content(self) -> "Message":
        if self.role not in ("assistant", "function") and "content" not in self.model_fields_set:
            raise ValueError("content is required")
        return self


class Function(Body):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: List[Tool] = Field(max_length=512)


class AllowedToolsChoice(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class Conversation(Body):
    messages: List[Message] = Field(min_length=1, max_length=16384)
    tools: List[Tool] = Field([], max_length=512)
    functions: List[Function] = Field([], max_length=512)  # the form before `tools`
    reasoning_effort: str | None = Field(None, max_length=32)
    enable_thinking: bool | None = None
    chat_template_kwargs: dict[str, Any] = Field({})
    add_generation_prompt: bool = True
    continue_final_message: bool = False
