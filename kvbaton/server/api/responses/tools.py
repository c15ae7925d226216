"""Turns the Responses API's tools into plain functions, which are all that a chat format has."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kvbaton.server.api.generation.custom_tools import custom_function
from kvbaton.server.api.generation.translation import function_json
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
    """Holds one tool that the model can call, taken out of its namespace."""

    tool: FunctionTool | CustomTool | BuiltinTool
    namespace: str = ""
    preface: str = ""  # goes before the tool's own description

    @property
    def name(self) -> str:
        if isinstance(self.tool, BuiltinTool):
            return self.tool.type
        return qualified_name(self.namespace, self.tool.name)

    @property
    def is_deferred(self) -> bool:
        return not isinstance(self.tool, BuiltinTool) and bool(self.tool.defer_loading)

    def as_function(self) -> Json:
        tool = self.tool
        if isinstance(tool, BuiltinTool):
            return builtin_tools.as_function(tool)
        description = tool.description
        if self.preface:
            description = f"{self.preface}\n\n{description}" if description else self.preface
        if isinstance(tool, CustomTool):
            grammar = tool.format or CustomToolFormat(type="text")
            return custom_function(self.name, description, grammar.syntax, grammar.definition)
        return function_json(self.name, description, tool.parameters, tool.strict)


def is_hosted(tool: AnyTool) -> bool:
    """Returns whether OpenAI's servers would run the tool. We cannot, so the model never sees it."""
    if isinstance(tool, BuiltinTool):
        return not tool.is_run_by_client
    return isinstance(tool, HostedTool)


def flatten(tools: Iterable[AnyTool]) -> Iterator[FlatTool]:
    """Yields the tools that are not hosted. A namespace's description goes with its first tool."""
    for tool in tools:
        if isinstance(tool, NamespaceTool):
            for index, member in enumerate(tool.tools):
                yield FlatTool(member, tool.name, preface="" if index else tool.description)
        elif isinstance(tool, FunctionTool | CustomTool | BuiltinTool) and not is_hosted(tool):
            yield FlatTool(tool)


def offered_tools(body: ResponsesRequest) -> dict[str, FlatTool]:
    """Returns, by name, the tools that the model may call after the history's changes to them."""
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


class _Switch(NamedTuple):
    serial: int  # a later switch has a higher one
    is_on: bool


class _ToolSet:
    """Follows which tools are on. A removed tool stays defined, since a reference may bring it back.

    A switch applies to one tool, to a namespace (`wiki.*`) or to all tools (`*`). The latest switch
    that covers a tool wins.
    """

    def __init__(self) -> None:
        self.defined: dict[str, FlatTool] = {}
        self._switches: dict[str, _Switch] = {}
        self._serials = itertools.count()

    def is_on(self, tool: FlatTool) -> bool:
        patterns = (tool.name, f"{tool.namespace}.*", "*")
        covering = [self._switches[pattern] for pattern in patterns if pattern in self._switches]
        return max(covering).is_on

    def switch(self, pattern: str, is_on: bool) -> None:
        self._switches[pattern] = _Switch(next(self._serials), is_on)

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
