"""Declares the Responses API's tools, and the ways in which a request chooses and changes them."""

from typing import Annotated, Any, Literal, get_args

from pydantic import Discriminator, Field, Tag

from kvbaton.server.api.generation.conversation_schema import ToolName
from kvbaton.server.api.http.body import Body, List
from kvbaton.server.api.http.json_object import Json

BuiltinType = Literal["apply_patch", "local_shell", "shell", "tool_search"]


class FunctionTool(Body):
    type: Literal["function"]
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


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
    defer_loading: bool | None = None


class NamespaceTool(Body):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: List[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]]


class Skill(Body):
    name: str = ""
    description: str = ""
    path: str = ""


class ShellEnvironment(Body):
    type: str
    skills: List[Skill] | None = None


class BuiltinTool(Body):
    """Names a tool that the API itself defines, and whose calls are items of their own type."""

    type: BuiltinType
    environment: ShellEnvironment | None = None  # of `shell`
    # These three are of `tool_search`.
    execution: Literal["server", "client"] | None = None
    description: str | None = None
    parameters: Json | None = None

    @property
    def is_run_by_client(self) -> bool:
        if self.type == "tool_search":
            return self.execution == "client"
        return self.environment is None or self.environment.type == "local"


class HostedTool(Body):
    """Stands for any other type, such as `web_search`, which OpenAI's servers would run themselves."""

    type: str


def _kind_of_tool(tool: Any) -> str:
    """Returns a tool's tag in `AnyTool`. No tag may equal a key, or an error's path would include it."""
    kind = tool.get("type") if isinstance(tool, dict) else getattr(tool, "type", None)
    if kind in get_args(BuiltinType):
        return "built-in tool"
    return f"{kind} tool" if kind in ("function", "custom", "namespace") else "hosted tool"


AnyTool = Annotated[
    Annotated[FunctionTool, Tag("function tool")]
    | Annotated[CustomTool, Tag("custom tool")]
    | Annotated[NamespaceTool, Tag("namespace tool")]
    | Annotated[BuiltinTool, Tag("built-in tool")]
    | Annotated[HostedTool, Tag("hosted tool")],
    Discriminator(_kind_of_tool),
]


class NamedChoice(Body):
    type: Literal["function", "custom"]
    name: ToolName
    namespace: str | None = None


class BuiltinChoice(Body):
    type: BuiltinType


class AllowedChoice(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: List[Annotated[NamedChoice | BuiltinChoice, Field(discriminator="type")]]


ToolChoice = (
    Annotated[NamedChoice | BuiltinChoice | AllowedChoice, Field(discriminator="type")]
    | Literal["none", "auto", "required"]
)


class ToolReference(Body):
    """Names a function, a custom tool or a namespace. Any other tool is named by its type alone."""

    type: str
    name: str = ""
    namespace: str = ""


class ToolEntry(Body):
    definition: AnyTool | None = None
    reference: ToolReference | None = None


class ToolUpdate(Body):
    add: List[ToolEntry] = Field(default=[])
    remove: List[ToolReference] = Field(default=[])
    replace: List[ToolEntry] | None = None
