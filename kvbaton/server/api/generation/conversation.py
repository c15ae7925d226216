"""Turns a body's messages and tools into a `Conversation`, whichever spellings the client uses."""

from contextlib import suppress

from pydantic_core import from_json

from kvbaton.refusals import InputError
from kvbaton.server.api.generation import conversation_schema as schema
from kvbaton.server.api.generation.custom_tools import custom_arguments, custom_function
from kvbaton.server.api.generation.media import left_out_note, media_error
from kvbaton.server.api.http.body import MAX_CONTAINERS, count_containers
from kvbaton.server.api.http.json_object import Json
from kvbaton.text.formats.conversation import Conversation, Message, ToolCall


def offered_tools(body: schema.ConversationBody) -> list[schema.ChatTool]:
    """Returns the request's own tools, and then those that its messages bring."""
    from_messages = [tool for message in body.messages for tool in message.tools]
    return [*body.tools, *from_messages]


def offered_functions(body: schema.ConversationBody) -> list[schema.Function]:
    """Returns all that the model may call. The older `functions` count only if `tools` is empty."""
    functions = [_as_function_tool(tool).function for tool in offered_tools(body)]
    return functions if body.tools else [*body.functions, *functions]


def to_conversation(body: schema.ConversationBody) -> Conversation:
    _check_arguments(body.messages)
    _check_new_turn_is_text(body.messages)
    if len(offered_tools(body)) > schema.MAX_TOOLS:
        limit = schema.MAX_TOOLS
        raise InputError(f"a request may have at most {limit} tools, with those of its messages")
    ends_with_prefix = bool(body.messages) and body.messages[-1].prefix
    return Conversation(
        messages=[_message(message) for message in body.messages],
        tools=_written_tools(body.tools) or [function.written for function in body.functions],
        variables=_variables(body),
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message or ends_with_prefix,
        response_format=_written_format(body.response_format),
        tool_choice=body.tool_mode,
    )


def _as_function_tool(tool: schema.ChatTool) -> schema.FunctionTool:
    if isinstance(tool, schema.FunctionTool):
        return tool
    custom = tool.custom
    grammar = custom.format.grammar
    function = custom_function(custom.name, custom.description, grammar.syntax, grammar.definition)
    return schema.FunctionTool.model_validate({"type": "function", "function": function})


def _written_tools(tools: list[schema.ChatTool]) -> list[Json]:
    return [_as_function_tool(tool).written for tool in tools]


def _written_format(wanted: schema.ResponseFormat | None) -> Json | None:
    return wanted.written if wanted and wanted.type != "text" else None


def _variables(body: schema.ConversationBody) -> Json:
    """Returns the chat template's variables.

    A switch for thinking overrides an effort, and `chat_template_kwargs` overrides both.
    """
    variables: Json = {}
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
    thoughts = [part.thinking for part in message.parts if isinstance(part, schema.ThinkingPart)]
    return "\n".join(thoughts) if thoughts else None


def _calls(message: schema.ChatMessage) -> list[schema.ChatToolCall]:
    if message.function_call and not message.tool_calls:
        return [schema.FunctionToolCall(function=message.function_call)]
    return message.tool_calls or []


def _call(call: schema.ChatToolCall) -> ToolCall:
    """Reads a call in the history.

    Arguments that are no JSON object become empty. A client sends back a call that was cut short,
    and refusing it would fail every later turn.
    """
    if isinstance(call, schema.CustomToolCall):
        return ToolCall(call.id, call.custom.name, custom_arguments(call.custom.input))
    name = call.function.name
    given = call.function.arguments
    if isinstance(given, dict):
        return ToolCall(call.id, name, given)
    with suppress(ValueError):
        arguments = from_json(given)
        if isinstance(arguments, dict):
            return ToolCall(call.id, name, arguments, arguments_text=given)
    return ToolCall(call.id, name, {})


def _check_arguments(messages: list[schema.ChatMessage]) -> None:
    """Limits the JSON in calls' arguments. It is parsed too, but the body's limit saw only strings."""
    num_containers = 0
    for message in messages:
        for call in _calls(message):
            if isinstance(call, schema.FunctionToolCall) and isinstance(call.function.arguments, str):
                num_containers += count_containers(call.function.arguments.encode())
    if num_containers > MAX_CONTAINERS:
        raise InputError(f"tool calls' arguments may have at most {MAX_CONTAINERS} arrays and objects")


def _check_new_turn_is_text(messages: list[schema.ChatMessage]) -> None:
    """Refuses a question about an image, since the model would answer without having seen it.

    Media elsewhere become a note. A client sends its whole history, so refusing those would fail
    every later turn. A turn after a tool's result is not refused either: a tool message has no
    image parts, so agents put a screenshot in the user message that follows.
    """
    turn_start = len(messages)
    while turn_start and messages[turn_start - 1].role not in ("assistant", "tool", "function"):
        turn_start -= 1
    follows_a_result = turn_start > 0 and messages[turn_start - 1].role != "assistant"
    if follows_a_result:
        return
    for index in range(turn_start, len(messages)):
        for part_index, part in enumerate(messages[index].parts):
            if isinstance(part, schema.MediaPart):
                raise media_error(part.type, f"messages[{index}].content[{part_index}]")
