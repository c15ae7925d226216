"""The Messages API's request bodies."""

from typing import Annotated, Any, Literal

from pydantic import Field

from kvbaton.server.api.body import Body, List
from kvbaton.server.api.openai.conversation_schema import ToolName
from kvbaton.server.api.openai.schema import Count, SamplingBody, Stop
from kvbaton.server.api.translation import ResultPart


class TextBlock(Body):
    type: Literal["text"]
    text: str


class ThinkingBlock(Body):
    """A redacted one, from a conversation that began on Anthropic's servers, has nothing that we can read."""

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Body):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolResultBlock(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: List[ResultPart] | str = ""


class SystemTurn(Body):
    role: Literal["system"]
    content: List[TextBlock] | str


class UserTurn(Body):
    role: Literal["user"]
    content: List[Annotated[TextBlock | ToolResultBlock, Field(discriminator="type")]] | str


class AssistantTurn(Body):
    role: Literal["assistant"]
    content: List[Annotated[TextBlock | ThinkingBlock | ToolUseBlock, Field(discriminator="type")]] | str


class ClientTool(Body):
    """The other types are Anthropic's own tools, whose schemas only its models know."""

    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool | None = None


class ModeChoice(Body):
    type: Literal["auto", "any", "none"]
    disable_parallel_tool_use: bool = False


class ToolChoice(Body):
    type: Literal["tool"]
    name: ToolName
    disable_parallel_tool_use: bool = False


class ThinkingConfig(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None


class OutputFormat(Body):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class CountTokensRequest(Body):
    messages: List[Annotated[SystemTurn | UserTurn | AssistantTurn, Field(discriminator="role")]] = Field(min_length=1)
    system: List[TextBlock] | str = ""
    tools: List[ClientTool] = Field([])
    tool_choice: Annotated[ModeChoice | ToolChoice, Field(discriminator="type")] = ModeChoice(type="auto")
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # where the beta had `output_config.format`
    chat_template_kwargs: dict[str, Any] = Field({})


class MessagesRequest(SamplingBody, CountTokensRequest):
    max_tokens: Count
    stop_sequences: List[Stop] = Field([], max_length=64)
