"""The Responses API's request body."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Discriminator, Field, Tag

from kvbaton.server.api.body import Body, List
from kvbaton.server.api.openai.conversation_schema import ToolName
from kvbaton.server.api.openai.schema import Count, SamplingBody
from kvbaton.server.api.translation import ResultPart


class InputText(Body):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class MessageItem(Body):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: List[InputText] | str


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
    call_id: str
    output: List[ResultPart] | str


class HostedCallItem(Body):
    """From a conversation that began on OpenAI's servers."""

    type: Literal["web_search_call"]


def _message_by_default(item: Any) -> Any:
    return item | {"type": "message"} if isinstance(item, dict) and item.get("type") is None else item


Item = Annotated[
    MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem | CallOutputItem | HostedCallItem,
    Field(discriminator="type"),
    BeforeValidator(_message_by_default),
]


class FunctionTool(Body):
    type: Literal["function"]
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class CustomToolFormat(Body):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class CustomTool(Body):
    """Takes one free text in place of arguments."""

    type: Literal["custom"]
    name: ToolName
    description: str | None = None
    format: CustomToolFormat | None = None


class NamespaceTool(Body):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: List[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]]


class HostedTool(Body):
    """Any other type, such as `web_search`, which OpenAI's servers would run themselves."""

    type: str


def _kind_of_tool(tool: Any) -> str:
    """The tags are spelled unlike any key, or an error's path would take one for a step into the tool."""
    kind = tool.get("type") if isinstance(tool, dict) else getattr(tool, "type", None)
    return f"{kind} tool" if kind in ("function", "custom", "namespace") else "hosted tool"


AnyTool = Annotated[
    Annotated[FunctionTool, Tag("function tool")]
    | Annotated[CustomTool, Tag("custom tool")]
    | Annotated[NamespaceTool, Tag("namespace tool")]
    | Annotated[HostedTool, Tag("hosted tool")],
    Discriminator(_kind_of_tool),
]


class NamedChoice(Body):
    type: Literal["function", "custom"]
    name: ToolName
    namespace: str | None = None


class AllowedChoice(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: List[NamedChoice]


class PlainFormat(Body):
    type: Literal["text", "json_object"]


class SchemaFormat(Body):
    type: Literal["json_schema"]
    name: str = "answer"
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None


class TextConfig(Body):
    format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] = PlainFormat(type="text")


class ReasoningConfig(Body):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None


class ResponsesRequest(SamplingBody):
    input: List[Item] | str
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: List[AnyTool] = Field([])
    tool_choice: (
        Annotated[NamedChoice | AllowedChoice, Field(discriminator="type")] | Literal["none", "auto", "required"]
    ) = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    chat_template_kwargs: dict[str, Any] = Field({})
    metadata: dict[str, str] = Field({}, max_length=16)
    store: bool = False
    # These four need a server that keeps things, and are refused.
    previous_response_id: str | None = None
    conversation: Any = None
    prompt: Any = None
    background: bool = False
