"""Declares the Messages API's bodies, with every type of block that the anthropic SDK defines."""

from typing import Annotated, Literal

from pydantic import Field

from kvbaton.server.api.generation.conversation_schema import ToolName
from kvbaton.server.api.generation.records import Record, ResultPart
from kvbaton.server.api.generation.schema import Count, SamplingBody, StopString
from kvbaton.server.api.http.body import Body, List
from kvbaton.server.api.http.json_object import Json


class TextBlock(Body):
    type: Literal["text"]
    text: str


class ThinkingBlock(Body):
    """Holds reasoning. A redacted block, which comes from Anthropic's servers, has none to read."""

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Body):
    type: Literal["tool_use", "server_tool_use", "mcp_tool_use"]
    id: str
    name: str
    input: Json


class ToolResultBlock(Body):
    type: Literal["tool_result", "mcp_tool_result"]
    tool_use_id: str
    content: List[ResultPart] | str = ""
    is_error: bool = False
    status: Literal["running", "completed", "failed"] = "completed"


class ServerResultBlock(Body):
    """Holds what one of Anthropic's own tools returned, in a conversation that began on its servers."""

    type: Literal[
        "advisor_tool_result",
        "bash_code_execution_tool_result",
        "code_execution_tool_result",
        "text_editor_code_execution_tool_result",
        "tool_search_tool_result",
        "web_fetch_tool_result",
        "web_search_tool_result",
    ]
    tool_use_id: str
    content: List[Record] | Record


class AttachmentBlock(Record):
    type: Literal["container_upload", "document", "image", "search_result"]


class ClientTool(Body):
    """Is the one type of tool that we take. Only Anthropic's models know the schemas of the others."""

    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: Json
    input_examples: List[Json] = Field([])
    strict: bool | None = None
    defer_loading: bool = False


class ChangedTool(Body):
    type: Literal["tool_reference", "tool_definition", "mcp_tool_reference", "mcp_toolset_reference"]
    name: str = ""
    definition: Annotated[ClientTool | Record, Field(union_mode="left_to_right")] | None = None


class ToolChangeBlock(Body):
    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool


class CompactionBlock(Body):
    """Holds a summary that replaces all before it. Without content, the compaction failed."""

    type: Literal["compaction"]
    content: str = ""
    tool_changes: List[ToolChangeBlock] = Field([])


class ServerNoteBlock(Body):
    """Holds a note of Anthropic's servers: a change of model, or the tools of an MCP server."""

    type: Literal["fallback", "mcp_tool_listing"]


ContentBlock = Annotated[
    TextBlock
    | ThinkingBlock
    | ToolUseBlock
    | ToolResultBlock
    | ServerResultBlock
    | AttachmentBlock
    | ToolChangeBlock
    | CompactionBlock
    | ServerNoteBlock,
    Field(discriminator="type"),
]


class Turn(Body):
    role: Literal["user", "assistant"]
    content: List[ContentBlock] | str


class EffortConfig(Body):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None


SystemBlock = Annotated[TextBlock | ToolChangeBlock, Field(discriminator="type")]


class SystemTurn(Body):
    role: Literal["system"]
    content: List[SystemBlock] | str = ""
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: EffortConfig = EffortConfig()


AnyTurn = Annotated[SystemTurn | Turn, Field(discriminator="role")]


class ModeChoice(Body):
    type: Literal["auto", "any", "none"]
    disable_parallel_tool_use: bool = False


class NamedChoice(Body):
    type: Literal["tool"]
    name: ToolName
    disable_parallel_tool_use: bool = False


ToolChoice = Annotated[ModeChoice | NamedChoice, Field(discriminator="type")]


class ThinkingConfig(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None


class OutputFormat(Body):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(EffortConfig):
    format: OutputFormat | None = None


class CountTokensRequest(Body):
    messages: List[AnyTurn] = Field(min_length=1)
    system: List[TextBlock] | str = ""
    tools: List[ClientTool] = Field([])
    tool_choice: ToolChoice = ModeChoice(type="auto")
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # where the beta had `output_config.format`
    chat_template_kwargs: Json = Field({})


class MessagesRequest(SamplingBody, CountTokensRequest):
    max_tokens: Count
    stop_sequences: List[StopString] = Field([], max_length=64)
