"""Turns the Messages API's turns into chat's messages, and finds the tools that they leave on offer."""

from collections.abc import Iterator
from typing import Any

from kvbaton.server.api.anthropic import schema
from kvbaton.server.api.generation.records import Record
from kvbaton.server.api.generation.translation import Translation

# Claude Code's first system block starts with this. The block differs in every request, so it is
# left out: with it, no prompt would share a page with the one before.
_BILLING_HEADER = "x-anthropic-billing-header"
_ERROR_MARK = "[error]"  # chat formats have no other way to say that a call failed
_RUNNING_MARK = "[still running]"


def is_first_turn(body: schema.CountTokensRequest) -> bool:
    """Returns whether the client has had no answer yet. A final assistant turn is its own prefill."""
    blocks = [block for turn in body.messages for block in _blocks(turn.content)]
    has_summary = any(block.type == "compaction" for block in blocks)
    return not has_summary and all(turn.role != "assistant" for turn in body.messages[:-1])


class History:
    """Reads a request's turns in order, into `chat`."""

    def __init__(self, chat: Translation, body: schema.CountTokensRequest) -> None:
        self._chat = chat
        self._turns = body.messages
        self._system = "\n".join(_system_texts(body.system))
        self._tools = {tool.name: tool for tool in body.tools}
        self._offered = {tool.name for tool in body.tools if not tool.defer_loading}

    @property
    def offered_tools(self) -> list[schema.ClientTool]:
        return [tool for name, tool in self._tools.items() if name in self._offered]

    def read(self) -> None:
        self._start_over()
        user_indices = [index for index, turn in enumerate(self._turns) if turn.role == "user"]
        last_user_index = max(user_indices, default=-1)
        for index, turn in enumerate(self._turns):
            texts = self._read_blocks(turn, f"messages[{index}]")
            if isinstance(turn, schema.SystemTurn):
                is_cleared = turn.clear_at == "next_user_message" and index < last_user_index
                texts = [] if is_cleared else _system_texts(turn.content)
            # A user's text goes after the results in its turn, since a model expects the results
            # straight after its calls.
            self._chat.add_text(turn.role, texts)

    def _start_over(self) -> None:
        self._chat.messages.clear()
        self._chat.add_text("system", [self._system] if self._system else [])

    def _read_blocks(self, turn: schema.AnyTurn, path: str) -> list[str]:
        """Adds the turn's calls, its results and the assistant's words. Returns anyone else's words."""
        chat = self._chat
        texts: list[str] = []
        if turn.role == "assistant" and not turn.content:
            return texts
        if turn.role == "assistant" and chat.answer:
            chat.start_answer()  # two turns of the assistant's stay two
        for index, block in enumerate(_blocks(turn.content)):
            if isinstance(block, schema.CompactionBlock) and block.content:
                texts.clear()  # the summary replaces these too
            text = self._read_block(block, f"{path}.content[{index}]")
            if text is not None and turn.role == "assistant":
                chat.continue_answer().content.append(text)
            elif text is not None:
                texts.append(text)
        return texts

    def _read_block(self, block: schema.ContentBlock, path: str) -> str | None:
        """Returns the block's text, if it is a part of what the turn's author says."""
        chat = self._chat
        match block:
            case schema.TextBlock():
                return block.text
            case schema.AttachmentBlock():
                return chat.text_of_attachment(block, path)
            case schema.ThinkingBlock():
                chat.continue_answer().reasoning.append(block.thinking)
            case schema.ToolUseBlock():
                chat.add_call(block.id, block.name, block.input)
            case schema.ToolResultBlock() | schema.ServerResultBlock():
                text = chat.text_of(block.content, f"{path}.content")
                chat.add_result(block.tool_use_id, _status_line(block) + text)
                self._offered.update(_referenced_tools(block))
            case schema.ToolChangeBlock():
                self._change_tool(block, path)
            case schema.CompactionBlock():
                for change in block.tool_changes:
                    self._change_tool(change, path)
                if block.content:
                    self._start_over()
                    chat.add_text("user", [block.content])
            case schema.ServerNoteBlock():
                chat.ignored_fields.append(path)
        return None

    def _change_tool(self, change: schema.ToolChangeBlock, path: str) -> None:
        tool = change.tool
        if isinstance(tool.definition, schema.ClientTool):
            name = tool.definition.name
            self._tools[name] = tool.definition
        elif tool.type == "tool_reference":
            name = tool.name
        else:  # Anthropic's servers would run this tool
            self._chat.ignored_fields.append(path)
            return
        if change.type == "tool_addition":
            self._offered.add(name)
        else:
            self._offered.discard(name)


def _blocks(content: list[Any] | str) -> list[schema.ContentBlock]:
    if isinstance(content, str):
        return [schema.TextBlock(type="text", text=content)]
    return content


def _system_texts(content: list[Any] | str) -> list[str]:
    if isinstance(content, str):
        return [content] if content else []
    texts = [block.text for block in content if block.type == "text"]
    return [text for text in texts if not text.startswith(_BILLING_HEADER)]


def _status_line(result: schema.ToolResultBlock | schema.ServerResultBlock) -> str:
    """Returns what goes before a result to tell the model that the call did not complete."""
    if isinstance(result, schema.ServerResultBlock):
        return ""  # a server's tool reports its errors in its content
    if result.is_error or result.status == "failed":
        return f"{_ERROR_MARK}\n"
    return f"{_RUNNING_MARK}\n" if result.status == "running" else ""


def _referenced_tools(result: schema.ToolResultBlock | schema.ServerResultBlock) -> Iterator[str]:
    """Yields the names of the deferred tools that a search has found."""
    references: Any = None
    if isinstance(result.content, list):  # the client searched
        references = [dict(part) for part in result.content]
    elif isinstance(result.content, Record):
        references = result.content.contents().get("tool_references")
    if not isinstance(references, list):
        return
    for reference in references:
        match reference:
            case {"type": "tool_reference", "tool_name": str(name)}:
                yield name
