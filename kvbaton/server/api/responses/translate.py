"""Translates a Responses request into the chat request that means the same."""

from collections import Counter
from collections.abc import Iterator

from kvbaton.server.api.generation.field_table import refuse_unhonoured
from kvbaton.server.api.generation.request import GenerationRequest
from kvbaton.server.api.generation.translation import Translation, named_tool_choice
from kvbaton.server.api.http.errors import ApiError
from kvbaton.server.api.http.json_object import Json
from kvbaton.server.api.responses import history, schema, tool_schema
from kvbaton.server.api.responses.tools import flatten, is_hosted, offered_tools, qualified_name
from kvbaton.text.tokenizer import ModelTokenizer

_FIELD_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
}
_STATEFUL_FIELDS = ("previous_response_id", "conversation", "prompt", "background")


def prepare_response(
    body: schema.ResponsesRequest,
    tokenizer: ModelTokenizer,
    context_length: int,
) -> GenerationRequest:
    refuse_unhonoured((name, getattr(body, name)) for name in _STATEFUL_FIELDS)
    items = body.items
    chat = Translation(body, _FIELD_NAMES, history.is_first_turn(items))
    if body.store:
        chat.ignored_fields.append("store")
    if body.instructions:
        chat.add_text("system", [body.instructions])
    history.add_items(chat, items)
    _add_tools(chat, body)
    effort = body.reasoning.effort
    text = body.text
    for item in items:
        if isinstance(item, schema.ConfigurationItem):
            effort = item.reasoning.effort or effort
            text = item.text or text
    only_warms_cache = body.prompt_cache_options.prewarm
    chat.fields |= {
        "max_tokens": 0 if only_warms_cache else body.max_output_tokens,
        "reasoning_effort": effort,
        "response_format": _response_format(text.format),
    }
    return chat.prepare(tokenizer, context_length, allow_prefill_only=only_warms_cache)


def _response_format(wanted: schema.TextFormat) -> Json:
    if isinstance(wanted, schema.SchemalessFormat):
        return {"type": wanted.type}
    json_schema = wanted.model_dump(by_alias=True, exclude={"type"}, exclude_unset=True)
    return {"type": wanted.type, "json_schema": json_schema}


def _add_tools(chat: Translation, body: schema.ResponsesRequest) -> None:
    for name, count in Counter(tool.name for tool in flatten(body.tools)).items():
        if count > 1:  # a call could not be traced back to its namespace and type
            raise ApiError(400, f"{count} of them are named {name}", "tools")
    chat.ignored_fields += [path for path, tool in _definitions(body) if is_hosted(tool)]
    chat.offer([tool.as_function() for tool in offered_tools(body).values()])
    chat.fields |= {
        "tool_choice": _tool_choice(body.tool_choice),
        "parallel_tool_calls": body.parallel_tool_calls,
    }


def _definitions(body: schema.ResponsesRequest) -> Iterator[tuple[str, tool_schema.AnyTool]]:
    """Yields every tool that the request defines, with its path."""
    for index, tool in enumerate(body.tools):
        yield f"tools[{index}]", tool
    for position, item in enumerate(body.items):
        if isinstance(item, schema.ToolsItem):
            for index, tool in enumerate(item.tools):
                yield f"input[{position}].tools[{index}]", tool
        elif isinstance(item, schema.ConfigurationItem):
            for entry in item.tools.replace or item.tools.add:
                if entry.definition:
                    yield f"input[{position}].tools", entry.definition


def _tool_choice(choice: tool_schema.ToolChoice) -> Json | str:
    match choice:
        case tool_schema.NamedChoice():
            return named_tool_choice(qualified_name(choice.namespace, choice.name))
        case tool_schema.BuiltinChoice():
            return named_tool_choice(choice.type)
        case tool_schema.AllowedChoice():
            tools = [_tool_choice(tool) for tool in choice.tools]
            return {"type": "allowed_tools", "allowed_tools": {"mode": choice.mode, "tools": tools}}
        case _:
            return choice
