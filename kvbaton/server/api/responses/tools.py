"""The Responses API's tools as plain functions, which are all that a model's chat format has."""

from collections.abc import Iterator
from typing import NamedTuple

from kvbaton.server.api.responses.schema import AnyTool, CustomTool, FunctionTool, NamespaceTool
from kvbaton.server.api.translation import Json

CUSTOM_ARGUMENT = "input"  # a custom tool is a function with this one string
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {CUSTOM_ARGUMENT: {"type": "string"}},
    "required": [CUSTOM_ARGUMENT],
    "additionalProperties": False,
}


def qualified_name(namespace: str | None, name: str) -> str:
    """As the model sees it."""
    return f"{namespace}.{name}" if namespace else name


class FlatTool(NamedTuple):
    tool: FunctionTool | CustomTool
    namespace: str = ""
    preface: str = ""  # of its description

    @property
    def name(self) -> str:
        return qualified_name(self.namespace, self.tool.name)

    def as_function(self) -> Json:
        tool, paragraphs = self.tool, [self.preface, self.tool.description]
        if isinstance(tool, FunctionTool):
            function: Json = {"parameters": tool.parameters, "strict": tool.strict}
        else:
            function = {"parameters": _CUSTOM_PARAMETERS}
            if tool.format and tool.format.definition:
                rule = f"`{CUSTOM_ARGUMENT}` must follow this {tool.format.syntax} grammar:"
                paragraphs += [rule, tool.format.definition]
        description = "\n\n".join(filter(None, paragraphs)) or tool.description
        return {"name": self.name, "description": description, **function}


def flatten(tools: list[AnyTool]) -> Iterator[FlatTool]:
    """Hosted tools are left out. A namespace's description is given once, with its first tool."""
    for tool in tools:
        if isinstance(tool, NamespaceTool):
            for index, member in enumerate(tool.tools):
                yield FlatTool(member, tool.name, preface="" if index else tool.description)
        elif isinstance(tool, FunctionTool | CustomTool):
            yield FlatTool(tool)
