"""A Messages request as the chat request that means the same."""

from kvbaton.server.api.anthropic import schema
from kvbaton.server.api.request import GenerationRequest
from kvbaton.server.api.translation import Json, Translation
from kvbaton.text.tokenizer import ModelTokenizer

_FIELD_NAMES = {
    "stop": "stop_sequences",
    "response_format": "output_config.format",
    "reasoning_effort": "output_config.effort",
    "enable_thinking": "thinking",
    "continue_final_message": "messages",
}
_TOOL_MODES = {"auto": "auto", "any": "required", "none": "none"}
# Claude Code's first system block. It differs in every request, so no prompt would share a page with the last one.
_BILLING_HEADER = "x-anthropic-billing-header"


def prepare_message(body: schema.MessagesRequest, tokenizer: ModelTokenizer, context_length: int) -> GenerationRequest:
    chat = translate(body)
    chat.fields |= {"max_tokens": body.max_tokens, "stop": body.stop_sequences}
    return chat.prepare(tokenizer, context_length)


def translate(body: schema.CountTokensRequest) -> Translation:
    chat = Translation(body, _FIELD_NAMES)
    chat.add_text("system", _system_texts(body.system))
    for index, turn in enumerate(body.messages):
        match turn:
            case schema.SystemTurn():
                chat.add_text("system", _system_texts(turn.content))
            case schema.UserTurn():
                _add_user_turn(chat, turn, path=f"messages[{index}]")
            case schema.AssistantTurn(content=content) if content:
                chat.messages.append(_assistant_message(turn))
    is_prefilled = body.messages[-1].role == "assistant" and bool(body.messages[-1].content)
    choice = body.tool_choice
    chat.fields |= {
        "continue_final_message": is_prefilled,
        "tools": [_function(tool) for tool in body.tools],
        "tool_choice": {"function": {"name": choice.name}} if choice.type == "tool" else _TOOL_MODES[choice.type],
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
        "reasoning_effort": body.output_config.effort,
    }
    if body.thinking:
        chat.fields["enable_thinking"] = body.thinking.type != "disabled"
        if body.thinking.budget_tokens is not None:
            chat.ignored_fields.append("thinking.budget_tokens")
    if wanted := body.output_config.format or body.output_format:
        chat.fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": wanted.schema_}}
    return chat


def _system_texts(content: list[schema.TextBlock] | str) -> list[str]:
    if isinstance(content, str):
        return [content] if content else []
    return [block.text for block in content if not block.text.startswith(_BILLING_HEADER)]


def _add_user_turn(chat: Translation, turn: schema.UserTurn, path: str) -> None:
    """Each result is a message of its own. They go first, since a model expects them straight after its calls."""
    if isinstance(turn.content, str):
        chat.add_text("user", [turn.content])
        return
    for index, block in enumerate(turn.content):
        if block.type == "tool_result":
            chat.add_result(block.tool_use_id, block.content, f"{path}.content[{index}].content")
    chat.add_text("user", [block.text for block in turn.content if block.type == "text"])


def _assistant_message(turn: schema.AssistantTurn) -> Json:
    if isinstance(turn.content, str):
        return {"role": "assistant", "content": turn.content}
    reasoning = "".join(block.thinking for block in turn.content if isinstance(block, schema.ThinkingBlock))
    calls = [
        {"id": block.id, "function": {"name": block.name, "arguments": block.input}}
        for block in turn.content
        if block.type == "tool_use"
    ]
    return {
        "role": "assistant",
        "content": "".join(block.text for block in turn.content if block.type == "text"),
        "reasoning_content": reasoning or None,
        "tool_calls": calls or None,
    }


def _function(tool: schema.ClientTool) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
    return {"type": "function", "function": function | {"strict": tool.strict}}
