"""Translates a Messages request into the chat request that means the same."""

import json

from kvbaton.server.api.anthropic import schema
from kvbaton.server.api.anthropic.history import History, is_first_turn
from kvbaton.server.api.generation.request import GenerationRequest
from kvbaton.server.api.generation.translation import Translation, function_json, named_tool_choice
from kvbaton.server.api.http.json_object import Json
from kvbaton.text.tokenizer import ModelTokenizer

_FIELD_NAMES = {
    "stop": "stop_sequences",
    "response_format": "output_config.format",
    "reasoning_effort": "output_config.effort",
    "enable_thinking": "thinking",
    "thinking_token_budget": "thinking.budget_tokens",
    "continue_final_message": "messages",
}
_TOOL_MODES = {"auto": "auto", "any": "required", "none": "none"}


def prepare_message(
    body: schema.MessagesRequest,
    tokenizer: ModelTokenizer,
    context_length: int,
) -> GenerationRequest:
    chat = translate(body)
    chat.fields |= {"max_tokens": body.max_tokens, "stop": body.stop_sequences}
    return chat.prepare(tokenizer, context_length, allow_prefill_only=True)


def translate(body: schema.CountTokensRequest) -> Translation:
    chat = Translation(body, _FIELD_NAMES, is_first_turn(body))
    history = History(chat, body)
    history.read()
    chat.offer([_function(tool) for tool in history.offered_tools])
    chat.fields |= {
        "continue_final_message": _ends_with_prefill(body, chat),
        "tool_choice": _tool_choice(body.tool_choice),
        "parallel_tool_calls": not body.tool_choice.disable_parallel_tool_use,
        "reasoning_effort": _latest_effort(body),
    }
    if body.thinking:
        chat.fields["enable_thinking"] = body.thinking.type != "disabled"
        if body.thinking.budget_tokens is not None:
            chat.fields["thinking_token_budget"] = body.thinking.budget_tokens
    output_format = body.output_config.format or body.output_format
    if output_format:
        json_schema = {"schema": output_format.schema_}
        chat.fields["response_format"] = {"type": "json_schema", "json_schema": json_schema}
    return chat


def _ends_with_prefill(body: schema.CountTokensRequest, chat: Translation) -> bool:
    """Returns whether the last turn is the start of an answer, which the model is to continue."""
    last_turn = body.messages[-1]
    if last_turn.role != "assistant" or not last_turn.content:
        return False
    return chat.answer is not None and not chat.answer.calls


def _tool_choice(choice: schema.ToolChoice) -> Json | str:
    if choice.type == "tool":
        return named_tool_choice(choice.name)
    return _TOOL_MODES[choice.type]


def _latest_effort(body: schema.CountTokensRequest) -> str | None:
    """Returns the request's effort, unless a system turn has changed it."""
    for turn in reversed(body.messages):
        if isinstance(turn, schema.SystemTurn) and turn.output_config.effort:
            return turn.output_config.effort
    return body.output_config.effort


def _function(tool: schema.ClientTool) -> Json:
    description = tool.description
    if tool.input_examples:
        examples = [json.dumps(example, ensure_ascii=False) for example in tool.input_examples]
        listing = "\n".join(["Examples of its arguments:", *examples])
        description = f"{description}\n\n{listing}" if description else listing
    return function_json(tool.name, description, tool.input_schema, tool.strict)
