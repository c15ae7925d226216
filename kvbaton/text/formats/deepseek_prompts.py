"""The prompts of DeepSeek-V3.2 and V4, which ship a Python encoder and no Jinja template.

The layout is written here. The prose is DeepSeek's own and must match byte for byte, so it is read from the encoder's
string constants. The file is parsed, and never run.
"""

import ast
import logging
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any

from kvbaton.text.formats.conversation import Conversation, Message, with_system_first
from kvbaton.text.formats.deepseek_v3 import special_token
from kvbaton.text.formats.dsml import DSML, DsmlCalls
from kvbaton.text.markup import END_THINK, THINK
from kvbaton.text.parsing.json_values import to_json

log = logging.getLogger(__name__)

BOS, EOS = special_token("begin of sentence"), special_token("end of sentence")
USER, ASSISTANT = special_token("User"), special_token("Assistant")


def _read_constants(source: bytes, name: str) -> dict[str, Any]:
    try:
        statements = ast.parse(source).body
    except (SyntaxError, ValueError) as error:
        log.warning("%s cannot be parsed: %s", name, error)
        return {}
    constants = {}
    for statement in statements:
        match statement:
            case (
                ast.Assign(targets=[ast.Name(id=key)], value=value)
                | ast.AnnAssign(target=ast.Name(id=key), value=ast.expr() as value)
            ):
                with suppress(ValueError, TypeError):  # it is not a literal
                    constants[key] = ast.literal_eval(value)
    return constants


class DeepSeekTemplate(ABC):
    """A user's or a tool's turn is followed by a *cue* for the assistant, which ends in `<think>` or `</think>`.

    The cue waits for any system messages that follow the turn, or the model would take them for its own words.
    """

    encoder_file: str
    tools_constant: str
    calls: DsmlCalls

    def __init__(self, files: dict[str, bytes]) -> None:
        self._constants = _read_constants(files.get(self.encoder_file, b""), self.encoder_file)
        try:
            self._tools_block([])
        except ValueError as error:
            log.warning("%s; chat without tools still works", error)

    @abstractmethod
    def _first_thinking_index(self, conversation: Conversation) -> int:
        """In thinking mode, reasoning is kept from this message on."""

    @abstractmethod
    def _write_turn(self, message: Message, previous: Message | None, following: Message | None) -> str:
        """A user's or a tool's message, with what it needs between these neighbours."""

    @abstractmethod
    def _cue(self, previous: Message, following: Message | None) -> str | None:
        """What goes before the cue's last tag, or None if no cue goes between these two."""

    def _preamble(self, conversation: Conversation) -> str:
        """What follows BOS in thinking mode."""
        return ""

    def render(self, conversation: Conversation) -> str:
        is_thinking = bool(conversation.variables.get("thinking") or conversation.variables.get("enable_thinking"))
        thinks_from = self._first_thinking_index(conversation) if is_thinking else len(conversation.messages) + 1
        messages = with_system_first(conversation.messages)
        thinks_from += len(messages) - len(conversation.messages)
        pieces = [BOS, self._preamble(conversation) if is_thinking else "", messages[0].content]
        if conversation.tools:
            pieces += ["\n\n", self._tools_block(conversation.tools)]
        awaits_cue = None  # the last message, if it is a user's or a tool's; system messages aside
        for index, message in enumerate(messages[1:], 1):
            thinks = index >= thinks_from
            if message.role == "system":
                pieces.append(f"\n\n{message.content}" if awaits_cue else message.content)
                continue
            if awaits_cue and (cue := self._cue(awaits_cue, message)) is not None:
                pieces.append(cue + (THINK if thinks and message.role == "assistant" else END_THINK))
            if message.role == "assistant":
                is_open = conversation.continue_final_message and index == len(messages) - 1
                pieces += [self._write_answer(message, thinks), "" if is_open else EOS]
                awaits_cue = None
            else:
                following = messages[index + 1] if index + 1 < len(messages) else None
                pieces.append(self._write_turn(message, awaits_cue, following))
                awaits_cue = message
        if conversation.add_generation_prompt and messages[-1].role != "assistant":
            cue = self._cue(awaits_cue, None) if awaits_cue else ASSISTANT
            pieces.append(f"{cue}{THINK if is_thinking else END_THINK}")
        return "".join(pieces)

    def _write_answer(self, message: Message, thinks: bool) -> str:
        reasoning = (message.reasoning or "") + END_THINK if thinks else ""
        calls = f"\n\n{self.calls.write_calls(message.calls)}" if message.calls else ""
        return reasoning + message.content + calls

    def _tools_block(self, tools: list[dict[str, Any]]) -> str:
        template = self._constants.get(self.tools_constant)
        if not isinstance(template, str):
            raise ValueError(f"tools need {self.tools_constant} from {self.encoder_file}, which this checkpoint lacks")
        try:
            return template.format(
                dsml_token=DSML,
                thinking_start_token=THINK,
                thinking_end_token=END_THINK,
                tool_schemas="\n".join(map(to_json, tools)),
            )
        except (LookupError, AttributeError, ValueError) as error:
            raise ValueError(f"{self.tools_constant} in {self.encoder_file} has an unknown field: {error}") from None


def _after_last(conversation: Conversation, *roles: str) -> int:
    indices = (index for index, message in enumerate(conversation.messages) if message.role in roles)
    return max(indices, default=-1) + 1


class DeepSeekV32Template(DeepSeekTemplate):
    """Results stand in a block of their own, and reasoning is kept since the last user."""

    encoder_file, tools_constant = "encoding/encoding_dsv32.py", "TOOLS_SYSTEM_TEMPLATE"
    calls = DsmlCalls("function_calls")

    def _first_thinking_index(self, conversation: Conversation) -> int:
        return _after_last(conversation, "user")

    def _write_turn(self, message: Message, previous: Message | None, following: Message | None) -> str:
        if message.role == "user":
            return USER + message.content
        opening = "" if previous and previous.role == "tool" else "\n\n<function_results>"
        closing = "" if following and following.role == "tool" else "\n</function_results>"
        return f"{opening}\n<result>{message.content}</result>{closing}"

    def _cue(self, previous: Message, following: Message | None) -> str | None:
        if previous.role == "user":
            return ASSISTANT
        return None if following and following.role == "tool" else "\n\n"


class DeepSeekV4Template(DeepSeekTemplate):
    """Results are part of the user's turn, and with tools in play all reasoning is kept."""

    encoder_file, tools_constant = "encoding/encoding_dsv4.py", "TOOLS_TEMPLATE"
    calls = DsmlCalls("tool_calls")

    def _first_thinking_index(self, conversation: Conversation) -> int:
        return 0 if conversation.tools else _after_last(conversation, "user", "tool")

    def _write_turn(self, message: Message, previous: Message | None, following: Message | None) -> str:
        text = message.content if message.role == "user" else f"<tool_result>{message.content}</tool_result>"
        return ("\n\n" if previous else USER) + text

    def _cue(self, previous: Message, following: Message | None) -> str | None:
        return None if following and following.role != "assistant" else ASSISTANT

    def _preamble(self, conversation: Conversation) -> str:
        """The first release has a paragraph for `max` alone, and later ones have a table."""
        effort = str(conversation.variables.get("reasoning_effort"))
        table = self._constants.get("REASONING_EFFORT_PROMPTS")
        paragraphs = table if isinstance(table, dict) else {"max": self._constants.get("REASONING_EFFORT_MAX", "")}
        return str(paragraphs.get("max" if effort == "xhigh" else effort, ""))
