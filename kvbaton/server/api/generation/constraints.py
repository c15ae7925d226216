"""Reads what a body demands of the answer: a structure for its content, and the tools to call."""

from collections.abc import Callable
from typing import Any, NamedTuple

from pydantic_core import from_json

from kvbaton.refusals import InputError
from kvbaton.server.api.generation import schema
from kvbaton.server.api.generation.conversation import offered_functions
from kvbaton.server.api.generation.conversation_schema import CustomTool, Function, FunctionTool, ResponseFormat
from kvbaton.server.api.http.errors import ApiError, bad_request_on_error
from kvbaton.server.api.http.json_object import Json
from kvbaton.text.formats.calls import Tool
from kvbaton.text.formats.chat_format import AnswerRules
from kvbaton.text.grammars import choice_rule, grammar_rule, json_rule, regex_rule
from kvbaton.text.schemas.limits import MAX_SCHEMA_BYTES

_ANY_OBJECT = {"type": "object"}
_NO_ARGUMENTS = {"additionalProperties": False}
_MAX_SCHEMA_STRING_CHARS = 4 * MAX_SCHEMA_BYTES  # with room for indentation


class Constraint(NamedTuple):
    rules: AnswerRules
    field: str  # an error names this field if the rules' grammar is bad


class _ContentField(NamedTuple):
    path: str
    value: Any  # None if the request does not use the field
    make_rule: Callable[[Any], str]


class _CallPolicy(NamedTuple):
    names: list[str] | None  # None allows every tool that is offered
    must_call: bool = False
    single_call: bool = False


def content_constraint(body: schema.GenerationBody) -> Constraint:
    """Returns the rules for an answer that has only content. Its `content_rule` is None if it is free."""
    used = [field for field in _content_fields(body) if field.value is not None]
    if not used:
        return Constraint(AnswerRules(), "response_format")
    field, *others = used
    if others:
        raise ApiError(400, f"cannot be used with {field.path}", others[0].path)
    with bad_request_on_error(field.path):
        rule = field.make_rule(field.value)
    return Constraint(AnswerRules(content_rule=rule), field.path)


def chat_constraint(body: schema.ChatRequest, in_reasoning: bool) -> Constraint:
    """Returns the rules for a chat's answer. `in_reasoning` says that the prompt ends inside a reasoning."""
    tools_field = "functions" if body.uses_functions else "tools"
    choice_field = "function_call" if body.uses_functions else "tool_choice"
    offered = {function.name: function for function in offered_functions(body)}
    policy = _call_policy(body)
    names = list(offered if policy.names is None else dict.fromkeys(policy.names))
    has_unknown_name = any(name not in offered for name in names)
    if has_unknown_name or (policy.must_call and not names):
        raise ApiError(400, f"asks for a function that is not in {tools_field}", choice_field)
    content = content_constraint(body)
    content_rule = content.rules.content_rule
    rules = AnswerRules(
        in_reasoning,
        tools=[_callable_tool(offered[name]) for name in names],
        must_call=policy.must_call,
        single_call=policy.single_call or body.uses_functions or not body.parallel_tool_calls,
        hides_tools=bool(names) and len(names) < len(offered),
        content_rule=content_rule,
    )
    constrains_content = content_rule and not policy.must_call
    return Constraint(rules, content.field if constrains_content else tools_field)


def _content_fields(body: schema.GenerationBody) -> list[_ContentField]:
    outputs = body.structured_outputs or schema.StructuredOutputs()
    any_object = _ANY_OBJECT if outputs.json_object else None
    return [
        _ContentField("response_format", _response_schema(body.response_format), _schema_rule),
        _ContentField("structured_outputs.json", outputs.json_, _schema_rule),
        _ContentField("structured_outputs.json_object", any_object, _schema_rule),
        _ContentField("structured_outputs.regex", outputs.regex, regex_rule),
        _ContentField("structured_outputs.choice", outputs.choice, choice_rule),
        _ContentField("structured_outputs.grammar", outputs.grammar or None, grammar_rule),
        _ContentField("guided_json", body.guided_json, _schema_rule),
        _ContentField("guided_regex", body.guided_regex, regex_rule),
        _ContentField("guided_choice", body.guided_choice, choice_rule),
        _ContentField("guided_grammar", body.guided_grammar or None, grammar_rule),
        _ContentField("json_schema", body.json_schema, _schema_rule),
        _ContentField("regex", body.regex, regex_rule),
        _ContentField("ebnf", body.ebnf or None, grammar_rule),
        _ContentField("grammar", body.grammar or None, grammar_rule),
    ]


def _callable_tool(function: Function) -> Tool:
    return Tool(function.name, function.parameters or _NO_ARGUMENTS, function.strict)


def _call_policy(body: schema.ChatRequest) -> _CallPolicy:
    choice = body.function_call if body.uses_functions else body.tool_choice
    match choice:
        case FunctionTool(name=name) | CustomTool(name=name) | Function(name=name):
            return _CallPolicy([name], must_call=True, single_call=True)
        case schema.AllowedToolsChoice(allowed_tools=allowed):
            names = [tool.name for tool in allowed.tools]
            return _CallPolicy(names, must_call=allowed.mode == "required")
        case "none" | schema.ModeChoice(type="none"):
            return _CallPolicy([])
        case "required" | schema.ModeChoice(type="required" | "any"):
            return _CallPolicy(None, must_call=True)
        case _:
            return _CallPolicy(None)


def _response_schema(wanted: ResponseFormat | None) -> Json | None:
    if wanted is None or wanted.type == "text":
        return None
    if wanted.type == "json_object":
        return _ANY_OBJECT
    if wanted.json_schema is None:
        message = "is required when the type is json_schema"
        raise ApiError(400, message, "response_format.json_schema")
    return wanted.json_schema.schema_


def _schema_rule(given: schema.SchemaOrText) -> str:
    if isinstance(given, dict):
        return json_rule(given)
    if len(given) > _MAX_SCHEMA_STRING_CHARS:
        raise InputError(f"a schema in a string may have at most {_MAX_SCHEMA_STRING_CHARS} characters")
    parsed = from_json(given, allow_inf_nan=False)
    if not isinstance(parsed, dict):
        raise InputError("a schema must be a JSON object")
    return json_rule(parsed)
