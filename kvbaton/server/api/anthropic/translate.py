"""A Messages request as the chat request that means the same."""

import json

from kvbaton.server.api.anthropic import schema
from kvbaton.server.api.anthropic.history import History, is_first_turn
from kvbaton.server.api.generation.request import GenerationRequest
from kvbaton.server.api.generation.translation import Translation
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


def prepare_message(body: schema.MessagesRequest, tokenizer: ModelTokenizer, context_length: int) -> GenerationRequest:
    chat = translate(body)
    chat.fields |= {"max_tokens": body.max_tokens, "stop": body.stop_sequences}
    return chat.prepare(tokenizer, context_length, allow_prefill_only=True)


def translate(body: schema.CountTokensRequest) -> Translation:
    chat = Translation(body, _FIELD_NAMES, is_first_turn(body))
    history = History(chat, body)
    history.read()
    chat.offer([_function(tool) for tool in history.offered_tools])
    last = body.messages[-1]
    is_prefilled = last.role == "assistant" and last.content and chat.answer and not chat.answer.calls
    efforts = [turn.output_config.effort for turn in body.messages if isinstance(turn, schema.SystemTurn)]
    choice = body.tool_choice
    chat.fields |= {
        "continue_final_message": bool(is_prefilled),
        "tool_choice": {"function": {"name": choice.name}} if choice.type == "tool" else _TOOL_MODES[choice.type],
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
        "reasoning_effort": next(filter(None, reversed(efforts)), body.output_config.effort),
    }
    if body.thinking:
        chat.fields["enable_thinking"] = body.thinking.type != "disabled"
        if body.thinking.budget_tokens is not None:
            chat.fields["thinking_token_budget"] = body.thinking.budget_tokens
    if wanted := body.output_config.format or body.output_format:
        chat.fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": wanted.schema_}}
    return chat


def _function(tool: schema.ClientTool) -> Json:
    description = tool.description
    if tool.input_examples:
        examples = "\n".join(json.dumps(example, ensure_ascii=False) for example in tool.input_examples)
        description = "\n\n".join(filter(None, [description, f"Examples of its arguments:\n{examples}"]))
    return {
        "name": tool.name,
        "description": description,
        "parameters": tool.input_schema,
        "strict": tool.strict or None,
    }
