"""Turns the Responses API's input items into chat's messages."""

from kvbaton.server.api.generation.custom_tools import custom_arguments
from kvbaton.server.api.generation.translation import PartialMessage, Translation
from kvbaton.server.api.http.errors import ApiError
from kvbaton.server.api.http.json_object import Json
from kvbaton.server.api.responses import builtin_tools, schema
from kvbaton.server.api.responses.tools import flatten, qualified_name

# In a hosted call, these fields are the output, and the others are the arguments.
_OUTPUT_FIELDS = ("status", "output", "outputs", "result", "results", "tools", "error")


def is_first_turn(items: list[schema.Item]) -> bool:
    """Returns whether the items are only what a client writes before it has had any answer."""
    return all(
        item.type in ("additional_tools", "configuration_update")
        or (isinstance(item, schema.MessageItem) and item.role != "assistant")
        for item in items
    )


def add_items(chat: Translation, items: list[schema.Item]) -> None:
    for index, item in enumerate(items):
        _add_item(chat, item, path=f"input[{index}]")
    if items and items[-1].type == "compaction_trigger":
        message = "compaction_trigger is not supported as the last item; ask the model for a summary"
        raise ApiError(400, message, f"input[{len(items) - 1}].type")


def _add_item(chat: Translation, item: schema.Item, path: str) -> None:
    match item:
        case schema.MessageItem(role="assistant"):
            _open_answer(chat).content += filter(None, _texts(chat, item, path))
        case schema.MessageItem():
            chat.add_text(item.role, _texts(chat, item, path))
        case schema.ReasoningItem():
            text = "\n\n".join(part.text for part in item.content or item.summary)
            if text:
                _open_answer(chat).reasoning.append(text)
        case schema.FunctionCallItem():
            name = qualified_name(item.namespace, item.name)
            chat.add_call(item.call_id, name, item.arguments)
        case schema.CustomCallItem():
            name = qualified_name(item.namespace, item.name)
            chat.add_call(item.call_id, name, custom_arguments(item.input))
        case schema.CallOutputItem():
            if not (item.call_id or item.name or chat.messages):
                message = "is required of an output that has no name and follows nothing"
                raise ApiError(400, message, f"{path}.call_id")
            chat.add_result(item.call_id, chat.text_of(item.output, f"{path}.output"))
        case schema.OtherCallItem():
            _add_call(chat, item)
        case schema.OtherOutputItem():
            chat.add_result(item.id_of_call, chat.text_of(item.contents(), path))
        case schema.HostedCallItem():
            _add_call(chat, item)
            chat.add_result(item.id_of_call, chat.text_of(_hosted_output(item), path))
        case schema.NoticeItem():
            role = "user" if item.type in ("agent_message", "compaction") else "system"
            chat.add_text(role, [chat.text_of(item, path)])
        case schema.ToolsItem(type="tool_search_output"):
            names = ", ".join(tool.name for tool in flatten(item.tools))
            text = f"These tools can now be called: {names}" if names else "No tool was found."
            chat.add_result(item.call_id, text)
        case schema.ServerItem(type="item_reference"):
            message = "item_reference is not supported: this server is stateless, so send the item itself"
            raise ApiError(400, message, f"{path}.type")


def _texts(chat: Translation, message: schema.MessageItem, path: str) -> list[str]:
    if isinstance(message.content, str):
        return [message.content]
    texts = []
    for index, part in enumerate(message.content):
        if isinstance(part, schema.InputText):
            texts.append(part.text)
        else:
            texts.append(chat.text_of_attachment(part, f"{path}.content[{index}]"))
    return texts


def _open_answer(chat: Translation) -> PartialMessage:
    """Returns the message that the assistant's reasoning or text belongs to.

    One turn's reasoning, text and calls come as separate items. Text without a call ends a turn.
    """
    answer = chat.answer
    if answer is None or (answer.content and not answer.calls):
        return chat.start_answer()
    return answer


def _add_call(chat: Translation, item: schema.CallRecord) -> None:
    name = item.type.removesuffix("_call")
    fields = {key: value for key, value in item.contents().items() if key not in _OUTPUT_FIELDS}
    chat.add_call(item.id_of_call, name, builtin_tools.written_arguments(name, fields))


def _hosted_output(item: schema.HostedCallItem) -> Json:
    output = {key: value for key, value in item.contents().items() if key in _OUTPUT_FIELDS}
    if item.type == "image_generation_call" and "result" in output:
        output["result"] = {"type": "image"}  # the result is the picture itself, in base64
    return output
