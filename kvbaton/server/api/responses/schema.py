"""Declares the Responses API's body, with every type of input item that the openai SDK defines."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from kvbaton.server.api.generation.records import Record, ResultPart
from kvbaton.server.api.generation.schema import Count, SamplingBody
from kvbaton.server.api.http.body import Body, List
from kvbaton.server.api.http.json_object import Json
from kvbaton.server.api.responses.tool_schema import AnyTool, ToolChoice, ToolUpdate


class SchemalessFormat(Body):
    type: Literal["text", "json_object"]


class SchemaFormat(Body):
    type: Literal["json_schema"]
    name: str = "answer"
    description: str | None = None
    schema_: Json = Field(alias="schema")
    strict: bool | None = None


TextFormat = Annotated[SchemalessFormat | SchemaFormat, Field(discriminator="type")]


class TextConfig(Body):
    format: TextFormat = SchemalessFormat(type="text")


class ReasoningConfig(Body):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None


class InputText(Body):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class Attachment(Record):
    type: Literal["input_image", "input_file", "input_audio", "input_video_reference"]


class MessageItem(Body):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: List[Annotated[InputText | Attachment, Field(discriminator="type")]] | str


class ReasoningItem(Body):
    type: Literal["reasoning"]
    content: List[InputText] = Field([])
    summary: List[InputText] = Field([])


class FunctionCallItem(Body):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str = ""
    arguments: str = "{}"


class CustomCallItem(Body):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str = ""
    input: str


class CallOutputItem(Body):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    name: str = ""  # of the tool, which may have spoken without being called
    output: List[ResultPart] | str


class CallRecord(Record):
    """Holds a call or an output of one of the API's own tools."""

    id: str | None = None
    call_id: str | None = None
    approval_request_id: str | None = None

    @property
    def id_of_call(self) -> str:
        return self.call_id or self.approval_request_id or self.id or ""


class OtherCallItem(CallRecord):
    """Holds a call whose output is a later item."""

    type: Literal[
        "apply_patch_call",
        "clock_call",
        "computer_call",
        "local_shell_call",
        "mcp_approval_request",
        "multi_agent_call",
        "program",
        "shell_call",
        "tool_search_call",
        "video_metadata_call",
        "video_read_call",
    ]


class OtherOutputItem(CallRecord):
    type: Literal[
        "apply_patch_call_output",
        "clock_call_output",
        "computer_call_output",
        "local_shell_call_output",
        "mcp_approval_response",
        "multi_agent_call_output",
        "program_output",
        "shell_call_output",
        "video_metadata_call_output",
        "video_read_call_output",
    ]


class HostedCallItem(CallRecord):
    """Holds a call together with its output, from a conversation that began on OpenAI's servers."""

    type: Literal[
        "code_interpreter_call",
        "file_search_call",
        "image_generation_call",
        "mcp_call",
        "mcp_list_tools",
        "web_search_call",
    ]


class NoticeItem(Record):
    """Holds something that the model is told by neither the user nor a tool."""

    type: Literal["agent_message", "compaction", "current_time_reminder", "reasoning_deadline"]


class ToolsItem(Body):
    """Adds tools that the model may call from here on."""

    type: Literal["additional_tools", "tool_search_output"]
    call_id: str = ""
    tools: List[AnyTool]


class ConfigurationItem(Body):
    """Replaces the request's own settings from here on."""

    type: Literal["configuration_update"]
    reasoning: ReasoningConfig = ReasoningConfig()
    text: TextConfig | None = None
    tools: ToolUpdate = ToolUpdate()


class ServerItem(Body):
    """Asks the server for an item that it has stored, or to compact the conversation."""

    type: Literal["item_reference", "compaction_trigger"]


def _with_type(item: Any) -> Any:
    """Fills in the type, which a message and a reference may leave out."""
    if not isinstance(item, dict) or item.get("type") is not None:
        return item
    has_only_an_id = item.keys() - {"type"} == {"id"}
    return item | {"type": "item_reference" if has_only_an_id else "message"}


Item = Annotated[
    MessageItem
    | ReasoningItem
    | FunctionCallItem
    | CustomCallItem
    | CallOutputItem
    | OtherCallItem
    | OtherOutputItem
    | HostedCallItem
    | NoticeItem
    | ToolsItem
    | ConfigurationItem
    | ServerItem,
    Field(discriminator="type"),
    BeforeValidator(_with_type),
]


class PromptCacheOptions(Body):
    prewarm: bool = False  # compute the prompt's pages, and generate nothing


class ResponsesRequest(SamplingBody):
    input: List[Item] | str
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: List[AnyTool] = Field([])
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    prompt_cache_options: PromptCacheOptions = PromptCacheOptions()
    chat_template_kwargs: Json = Field({})
    metadata: dict[str, str] = Field({}, max_length=16)
    store: bool = False
    # These four need a server that keeps things, and are refused.
    previous_response_id: str | None = None
    conversation: Any = None
    prompt: Any = None
    background: bool = False

    @property
    def items(self) -> list[Item]:
        if isinstance(self.input, str):
            return [MessageItem(role="user", content=self.input)]
        return self.input
