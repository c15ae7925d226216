"""What a body demands of the answer: a structure for its content, and which tools it may or must call."""

from collections.abc import Callable
from typing import Any, NamedTuple

from pydantic_core import from_json

from kvbaton.refusals import InputError
from kvbaton.server.api.generation import schema
from kvbaton.server.api.generation.conversation import offered_functions
from kvbaton.server.api.generation.conversation_schema import CustomTool, Function, FunctionTool, ResponseFormat
from kvbaton.server.api.http.errors import ApiError, bad_request_on_error
from kvbaton.text.formats.calls import Tool
from kvbaton.text.formats.chat_format import AnswerRules
from kvbaton.text.grammars import choice_rule, grammar_rule, json_rule, regex_rule
from kvbaton.text.schemas.limits import MAX_SCHEMA_BYTES

_ANY_OBJECT = {"type": "object"}
_NO_ARGUMENTS = {"additionalProperties": False}


class _ToolChoice(NamedTuple):
    names: list[str] | None  # None for all that are offered
    must_call: bool = False
    single_call: bool = False


def content_constraint(body: schema.GenerationBody) -> tuple[str, str | None]:
    """The field that asks for one, and its rule."""
    outputs = body.structured_outputs or schema.StructuredOutputs()
    fields: dict[str, tuple[Any, Callable[[Any], str]]] = {
        "response_format": (_response_schema(body.response_format), _schema_rule),
        "structured_outputs.json": (outputs.json_, _schema_rule),
        "structured_outputs.json_object": (_ANY_OBJECT if outputs.json_object else None, _schema_rule),
        "structured_outputs.regex": (outputs.regex, regex_rule),
        "structured_outputs.choice": (outputs.choice, choice_rule),
        "structured_outputs.grammar": (outputs.grammar or None, grammar_rule),
        "guided_json": (body.guided_json, _schema_rule),
        "guided_regex": (body.guided_regex, regex_rule),
        "guided_choice": (body.guided_choice, choice_rule),
        "guided_grammar": (body.guided_grammar or None, grammar_rule),
        "json_schema": (body.json_schema, _schema_rule),
        "regex": (body.regex, regex_rule),
        "ebnf": (body.ebnf or None, grammar_rule),
        "grammar": (body.grammar or None, grammar_rule),
    }
    given = [name for name, (value, _) in fields.items() if value is not None]
    if not given:
        return "response_format", None
    if len(given) > 1:
        raise ApiError(400, f"cannot be used with {given[0]}", given[1])
    value, make_rule = fields[given[0]]
    with bad_request_on_error(given[0]):
        return given[0], make_rule(value)


def answer_rules(body: schema.ChatRequest, in_reasoning: bool) -> tuple[str, AnswerRules]:
    """With the field to blame for a bad grammar."""
    tools_field, choice_field = ("functions", "function_call") if body.uses_functions else ("tools", "tool_choice")
    offered = {function.name: function for function in offered_functions(body)}
    choice = _tool_choice(body)
    names = list(offered) if choice.names is None else list(dict.fromkeys(choice.names))
    if not offered.keys() >= set(names) or (choice.must_call and not names):
        raise ApiError(400, f"asks for a function that is not in {tools_field}", choice_field)
    content_field, content_rule = content_constraint(body)
    rules = AnswerRules(
        in_reasoning,
        tools=[Tool(name, offered[name].parameters or _NO_ARGUMENTS, offered[name].strict) for name in names],
        must_call=choice.must_call,
        single_call=choice.single_call or body.uses_functions or not body.parallel_tool_calls,
        hides_tools=0 < len(names) < len(offered),
        content_rule=content_rule,
    )
    return content_field if content_rule and not choice.must_call else tools_field, rules


def _tool_choice(body: schema.ChatRequest) -> _ToolChoice:
    match body.function_call if body.uses_functions else body.tool_choice:
        case FunctionTool(name=name) | CustomTool(name=name) | Function(name=name):
            return _ToolChoice([name], must_call=True, single_call=True)
        case schema.AllowedToolsChoice(allowed_tools=allowed):
            return _ToolChoice([tool.name for tool in allowed.tools], must_call=allowed.mode == "required")
        case "none" | schema.ModeChoice(type="none"):
            return _ToolChoice([])
        case "required" | schema.ModeChoice(type="required" | "any"):
            return _ToolChoice(None, must_call=True)
        case _:
            return _ToolChoice(None)


def _response_schema(wanted: ResponseFormat | None) -> dict[str, Any] | None:
    if wanted is None or wanted.type == "text":
        return None
    if wanted.type == "json_object":
        return _ANY_OBJECT
    if wanted.json_schema is None:
        raise ApiError(400, "is required when the type is json_schema", "response_format.json_schema")
    return wanted.json_schema.schema_


def _schema_rule(given: schema.Schema) -> str:
    if isinstance(given, dict):
        return json_rule(given)
    if len(given) > 4 * MAX_SCHEMA_BYTES:  # with room for indentation
        raise InputError(f"a schema in a string may have at most {4 * MAX_SCHEMA_BYTES} characters")
    parsed = from_json(given, allow_inf_nan=False)
    if not isinstance(parsed, dict):
        raise InputError("a schema must be a JSON object")
    return json_rule(parsed)
