"""An answer as a series of blocks, which is how the Responses and Messages APIs give it."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from kvbaton.server.api.generation.choice import Delta
from kvbaton.server.api.http.json_object import json_object


@dataclass
class Block:
    """A run of reasoning, a run of content, or one call. A call's text is its arguments."""

    index: int
    kind: str
    tool_name: str
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:24])
    pieces: list[str] = field(default_factory=list)
    status: Literal["in_progress", "completed", "incomplete"] = "in_progress"

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Change(NamedTuple):
    kind: Literal["opened", "grew", "closed"]
    block: Block
    text: str = ""  # what it grew by


class Blocks:
    """Groups the parts of one choice. Only the last block is ever open.

    parts     reasoning "a"   reasoning "b"   call "now"       arguments "{}"   (finished)
    changes   opened, grew    grew            closed, opened   grew             closed
    """

    def __init__(self) -> None:
        self.all: list[Block] = []

    @classmethod
    def of(cls, total: Delta) -> list[Block]:
        blocks = cls()
        list(blocks.add(total))
        return blocks.all

    def add(self, delta: Delta) -> Iterator[Change]:
        """Each change is yielded as it is made, so a block that has just opened is still empty."""
        for part in delta.parts:
            if not part.text:
                continue
            is_call = part.kind == "call"
            goes_on = part.kind == "arguments" or (self.all and self.all[-1].kind == part.kind)
            if is_call or not goes_on:
                yield from self._close(finish_reason=None)
                self.all.append(Block(len(self.all), part.kind, tool_name=part.text if is_call else ""))
                yield Change("opened", self.all[-1])
            if not is_call:
                self.all[-1].pieces.append(part.text)
                yield Change("grew", self.all[-1], part.text)
        if delta.finish_reason:
            yield from self._close(delta.finish_reason)

    def _close(self, finish_reason: str | None) -> Iterator[Change]:
        if not self.all:
            return
        block = self.all[-1]
        if block.kind == "call":
            is_whole = finish_reason in (None, "tool_calls") and json_object(block.text) is not None
        else:
            is_whole = finish_reason not in ("length", "abort")
        block.status = "completed" if is_whole else "incomplete"
        yield Change("closed", block)
