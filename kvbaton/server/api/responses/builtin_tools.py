"""Offers the tools that the Responses API defines and the client runs.

A model sees each as a function of the same name:

    the model writes    shell({"commands": ["ls"]})
    the client gets     {"type": "shell_call", "action": {"commands": ["ls"]}}
"""

from typing import Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic.json_schema import SkipJsonSchema

from kvbaton.refusals import InputError
from kvbaton.server.api.http.body import without_nulls
from kvbaton.server.api.http.json_object import Json
from kvbaton.server.api.responses.tool_schema import BuiltinTool


class _Arguments(BaseModel):
    """Refuses an unknown argument, since the client would run the call as if it were not there."""

    model_config = ConfigDict(extra="forbid", strict=True)


class _ShellAction(_Arguments):
    commands: list[str] = Field(min_length=1, description="Command lines, which are run in order.")
    timeout_ms: int | SkipJsonSchema[None] = None
    max_output_length: int | SkipJsonSchema[None] = Field(
        None,
        description="In characters, for each command.",
    )


class _LocalShellAction(_Arguments):
    command: list[str] = Field(
        min_length=1,
        description='A program and its arguments, such as ["bash", "-c", "ls"].',
    )
    working_directory: str | SkipJsonSchema[None] = None
    env: dict[str, str] = Field({})
    timeout_ms: int | SkipJsonSchema[None] = None


class _PatchOperation(_Arguments):
    type: Literal["create_file", "update_file", "delete_file"]
    path: str
    diff: str | SkipJsonSchema[None] = None

    @model_validator(mode="after")
    def _has_diff(self) -> Self:
        if self.diff is None and self.type != "delete_file":
            raise InputError("diff is required")
        return self


class _SearchArguments(BaseModel):
    """Takes any arguments, since the client defines and checks those of its search."""


class _Builtin(NamedTuple):
    description: str
    arguments: type[BaseModel]
    field: str  # of the call's item, which holds the arguments
    implied: Json  # what that field must have, and the model need not write


_PATCH_DESCRIPTION = """\
Creates, updates or deletes one file.
To create a file, give each of its lines in `diff`, with + before it.
To update a file, give one or more hunks in `diff`. \
A hunk starts with a line that is @@, with no line numbers. \
Each of its other lines starts with a space if it stays, - if it is removed, or + if it is added. \
Give three unchanged lines before and after each change.
To delete a file, leave `diff` out."""

_BUILTINS = {
    "shell": _Builtin(
        description="Runs shell commands, and returns their output.",
        arguments=_ShellAction,
        field="action",
        implied={},
    ),
    "local_shell": _Builtin(
        description="Runs a program, and returns its output.",
        arguments=_LocalShellAction,
        field="action",
        implied={"type": "exec", "env": {}},
    ),
    "apply_patch": _Builtin(
        description=_PATCH_DESCRIPTION,
        arguments=_PatchOperation,
        field="operation",
        implied={},
    ),
    "tool_search": _Builtin(
        description="Finds more tools, which can then be called.",
        arguments=_SearchArguments,
        field="arguments",
        implied={},
    ),
}


def as_function(tool: BuiltinTool) -> Json:
    builtin = _BUILTINS[tool.type]
    lines = [tool.description or builtin.description]
    if tool.environment and tool.environment.skills:
        lines.append("Each of these skills is a folder, with its instructions in SKILL.md:")
        for skill in tool.environment.skills:
            lines.append(f"- {skill.name}, at {skill.path}: {skill.description}")
    parameters = tool.parameters or _parameters(builtin.arguments)
    return {"name": tool.type, "description": "\n".join(lines), "parameters": parameters}


def _parameters(arguments: type[BaseModel]) -> Json:
    """Returns the JSON schema without pydantic's titles and defaults, which would only lengthen the prompt."""
    schema = arguments.model_json_schema()
    properties = {
        name: {key: value for key, value in member.items() if key not in ("title", "default")}
        for name, member in schema["properties"].items()
    }
    return {"type": "object", "properties": properties, "required": schema.get("required", [])}


def call_fields(tool_type: str, arguments: Json) -> Json | None:
    """Returns the type and the fields of a call's item, or None if the arguments do not fit the tool."""
    builtin = _BUILTINS[tool_type]
    try:
        builtin.arguments.model_validate(arguments)
    except ValidationError:
        return None
    fields = {"type": f"{tool_type}_call", builtin.field: builtin.implied | arguments}
    return fields | {"execution": "client"} if tool_type == "tool_search" else fields


def written_arguments(tool_type: str, fields: Json) -> Json:
    """Undoes `call_fields`, so that the next prompt has the call as the model wrote it, and finds its pages.

    The call of a tool that is never offered here has all of its item's fields as arguments.
    """
    builtin = _BUILTINS.get(tool_type)
    if builtin is None:
        return fields
    arguments = fields.get(builtin.field)
    if not isinstance(arguments, dict):
        return fields
    # The SDKs sort an item's keys, and a model writes them in the schema's order.
    ordered = dict.fromkeys(builtin.arguments.model_fields) | arguments
    given = without_nulls(ordered)
    return {key: value for key, value in given.items() if value != builtin.implied.get(key)}
