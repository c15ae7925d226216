"""Groups an answer into a series of blocks, which is how the Responses and Messages APIs give it."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from kvbaton.server.api.generation.choice import Delta
from kvbaton.server.api.http.json_object import json_object


@dataclass
class AnswerBlock:
    """Holds a run of reasoning, a run of content, or one call. A call's text is its arguments."""

    index: int
    kind: str  # "reasoning", "content" or "call"
    tool_name: str
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:24])
    pieces: list[str] = field(default_factory=list)
    status: Literal["in_progress", "completed", "incomplete"] = "in_progress"

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockChange(NamedTuple):
    kind: Literal["opened", "grew", "closed"]
    block: AnswerBlock
    new_text: str = ""


class BlockBuilder:
    """Groups the parts of one choice. Only the last block is ever open.

    parts     reasoning "a"   reasoning "b"   call "now"       arguments "{}"   (finished)
    changes   opened, grew    grew            closed, opened   grew             closed
    """

    def __init__(self) -> None:
        self.blocks: list[AnswerBlock] = []

    def add(self, delta: Delta) -> Iterator[BlockChange]:
        """Yields each change as it is made, so a block that has just opened is still empty."""
        for kind, text in delta.parts:
            if not text:
                continue
            if kind == "call":
                yield from self._open(kind, tool_name=text)
                continue
            continues_block = kind == "arguments" or (self.blocks and self.blocks[-1].kind == kind)
            if not continues_block:
                yield from self._open(kind, tool_name="")
            self.blocks[-1].pieces.append(text)
            yield BlockChange("grew", self.blocks[-1], text)
        if delta.finish_reason:
            yield from self._close(delta.finish_reason)

    def _open(self, kind: str, tool_name: str) -> Iterator[BlockChange]:
        yield from self._close(finish_reason=None)
        block = AnswerBlock(len(self.blocks), kind, tool_name)
        self.blocks.append(block)
        yield BlockChange("opened", block)

    def _close(self, finish_reason: str | None) -> Iterator[BlockChange]:
        if not self.blocks:
            return
        block = self.blocks[-1]
        if block.kind == "call":
            is_whole = finish_reason in (None, "tool_calls") and json_object(block.text) is not None
        else:
            is_whole = finish_reason not in ("length", "abort")
        block.status = "completed" if is_whole else "incomplete"
        yield BlockChange("closed", block)


def blocks_of(total: Delta) -> list[AnswerBlock]:
    """Returns the blocks of a finished choice."""
    builder = BlockBuilder()
    list(builder.add(total))
    return builder.blocks
