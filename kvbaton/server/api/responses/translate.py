"""A Responses request as the chat request that means the same."""

from collections import Counter

from kvbaton.server.api.errors import ApiError
from kvbaton.server.api.request import GenerationRequest
from kvbaton.server.api.responses import schema
from kvbaton.server.api.responses.tools import CUSTOM_ARGUMENT, flatten, qualified_name
from kvbaton.server.api.translation import Json, Translation
from kvbaton.text.tokenizer import ModelTokenizer

_FIELD_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
}
_STATEFUL_FIELDS = ("previous_response_id", "conversation", "prompt", "background")


def prepare_response(
    body: schema.ResponsesRequest, tokenizer: ModelTokenizer, context_length: int
) -> GenerationRequest:
    for name in _STATEFUL_FIELDS:
        if getattr(body, name):
            message = "is not supported: this server is stateless, so send the whole conversation as input"
            raise ApiError(400, message, name)
    chat = Translation(body, _FIELD_NAMES)
    if body.store:
        chat.ignored_fields.append("store")
    if body.instructions:
        chat.add_text("system", [body.instructions])
    items = [schema.MessageItem(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    for index, item in enumerate(items):
        _add_item(chat, item, path=f"input[{index}]")
    _add_tools(chat, body)
    wanted = body.text.format
    chat.fields |= {
        "max_tokens": body.max_output_tokens,
        "reasoning_effort": body.reasoning.effort,
        "response_format": {"type": wanted.type},
    }
    if isinstance(wanted, schema.SchemaFormat):
        chat.fields["response_format"]["json_schema"] = wanted.model_dump(by_alias=True, exclude={"type"})
    return chat.prepare(tokenizer, context_length)


def _texts(content: list[schema.InputText] | str) -> list[str]:
    return [content] if isinstance(content, str) else [part.text for part in content]


def _add_item(chat: Translation, item: schema.Item, path: str) -> None:
    match item:
        case schema.MessageItem(role="assistant"):
            _assistant_turn(chat, for_call=False)["content"] += "".join(_texts(item.content))
        case schema.MessageItem():
            chat.add_text(item.role, _texts(item.content))
        case schema.ReasoningItem():
            if text := "\n\n".join(_texts(item.content or item.summary)):
                turn = _assistant_turn(chat, for_call=False)
                turn["reasoning_content"] = turn.get("reasoning_content", "") + text
        case schema.FunctionCallItem() | schema.CustomCallItem():
            arguments = item.arguments if isinstance(item, schema.FunctionCallItem) else {CUSTOM_ARGUMENT: item.input}
            function = {"name": qualified_name(item.namespace, item.name), "arguments": arguments}
            turn = _assistant_turn(chat, for_call=True)
            turn.setdefault("tool_calls", []).append({"id": item.call_id, "function": function})
        case schema.CallOutputItem():
            chat.add_result(item.call_id, item.output, f"{path}.output")
        case schema.HostedCallItem():
            chat.ignored_fields.append(path)


def _assistant_turn(chat: Translation, for_call: bool) -> Json:
    """The message that an item belongs to. Reasoning, text and calls are separate items, but one turn to a model."""
    last = chat.messages[-1] if chat.messages else {}
    has_answered = last.get("content") and not last.get("tool_calls")
    if last.get("role") != "assistant" or (has_answered and not for_call):
        chat.messages.append({"role": "assistant", "content": ""})
    return chat.messages[-1]


def _add_tools(chat: Translation, body: schema.ResponsesRequest) -> None:
    tools = list(flatten(body.tools))
    for name, count in Counter(tool.name for tool in tools).items():
        if count > 1:  # a call could not be traced back to its namespace and type
            raise ApiError(400, f"{count} of them are named {name}", "tools")
    hosted = [index for index, tool in enumerate(body.tools) if isinstance(tool, schema.HostedTool)]
    chat.ignored_fields += [f"tools[{index}]" for index in hosted]
    chat.fields |= {
        "tools": [{"type": "function", "function": tool.as_function()} for tool in tools],
        "tool_choice": _tool_choice(body.tool_choice),
        "parallel_tool_calls": body.parallel_tool_calls,
    }


def _tool_choice(choice: schema.NamedChoice | schema.AllowedChoice | str) -> Json | str:
    match choice:
        case schema.NamedChoice():
            return {"type": "function", "function": {"name": qualified_name(choice.namespace, choice.name)}}
        case schema.AllowedChoice():
            tools = [_tool_choice(tool) for tool in choice.tools]
            return {"type": "allowed_tools", "allowed_tools": {"mode": choice.mode, "tools": tools}}
        case _:
            return choice
