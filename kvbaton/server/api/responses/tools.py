"""The Responses API's tools as plain functions, which are all that a model's chat format has."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kvbaton.server.api.generation.custom_tools import custom_function
from kvbaton.server.api.http.json_object import Json
from kvbaton.server.api.responses import builtin_tools
from kvbaton.server.api.responses.schema import ConfigurationItem, ResponsesRequest, ToolsItem
from kvbaton.server.api.responses.tool_schema import (
    AnyTool,
    BuiltinTool,
    CustomTool,
    CustomToolFormat,
    FunctionTool,
    HostedTool,
    NamespaceTool,
    ToolReference,
    ToolUpdate,
)


def qualified_name(namespace: str | None, name: str) -> str:
    """Returns the name that the model sees."""
    return f"{namespace}.{name}" if namespace else name


class FlatTool(NamedTuple):
    tool: FunctionTool | CustomTool | BuiltinTool
    namespace: str = ""
    preface: str = ""  # of its description

    @property
    def name(self) -> str:
        return self.tool.type if isinstance(self.tool, BuiltinTool) else qualified_name(self.namespace, self.tool.name)

    @property
    def is_deferred(self) -> bool:
        return not isinstance(self.tool, BuiltinTool) and bool(self.tool.defer_loading)

    def as_function(self) -> Json:
        tool = self.tool
        if isinstance(tool, BuiltinTool):
            return builtin_tools.as_function(tool)
        description = "\n\n".join(filter(None, [self.preface, tool.description])) or tool.description
        if isinstance(tool, CustomTool):
            grammar = tool.format or CustomToolFormat(type="text")
            return custom_function(self.name, description, grammar.syntax, grammar.definition)
        return {
            "name": self.name,
            "description": description,
            "parameters": tool.parameters,
            "strict": tool.strict or None,
        }


def is_hosted(tool: AnyTool) -> bool:
    """Returns whether OpenAI's servers would run the tool themselves. Nothing here can, so the model never sees it."""
    return isinstance(tool, HostedTool) or (isinstance(tool, BuiltinTool) and not tool.is_run_by_client)


def flatten(tools: Iterable[AnyTool]) -> Iterator[FlatTool]:
    """Hosted tools are left out. A namespace's description is given once, with its first tool."""
    for tool in tools:
        if isinstance(tool, NamespaceTool):
            for index, member in enumerate(tool.tools):
                yield FlatTool(member, tool.name, preface="" if index else tool.description)
        elif isinstance(tool, FunctionTool | CustomTool | BuiltinTool) and not is_hosted(tool):
            yield FlatTool(tool)


def offered_tools(body: ResponsesRequest) -> dict[str, FlatTool]:
    """Returns, by name, the tools that the model may call once the history has added and removed its own."""
    tools = _ToolSet()
    tools.define(body.tools)
    if "tool_search" in tools.defined:  # the deferred tools wait until a search finds them
        for name, tool in tools.defined.items():
            tools.switch(name, is_on=not tool.is_deferred)
    for item in body.items:
        if isinstance(item, ToolsItem):
            tools.define(item.tools)
        elif isinstance(item, ConfigurationItem):
            tools.update(item.tools)
    return {name: tool for name, tool in tools.defined.items() if tools.is_on(tool)}


class _ToolSet:
    """A tool that was removed stays defined, since a later reference may bring it back.

    A change applies to one tool, to a namespace (`wiki.*`) or to all tools (`*`). The latest that covers a tool wins.
    """

    def __init__(self) -> None:
        self.defined: dict[str, FlatTool] = {}
        self._changes: dict[str, tuple[int, bool]] = {}
        self._serials = itertools.count()

    def is_on(self, tool: FlatTool) -> bool:
        patterns = (tool.name, f"{tool.namespace}.*", "*")
        _, is_on = max(self._changes[pattern] for pattern in patterns if pattern in self._changes)
        return is_on

    def switch(self, pattern: str, is_on: bool) -> None:
        self._changes[pattern] = (next(self._serials), is_on)

    def define(self, tools: Iterable[AnyTool]) -> None:
        for tool in flatten(tools):
            self.defined[tool.name] = tool
            self.switch(tool.name, is_on=True)

    def update(self, update: ToolUpdate) -> None:
        if update.replace is not None:
            self.switch("*", is_on=False)
        for reference in update.remove:
            self.switch(_pattern(reference), is_on=False)
        for entry in update.replace or update.add:
            if entry.definition:
                self.define([entry.definition])
            if entry.reference:
                self.switch(_pattern(entry.reference), is_on=True)


def _pattern(reference: ToolReference) -> str:
    if reference.type == "namespace":
        return f"{reference.name}.*"
    if reference.type in ("function", "custom"):
        return qualified_name(reference.namespace, reference.name)
    return reference.type
