"""OpenAI's messages and tools as a `Conversation`, whichever of their spellings a client uses."""

from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from kvbaton.refusals import InputError
from kvbaton.server.api.generation import conversation_schema as schema
from kvbaton.server.api.generation.custom_tools import custom_arguments, custom_function
from kvbaton.server.api.generation.media import left_out_note, media_error
from kvbaton.server.api.http.body import MAX_CONTAINERS, count_containers
from kvbaton.text.formats.conversation import Conversation, Message, ToolCall


def offered_tools(body: schema.ConversationBody) -> list[schema.FunctionTool | schema.CustomTool]:
    """Returns the request's own tools, and then those that its messages bring."""
    return [*body.tools, *(tool for message in body.messages for tool in message.tools)]


def offered_functions(body: schema.ConversationBody) -> list[schema.Function]:
    """Returns all that the model may call. A custom tool is a function with one string parameter."""
    functions = [_as_function_tool(tool).function for tool in offered_tools(body)]
    return functions if body.tools else [*body.functions, *functions]


def to_conversation(body: schema.ConversationBody) -> Conversation:
    _check_arguments(body.messages)
    _check_new_turn_is_text(body.messages)
    if len(offered_tools(body)) > schema.MAX_TOOLS:
        raise InputError(f"a request may have at most {schema.MAX_TOOLS} tools, with those of its messages")
    return Conversation(
        messages=[_message(message) for message in body.messages],
        tools=_written_tools(body.tools) or [function.written for function in body.functions],
        variables=_variables(body),
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message or any(last.prefix for last in body.messages[-1:]),
        response_format=_written_format(body.response_format),
    )


def _as_function_tool(tool: schema.FunctionTool | schema.CustomTool) -> schema.FunctionTool:
    if isinstance(tool, schema.FunctionTool):
        return tool
    grammar = tool.custom.format.grammar
    function = custom_function(tool.name, tool.custom.description, grammar.syntax, grammar.definition)
    return schema.FunctionTool.model_validate({"type": "function", "function": function})


def _written_tools(tools: list[schema.FunctionTool | schema.CustomTool]) -> list[dict[str, Any]]:
    return [_as_function_tool(tool).written for tool in tools]


def _written_format(wanted: schema.ResponseFormat | None) -> dict[str, Any] | None:
    return wanted.written if wanted and wanted.type != "text" else None


def _variables(body: schema.ConversationBody) -> dict[str, Any]:
    """`chat_template_kwargs` has the last word, then a switch for thinking, then an effort."""
    variables: dict[str, Any] = {}
    effort = body.reasoning_effort or body.reasoning.effort
    if effort is not None:
        variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    if body.reasoning.enabled is not None:
        variables["enable_thinking"] = body.reasoning.enabled
    if body.thinking.type is not None:
        variables["enable_thinking"] = body.thinking.type != "disabled"
    if body.enable_thinking is not None:
        variables["enable_thinking"] = body.enable_thinking
    if body.thinking.clear_thinking is not None:
        variables["clear_thinking"] = body.thinking.clear_thinking
    if "thinking" in body.chat_template_kwargs:
        variables.pop("enable_thinking", None)
    return variables | body.chat_template_kwargs


def _message(message: schema.ChatMessage) -> Message:
    return Message(
        "tool" if message.role == "function" else message.role,
        content=_content(message) or message.refusal,
        name=message.name,
        reasoning=_reasoning(message),
        calls=[_call(call) for call in _calls(message)],
        call_id=message.tool_call_id,
        tools=_written_tools(message.tools),
        response_format=_written_format(message.response_format),
    )


def _content(message: schema.ChatMessage) -> str | list[str]:
    if isinstance(message.content, str):
        return message.content
    texts = []
    for part in message.content:
        match part:
            case schema.TextPart(text=text) | schema.RefusalPart(refusal=text):
                texts.append(text)
            case schema.MediaPart():
                texts.append(left_out_note(part.type))
    return texts


def _reasoning(message: schema.ChatMessage) -> str | None:
    for text in (message.reasoning_content, message.reasoning):
        if isinstance(text, str):
            return text
    parts = [] if isinstance(message.content, str) else message.content
    thoughts = [part.thinking for part in parts if isinstance(part, schema.ThinkingPart)]
    return "\n".join(thoughts) if thoughts else None


def _calls(message: schema.ChatMessage) -> list[schema.FunctionToolCall | schema.CustomToolCall]:
    if message.function_call and not message.tool_calls:
        return [schema.FunctionToolCall(function=message.function_call)]
    return message.tool_calls or []


def _call(call: schema.FunctionToolCall | schema.CustomToolCall) -> ToolCall:
    """A call that was cut short comes back in the history, and must not fail every later turn."""
    if isinstance(call, schema.CustomToolCall):
        return ToolCall(call.id, call.custom.name, custom_arguments(call.custom.input))
    name, given = call.function.name, call.function.arguments
    if isinstance(given, dict):
        return ToolCall(call.id, name, given)
    with suppress(ValueError):
        if isinstance(arguments := from_json(given), dict):
            return ToolCall(call.id, name, arguments, arguments_text=given)
    return ToolCall(call.id, name, {})


def _check_arguments(messages: list[schema.ChatMessage]) -> None:
    """Arguments are JSON inside strings, so the body's own limit has not seen them, and they are parsed too."""
    calls = [call for message in messages for call in _calls(message) if isinstance(call, schema.FunctionToolCall)]
    arguments = [call.function.arguments for call in calls]
    if sum(count_containers(text.encode()) for text in arguments if isinstance(text, str)) > MAX_CONTAINERS:
        raise InputError(f"tool calls' arguments may have at most {MAX_CONTAINERS} arrays and objects")


def _check_new_turn_is_text(messages: list[schema.ChatMessage]) -> None:
    """Refuses a question about an image, since the model would answer without having seen it.

    Media elsewhere become a note. A client sends its whole history, so refusing them would fail every later turn. That
    includes what follows a tool's result: a tool message has no image parts, so agents put a screenshot there.
    """
    start = len(messages)
    while start and messages[start - 1].role not in ("assistant", "tool", "function"):
        start -= 1
    if start and messages[start - 1].role != "assistant":
        return
    for index in range(start, len(messages)):
        content = messages[index].content
        for place, part in enumerate([] if isinstance(content, str) else content):
            if isinstance(part, schema.MediaPart):
                raise media_error(part.type, f"messages[{index}].content[{place}]")
